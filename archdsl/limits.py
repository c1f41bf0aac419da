"""The size of input that archdsl refuses. Each is far above real use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from archdsl.diagnostics import Fault, Span

FILE_BYTES = 1_000_000
FILES = 200
NESTING = 200
CALL_DEPTH = 200
LAYERS = 100_000
RECURRENT_LAYERS = 1_000
STEPS = 500_000
LIST_LENGTH = 100_000
NUMBER = 2**63 - 1

_PYTHON_FRAMES = 12_000


def exceeded(what: str, limit: int, span: Span, help: str | None = None) -> Fault:
    return Fault("limit", f"{what}: the limit is {limit:,}", span, help=help)


@contextmanager
def deep_stack() -> Iterator[None]:
    """Give Python's stack room for specs that nest as deeply as the limits allow."""
    before = sys.getrecursionlimit()
    if before >= _PYTHON_FRAMES:
        yield
        return
    sys.setrecursionlimit(_PYTHON_FRAMES)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
