"""Choose between ways of doing one job by timing them, and remember the choice for this machine."""

import hashlib
import json
import logging
import os
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch
from pydantic import TypeAdapter

from archdsl import cache, files
from archdsl.diagnostics import UsageError
from archdsl.runtime.examples import relative_error, results

_STORED = TypeAdapter(dict[str, str])
_ROUNDS = 3
_ROUND_SECONDS = 0.01
# Thread pools spin for a while after their work, and would slow a rival with a pool of its own.
_SETTLE_SECONDS = 0.02


class Choices:
    """The fastest way of doing each job, kept in a file in the cache.

    The file holds only names, so damage to it can cost time but cannot change a result.
    """

    def __init__(self) -> None:
        name = f"tuning-{_digest(_circumstances())}.json"
        folder = cache.folder()
        self._path = folder / name if folder else None
        self._known = self._read()
        self._new: dict[str, str] = {}
        self.failures: dict[str, str] = {}
        """The first error of each way that raised one."""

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

    def fastest[Way](
        self,
        job: object,
        ways: Mapping[str, Callable[[], Way]],
        run: Callable[[Way], object],
        tolerance: float,
        settle: bool = False,
    ) -> tuple[str, Way]:
        """The fastest way to do a job, and its name.

        `ways` has a function that makes each way. Others count only if they agree with the first.
        """
        key = _digest((job, list(ways)))
        name = self._known.get(key) if len(ways) > 1 else next(iter(ways))
        if name is not None and name in ways:
            # Jobs that look alike may differ in what a way can be made for. It is reported below.
            with suppress(Exception):
                return name, ways[name]()
        (first, make), *others = ways.items()
        made = {first: make()}
        expected = run(made[first])
        raised = False
        for name, make in others:
            try:
                way = make()
                found = run(way)
            except Exception as error:  # noqa: BLE001
                self._report(name, error)
                raised = True
            else:
                if largest_error(found, expected) <= tolerance:
                    made[name] = way
        times = dict.fromkeys(made, float("inf"))
        for name in list(made) * _ROUNDS if len(made) > 1 else ():
            time.sleep(_SETTLE_SECONDS * settle)
            times[name] = min(
                times[name], _seconds(run, made[name], least=2 if settle else 1)
            )
        name = min(times, key=times.__getitem__)
        # The cause of an error may pass, and until then it is to be reported each time.
        if not raised:
            self._known[key] = self._new[key] = name
        return name, made[name]

    def _report(self, name: str, error: Exception) -> None:
        if name not in self.failures:
            self.failures[name] = failure = describe_failure(name, error)
            logging.getLogger("archdsl").warning("optimize leaves out %s", failure)


def largest_error(found: object, expected: object) -> float:
    if len(results(found)) != len(results(expected)):
        return float("inf")
    return max(map(relative_error, results(found), results(expected)))


def describe_failure(what: str, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{what}, which raised {type(error).__name__}: {reason}"


def _circumstances() -> object:
    """All that decides which ways run, and how fast."""
    versions = [torch.__version__, version("archdsl")]
    for package in ("numba", "openvino"):
        with suppress(PackageNotFoundError):
            versions.append(version(package))
    # These hold the libraries to older instructions than the processor has.
    limits = "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"
    return (
        platform.node(),
        sorted(torch.cpu.get_capabilities().items()),
        torch.backends.cpu.get_cpu_capability(),
        [os.environ.get(name) for name in limits],
        torch.backends.mkldnn.enabled,
        torch.get_num_threads(),
        versions,
    )


def _seconds[Way](run: Callable[[Way], object], way: Way, least: int) -> float:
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
