"""The size of input that archdsl refuses. Each is far above real use."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps

from archdsl.diagnostics import Fault, Span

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
EXPERTS = 4_096
PIECES = 1_024
AXES = 16
CONSTANT_VALUES = 2**30
NUMBER = 2**63 - 1

_PYTHON_FRAMES = 12_000


def exceeded(what: str, limit: int, span: Span, help: str | None = None) -> Fault:
    return Fault("limit", f"{what}: the limit is {limit:,}", span, help=help)


def deep[**Given, Result](function: Callable[Given, Result]) -> Callable[Given, Result]:
    """Let a recursive function go as deep as the limits allow. It must be safe to call twice.

    Ordinary specs fit in Python's stack. For one that does not, the recursion limit is raised and the
    function runs again. It is not lowered afterwards: that would abort another thread that is deep.
    """

    @wraps(function)
    def call(*arguments: Given.args, **keywords: Given.kwargs) -> Result:
        with suppress(RecursionError):
            return function(*arguments, **keywords)
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _PYTHON_FRAMES))
        return function(*arguments, **keywords)

    return call
