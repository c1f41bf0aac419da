"""Time `optimize` on modules of timm and transformers, against the same modules in eager PyTorch."""

import argparse
from statistics import geometric_mean
from typing import Any

import timm
import torch
import transformers
from common import machine, ms, relay, show
from torch import nn

import archdsl
from archdsl.analysis.checker import input_graph
from archdsl.runtime.examples import example_inputs

TIMM = [
    "resnet26d",
    "convnext_atto",
    "mobilevit_xxs",
    "deit_tiny_patch16_224",
    "volo_d1_224",
]
TRANSFORMERS = ["distilbert", "electra", "gpt2"]


def made(name: str) -> tuple[nn.Module, Any]:
    if name in TRANSFORMERS:
        config = transformers.AutoConfig.for_model(name, use_cache=False)
        return transformers.AutoModel.from_config(config).eval(), "Ids(128)"
    model = timm.create_model(name).eval()
    return model, model.pretrained_cfg["input_size"]


@torch.no_grad()
def times(name: str, batch: int) -> tuple[float, float, str]:
    model, shape = made(name)
    fast = archdsl.optimize(model, batch, input=shape)
    given = example_inputs(
        input_graph(shape), batch, torch.device("cpu"), torch.float32
    )
    found = relay({"eager": lambda: model(*given), "fast": lambda: fast(*given)})
    return found["eager"], found["fast"], fast.tuning.engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TIMM + TRANSFORMERS)
    parser.add_argument("--batch", type=int, default=1)
    given = parser.parse_args()
    found = {name: times(name, given.batch) for name in given.names}
    rows = [
        [name, ms(eager), ms(fast), f"{eager / fast:.2f}×", engine]
        for name, (eager, fast, engine) in found.items()
    ]
    mean = geometric_mean(eager / fast for eager, fast, _ in found.values())
    show(
        f"Batch {given.batch}, in ms, on {machine()}",
        [
            ["Module", "Eager", "optimize", "Speed-up", "Engine"],
            *rows,
            ["Geometric mean", "", "", f"{mean:.2f}×", ""],
        ],
    )


if __name__ == "__main__":
    main()
