"""The memory of a process that checks ten thousand different specs, and loads a thousand."""

import psutil
from common import machine, show

import archdsl

SPEC = """block Unit(c) = Res(CNN(c, 3, p=1) → BN → DropPath({n} / 1e5), shortcut=Conv(c, 1) if cin != c)
net N = 3×{size}×{size} → stage{n}: [Unit(c) for c in [8, 8 + {n} % 32, 16]] → GAP → Linear({n} + 1)"""


def checked(n):
    # One in ten has a fault, so that the search for fixes runs too.
    fault = " → [1]" * (n % 10 == 9)
    str(archdsl.check(text=SPEC.format(n=n, size=8 + n % 500) + fault))


def loaded(n):
    archdsl.load(text=SPEC.format(n=n, size=8))


def megabytes(work, calls):
    """After the first call, and after each fifth of them."""
    for n in range(calls + 1):
        work(n)
        if n % (calls // 5) == 0:
            yield psutil.Process().memory_info().rss // 10**6


if __name__ == "__main__":
    rows = [
        ["Calls", "First", "20%", "40%", "60%", "80%", "All"],
        ["10,000 of check", *megabytes(checked, 10_000)],
        ["1,000 of load", *megabytes(loaded, 1_000)],
    ]
    show(f"Resident memory in MB ({machine()})", rows)
