"""An optimised model on a size that it was not tuned for, against one that was tuned for it."""

import torch
from common import machine, ms, relay, show

import archdsl

CASES = [
    ("resnet18", (8, 3, 224, 224)),
    ("resnet50", (1, 3, 160, 192)),
    ("mobilenet_v2", (4, 3, 224, 224)),
    ("shufflenet_v2_x1_0", (1, 3, 320, 320)),
]


def row(net, shape):
    x = torch.randn(shape)
    other = archdsl.optimize(archdsl.load(net))
    tuned = archdsl.optimize(archdsl.load(net, input=shape[1:]), shape[0])
    for _ in range(3):
        other(x)
    times = relay({"other": lambda: other(x), "tuned": lambda: tuned(x)})
    return [
        net,
        list(shape),
        *map(ms, times.values()),
        f"{times['tuned'] / times['other']:.2f}×",
    ]


if __name__ == "__main__":
    heading = ["Net", "Input", "Tuned for one 224×224 image", "Tuned for this", "Speed"]
    show(f"In ms, on {machine()}", [heading, *(row(*case) for case in CASES)])
