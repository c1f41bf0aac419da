"""The memory that `check --batch` estimates, against PyTorch's tensors measured on the CPU."""

import sys
from pathlib import Path

from common import show

import archdsl
from archdsl.diagnostics.words import in_bytes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.memory import measured

CASES = [
    ("alexnet", (32,), {}),
    ("vgg11", (4,), {}),
    ("resnet50", (8,), {}),
    ("resnet50", (8, "bfloat16", "momentum"), {}),
    ("mobilenet_v2", (16,), {}),
    ("densenet121", (4, "float32", "sgd"), {}),
    ("unet", (2,), {"input": (3, 128, 128)}),
    ("vit_b_16", (4,), {}),
    ("gpt2", (2,), {"input": (256,)}),
    ("smollm2_135m", (2, "bfloat16", "adamw"), {"input": (512,)}),
    ("qwen3", (4, "bfloat16", "sgd"), {"input": (256,), "depth": 4, "vocab": 32_000}),
]

if __name__ == "__main__":
    rows = [
        ["Net, batch", "Weights", "Error", "Inference", "Error", "Training", "Error"]
    ]
    for net, load, overrides in CASES:
        pairs = zip(
            archdsl.check(net, **overrides).memory(*load),
            measured(net, *load, **overrides),
        )
        cells = [
            text
            for estimate, true in pairs
            for text in (in_bytes(true), f"{estimate / true - 1:+.1%}")
        ]
        rows.append([", ".join(map(str, (net, *load))), *cells])
    show("Measured memory, and the estimate's error", rows)
