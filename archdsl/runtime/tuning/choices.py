"""Choose between ways of doing one job by timing them, and remember the choice for this machine."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import TypeVar

import torch
from pydantic import TypeAdapter

from archdsl import cache, files
from archdsl.diagnostics import UsageError
from archdsl.runtime import examples

Way = TypeVar("Way")

_STORED = TypeAdapter(dict[str, str])
_ROUNDS = 3
_ROUND_SECONDS = 0.01
# Thread pools spin for a while after their work, and would slow a rival with a pool of its own.
_SETTLE_SECONDS = 0.02


class Choices:
    """The file holds only the names of ways, so a damaged one can cost time but never a result."""

    def __init__(self) -> None:
        machine = (
            platform.node(),
            torch.backends.cpu.get_cpu_capability(),
            torch.get_num_threads(),
        )
        name = (
            f"tuning-{_digest((machine, torch.__version__, version('archdsl')))}.json"
        )
        folder = cache.folder()
        self._path = folder / name if folder else None
        self._known = self._read()
        self._new: dict[str, str] = {}

    def _read(self) -> dict[str, str]:
        with suppress(OSError, ValueError):
            return _STORED.validate_json(
                self._path.read_bytes() if self._path else "{}"
            )
        return {}

    def save(self) -> None:
        if self._new and self._path:
            with suppress(UsageError):
                files.write_text(self._path, json.dumps(self._read() | self._new))

    def fastest(
        self,
        job: object,
        ways: Mapping[str, Callable[[], Way]],
        run: Callable[[Way], object],
        tolerance: float,
        settle: bool = False,
    ) -> tuple[str, Way]:
        """`ways` makes each. The first is trusted; others must run, and give its results."""
        key = _digest((job, list(ways)))
        name = self._known.get(key) if len(ways) > 1 else next(iter(ways))
        if name is not None and name in ways:
            return name, ways[name]()
        (first, make), *others = ways.items()
        made = {first: make()}
        expected = examples.results(run(made[first]))
        for name, make in others:
            with suppress(RuntimeError, AttributeError, TypeError):
                way = make()
                if (
                    max(
                        map(
                            examples.relative_error,
                            examples.results(run(way)),
                            expected,
                        )
                    )
                    <= tolerance
                ):
                    made[name] = way
        times = dict.fromkeys(made, float("inf"))
        for name in list(made) * _ROUNDS if len(made) > 1 else ():
            time.sleep(_SETTLE_SECONDS * settle)
            times[name] = min(
                times[name], _seconds(run, made[name], least=2 if settle else 1)
            )
        name = self._known[key] = self._new[key] = min(times, key=times.__getitem__)
        return name, made[name]


def _seconds(run: Callable[[Way], object], way: Way, least: int) -> float:
    times: list[float] = []
    while sum(times) < _ROUND_SECONDS or (
        len(times) < least and sum(times) < 20 * _ROUND_SECONDS
    ):
        start = time.perf_counter()
        run(way)
        times.append(time.perf_counter() - start)
    return min(times)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]
