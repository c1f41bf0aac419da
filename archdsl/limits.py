"""The size of input that archdsl refuses. Each is far above real use."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from archdsl.diagnostics import Fault, Span

Given = ParamSpec("Given")
Result = TypeVar("Result")

FILE_BYTES = 1_000_000
TOKENS = 200_000
FILES = 200
NESTING = 200
CALL_DEPTH = 200
LAYERS = 100_000
RECURRENT_LAYERS = 1_000
STEPS = 500_000
LIST_LENGTH = 100_000
COMPARED_PAIRS = 50_000_000
BOXES = 2_000
NUMBER = 2**63 - 1

_PYTHON_FRAMES = 12_000
_LOCK = threading.RLock()


def exceeded(what: str, limit: int, span: Span, help: str | None = None) -> Fault:
    return Fault("limit", f"{what}: the limit is {limit:,}", span, help=help)


@contextmanager
def deep_stack() -> Iterator[None]:
    """Give Python's stack room for specs that nest as deeply as the limits allow.

    The cycle collector rests meanwhile: it would search the growing trees again and again,
    and make time grow faster than their size. Both settings belong to the whole process,
    so threads take turns.
    """
    with _LOCK:
        frames, collecting = sys.getrecursionlimit(), gc.isenabled()
        sys.setrecursionlimit(max(frames, _PYTHON_FRAMES))
        gc.disable()
        try:
            yield
        finally:
            sys.setrecursionlimit(frames)
            if collecting:
                gc.enable()


def deep(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Runs a function within `deep_stack`, and below one very large frame.

    CPython keeps frames in 16 KB blocks from the system, and a recursion that goes back and forth
    over the end of one gets and returns a block each time, at a third of a check's time. A large
    frame gets a larger block, with room to spare.
    """

    def roomy(*arguments: Given.args, **keywords: Given.kwargs) -> Result:
        with deep_stack():
            return function(*arguments, **keywords)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=1 << 14)
    return wraps(function)(roomy)
