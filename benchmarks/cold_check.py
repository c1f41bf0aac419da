"""A whole `archdsl check` process against a script that builds AlexNet and calls torchinfo."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from common import compile_as_installed, machine, ms, race, show

# It imports torch alone: with torchvision the script would take twice as long.
SCRIPT = """
import torchinfo
from torch import nn

def conv(*sizes, **options):
    return nn.Conv2d(*sizes, **options), nn.ReLU()

def lrn_and_pool():
    return nn.LocalResponseNorm(5, 5e-4, 0.75, 2), nn.MaxPool2d(3, 2)

model = nn.Sequential(
    *conv(3, 96, 11, stride=4), *lrn_and_pool(), *conv(96, 256, 5, padding=2), *lrn_and_pool(),
    *conv(256, 384, 3, padding=1), *conv(384, 384, 3, padding=1), *conv(384, 256, 3, padding=1),
    nn.MaxPool2d(3, 2), nn.Flatten(),
    nn.Linear(9216, 4096), nn.ReLU(), nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout(),
    nn.Linear(4096, 1000),
)
assert torchinfo.summary(model, (1, 3, 227, 227), device="cpu").total_params == 62_378_344
"""

if __name__ == "__main__":
    compile_as_installed()
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    spec = Path(__file__).parents[1] / "specs" / "alexnet.arch"
    times = race(
        {
            "torchinfo script": partial(run, [sys.executable, "-c", SCRIPT]),
            "archdsl check": partial(
                run, [Path(sys.executable).with_name("archdsl"), "check", spec]
            ),
        },
        least=9,
    )
    rows = [
        [name, ms(each), f"{times['torchinfo script'] / each:.1f}×"]
        for name, each in times.items()
    ]
    show(f"Cold start ({machine()})", [["", "ms", "Speed-up"], *rows])
