"""Timing that is fair on a noisy machine: the contenders take turns, and medians are compared."""

import compileall
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from random import sample, shuffle
from statistics import median

import psutil

import archdsl
from archdsl.analysis.table import aligned


def compile_as_installed() -> None:
    """pip compiles what it installs, but a checkout may have no bytecode."""
    compileall.compile_dir(Path(archdsl.__file__).parent, quiet=1)


def race(
    contenders: Mapping[str, Callable[[], object]], seconds: float = 3, least: int = 5
) -> dict[str, float]:
    """The median seconds of each contender, after two rounds to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in [*contenders.values()] * 2:
        contender()
    order, end = list(contenders), time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[order[0]]) < least:
        for name in order:
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
        # Who runs after whom matters, through the caches and the allocator.
        shuffle(order)
    return {name: median(each) for name, each in times.items()}


def relay(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 3,
    seconds: float = 0.3,
) -> dict[str, float]:
    """Like `race`, but a turn is a run of calls: engines' idle threads spin, and slow the next one."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in sample(list(contenders), len(contenders)):
            time.sleep(0.1)
            turn, end = [], time.perf_counter() + seconds
            while time.perf_counter() < end or len(turn) < 2:
                start = time.perf_counter()
                contenders[name]()
                turn.append(time.perf_counter() - start)
            times[name] += turn[1:]
    return {name: median(each) for name, each in times.items()}


def show(title: str, rows: Iterable[Iterable[object]]) -> None:
    print(
        f"\n{title}",
        *aligned([list(map(str, row)) for row in rows], numeric_from=1),
        sep="\n",
        flush=True,
    )


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")),
        platform.processor(),
    )
    return f"{name}, {psutil.cpu_count()} cores, Python {platform.python_version()}"
