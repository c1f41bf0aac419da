"""`archdsl.check` in a running process against building and running on the meta device."""

from functools import partial
from random import Random

import torch
import torchvision
from common import machine, ms, race, show

import archdsl

RANDOM = Random(0)


def overrides():
    return RANDOM.randrange(2, 10_000), (
        3,
        RANDOM.randrange(160, 640),
        RANDOM.randrange(160, 640),
    )


def on_meta(net):
    classes, shape = overrides()
    with torch.device("meta"):
        torchvision.models.get_model(net, num_classes=classes).eval()(
            torch.empty(1, *shape)
        )


def checked(net):
    classes, shape = overrides()
    assert archdsl.check(net, classes=classes, input=shape).params


if __name__ == "__main__":
    rows = [["Net", "Meta device, ms", "check, ms", "Speed-up"]]
    for net in ("resnet50", "densenet201", "efficientnet_b0"):
        meta, warm = race(
            {"meta": partial(on_meta, net), "check": partial(checked, net)}, least=60
        ).values()
        rows.append([net, ms(meta), ms(warm), f"{meta / warm:.1f}×"])
    show(f"A new input size and number of classes at each call ({machine()})", rows)
