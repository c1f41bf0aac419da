"""The table of readers. One takes the arguments of a PyTorch function, and gives a view of each result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from archdsl.layers.lowering import compact
from archdsl.runtime.tracing import mistakes
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.sizes import follows_input
from archdsl.runtime.tracing.trace import Unreadable, lacking
from archdsl.runtime.tracing.views import View

Reading = View | Unreadable | list[View | Unreadable]

READERS: dict[str, Callable[..., Reading]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
"""Functions in terms of others, for where no reader takes them."""
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


def reads[Function: Callable[..., Any]](
    names: str, *bound: Any
) -> Callable[[Function], Function]:
    """Enter a reader for these functions. It gets `bound` before their own arguments."""

    def register(reader: Function) -> Function:
        READERS.update(dict.fromkeys(names.split(), partial(reader, *bound)))
        return reader

    return register


def decomposes[Function: Callable[..., Any]](
    names: str, *bound: Any
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), partial(function, *bound)))
        return function

    return register


def read_function(r: Recording, name: str, args: Any, kwargs: Any) -> Reading:
    if name not in READERS:
        return lacking(f"function for `{name}`")
    try:
        named = {_SPELLINGS.get(key, key): _usual(each) for key, each in kwargs.items()}
        return READERS[name](r, *map(_usual, args), **named)
    except Unreadable as why:
        # Its traceback would keep the model's activations alive.
        return why.with_traceback(None)
    except (TypeError, ValueError, LookupError, ArithmeticError):
        return lacking(f"function for `{name}` with these arguments")


def _usual(value: Any) -> Any:
    """Python's numbers for NumPy's, and tuples for shapes."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_usual, value))
    return value.item() if isinstance(value, np.generic) else value


def listed_sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Numbers that PyTorch takes one by one, or as a list."""
    is_list = len(given) == 1 and isinstance(given[0], list | tuple)
    return tuple(given[0]) if is_list else given


def sizes_of(value: Any) -> Any:
    """One number in place of a list of equal ones."""
    if not isinstance(value, list | tuple):
        return value
    return tuple(value) if follows_input(value) else compact(tuple(value))


def dropout_rate(r: Recording, p: float, is_on: bool) -> float:
    """A dropout's rate in training, given whether it is on in this run."""
    if p and is_on and not r.training:
        raise mistakes.dropout_stays_on(r)
    return p if is_on == r.training else 0
