"""The size of input that archdsl refuses. Each is far above real use."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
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
_RECURSION_LIMIT = threading.RLock()


def exceeded(what: str, limit: int, span: Span, help: str | None = None) -> Fault:
    return Fault("limit", f"{what}: the limit is {limit:,}", span, help=help)


def deep(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Let a recursive function go as deep as the limits allow. It must be safe to call twice.

    Ordinary specs fit in Python's stack. For one that does not, the function runs again with a
    higher recursion limit. That setting belongs to the process, so such calls take turns.
    """

    @wraps(function)
    def call(*arguments: Given.args, **keywords: Given.kwargs) -> Result:
        with suppress(RecursionError):
            return function(*arguments, **keywords)
        with _RECURSION_LIMIT:
            frames = sys.getrecursionlimit()
            sys.setrecursionlimit(max(frames, _PYTHON_FRAMES))
            try:
                return function(*arguments, **keywords)
            finally:
                sys.setrecursionlimit(frames)

    return call
