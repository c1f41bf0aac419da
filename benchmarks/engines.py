"""`optimize` against ONNX Runtime and OpenVINO, on one net of each bundled family."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import peers
import torch
from common import machine, ms, relay, show

import archdsl
from archdsl.runtime.examples import example_inputs

TOKENS = "Ids(128)"
# Language models are cut to a size that two cores can run, and keep their own kind of block.
SMALL = {"input": TOKENS, "vocab": 8192, "depth": 3}
NARROW = SMALL | {"width": 1024, "hidden": 3072, "heads": 16}
AS_BUNDLED = """alexnet c3d clip_vit_b_32 convnext_tiny convnextv2_atto crnn dcgan_generator ddpm_cifar10
densenet121 dinov2_small dit_s_2 efficientnet_b0 fpn_resnet50 gcn googlenet inception_v3 lenet5 maxvit_t
mixer_b_16 mnasnet1_0 mobilenet_v2 mobilenet_v3_large dm_nfnet_f0 pointnet regnet_y_800mf resnest14d resnet18
resnet50 resnet18_textbook resnext50_32x4d shufflenet_v2_x1_0 siamese squeezenet1_1 swin_t textcnn unet vae
vgg16 vit_b_16 yolo"""
FAMILIES = {
    **{net: {} for net in AS_BUNDLED.split()},
    "bert_base": {"input": dict.fromkeys(["ids", "mask", "segments"], TOKENS)},
    "gpt2": {"input": TOKENS},
    "smollm2_135m": {"input": TOKENS},
    "t5_small": {
        "input": dict.fromkeys(["ids", "mask", "decoder_ids", "decoder_mask"], TOKENS)
    },
    "whisper_tiny": {"input": {"spectrogram": "[80, 3000]", "ids": "Ids(32)"}},
    "wavenet": {"input": "Ids(2048)"},
    **dict.fromkeys(["gemma3", "qwen2", "qwen3", "mamba"], SMALL),
    **dict.fromkeys(["gemma2", "mistral", "phi3"], NARROW),
    "mixtral": NARROW | {"hidden": 1024},
}
HEADING = [
    "Net, batch",
    "archdsl",
    "ONNX Runtime",
    "OpenVINO",
    "Over the best",
    "Runs on",
]


def loaded(net):
    return archdsl.load(net, **FAMILIES.get(net, {})).eval()


def exported(net, folder):
    """The net as an ONNX file for any batch."""
    path = Path(folder, net, "net.onnx")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        peers.export(loaded(net), inputs_of(net, 2), path)
    return path


def inputs_of(net, batch):
    graph = archdsl.check(net, **FAMILIES.get(net, {})).flat
    return example_inputs(graph, batch, torch.device("cpu"), torch.float32)


@torch.no_grad()
def row(net, model, batch, onnx):
    inputs, fast = inputs_of(net, batch), archdsl.optimize(model, batch)
    contenders = {"archdsl": lambda: fast(*inputs)} | peers.engines(model, inputs, onnx)
    times = relay(contenders, seconds=0.15)
    gain = min(t for name, t in times.items() if name != "archdsl") / times["archdsl"]
    cells = [ms(times[name]) if name in times else "–" for name in HEADING[1:4]]
    return gain, [f"{net}, {batch}", *cells, f"{gain:.2f}×", fast.tuning.engine]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(FAMILIES))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument(
        "--keep", help="a folder that keeps the ONNX files between runs"
    )
    given, found = parser.parse_args(), []
    for net in given.nets:
        with tempfile.TemporaryDirectory() as folder:
            model, onnx = loaded(net), exported(net, given.keep or folder)
            for batch in given.batches:
                found.append(row(net, model, batch, onnx))
                print(*found[-1][1], sep=" | ", file=sys.stderr, flush=True)
    gains, rows = zip(*found)
    show(f"In ms, on {machine()}", [HEADING, *rows])
    print(f"Geometric mean: {geometric_mean(gains):.2f}×, least {min(gains):.2f}×")


if __name__ == "__main__":
    main()
