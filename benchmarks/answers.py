"""The time of whole commands that answer design questions, beside building the model with transformers."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from common import compile_as_installed, machine, ms, race, show

import archdsl
from archdsl.resources import bundled_nets

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ON_META = """
import sys, torch, transformers
with torch.device("meta"):
    config = transformers.AutoConfig.from_pretrained(sys.argv[1])
    print(transformers.AutoModelForCausalLM.from_config(config).num_parameters())
"""


def process(*arguments):
    return partial(
        subprocess.run, [sys.executable, *arguments], check=True, capture_output=True
    )


def costs_seconds(net):
    start = time.perf_counter()
    archdsl.costs(net)
    return time.perf_counter() - start


if __name__ == "__main__":
    compile_as_installed()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        commands = [
            "check lenet5",
            "check 70B",
            "check 70B --batch 8 --dtype bfloat16",
            "fit 70B --vary length --memory 160G --dtype bfloat16",
            "costs 70B --in width,depth",
            "compare gpt2 --sweep width=384,768,1536 --sweep depth=6,12,24",
        ]
        contenders = {
            x: process("-m", "archdsl", *x.replace("70B", folder).split())
            for x in commands
        }
        times = race(
            contenders | {"70B in transformers": process("-c", ON_META, folder)},
            0,
            least=3,
        )
    show(
        f"Whole processes, on {machine()}",
        [["Command", "ms"], *([x, ms(t)] for x, t in times.items())],
    )
    first_nets = {path: net for net, path in reversed(bundled_nets().items())}.values()
    costs_seconds("lenet5")
    each = {net: costs_seconds(net) for net in first_nets}
    slowest = ", ".join(
        f"{net} {ms(each[net])}" for net in sorted(each, key=each.get)[-3:]
    )
    print(
        f"costs in all whole-number parameters, in ms: median {ms(median(each.values()))}; {slowest}"
    )
