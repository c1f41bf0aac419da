"""Checking time against the number of layers, and how quickly oversized specs are refused."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

from common import machine, ms, race, show

import archdsl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.oversized import OVERSIZED

SHAPES = {
    "flat chain": lambda n: "8×8×8" + " → Conv(8, 3, p=1)" * n,
    "repeat": lambda n: f"8×8×8 → (Conv(8, 3, p=1) → ReLU)^{n // 2}",
    "residual blocks, all different": lambda n: (
        "block U(p) = Res(CNN(8, 3, p=1) → BN → DropPath(p))\n"
        f"net N = 8×8×8 → [U(i / {n}) for i in range({n // 5})]"
    ),
}
SERIAL = count()


def afresh(function, text):
    # A new comment each time keeps the parser's cache out of it.
    function(text=f"{text} # {next(SERIAL)}")


def refusal(name, text):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.arch")
        path.write_text(text, "utf-8")
        start = time.perf_counter()
        command = [sys.executable, "-m", "archdsl", "check", path]
        _, _, usage = os.wait4(
            subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0
        )
    return time.perf_counter() - start, usage.ru_maxrss // 1024, name


if __name__ == "__main__":
    refusals = sorted((refusal(*case) for case in OVERSIZED.items()), reverse=True)
    show(
        f"The slowest of {len(refusals)} refusals",
        [
            ["Spec", "ms", "MB"],
            *([name, ms(seconds), size] for seconds, size, name in refusals[:3]),
        ],
    )
    print(f"The most memory: {max(size for _, size, _ in refusals)} MB")

    rows = [["Spec", "1,000 layers, ms", "10,000 layers, ms", "Ratio"]]
    for name, text in SHAPES.items():
        small, large = race(
            {n: partial(afresh, archdsl.check, text(n)) for n in (1_000, 10_000)},
            seconds=2,
        ).values()
        rows.append([name, ms(small), ms(large), f"{large / small:.1f}"])
    show(f"archdsl.check ({machine()})", rows)
