"""The table of readers. A reader takes the arguments of a PyTorch function, and gives its node."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from archdsl.graph import Node, Value
from archdsl.layers import Layout
from archdsl.layers.lowering import compact
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import Unreadable, lacking

Reader = Callable[..., Node | Value]
READERS: dict[str, Reader] = {}


def reads(names: str, *bound: Any) -> Callable[[Reader], Reader]:
    """Enter a reader for these functions. It gets `bound` before their own arguments."""

    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(names.split(), partial(reader, *bound)))
        return reader

    return register


def read_function(
    r: Recording, name: str, args: Any, kwargs: Any
) -> Node | Value | Unreadable:
    if name not in READERS:
        return lacking(
            "indexing by a tensor" if name == "getitem" else f"layer for `{name}`"
        )
    try:
        named = {key: _plain(each) for key, each in kwargs.items()}
        return READERS[name](r, *map(_plain, args), **named)
    except Unreadable as why:
        # Its traceback would keep the model's activations alive.
        return why.with_traceback(None)
    except (TypeError, ValueError, LookupError):
        return lacking(f"layer for `{name}` with these arguments")


def _plain(value: Any) -> Any:
    """Tuples for lists, and Python's numbers for NumPy's, as layers take them."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def sizes_of(value: Any) -> Any:
    return compact(tuple(value)) if isinstance(value, tuple) else value


def dropout_rate(r: Recording, p: float, is_on: bool) -> float:
    """A dropout's rate in training, given whether it is on in this run."""
    if p and is_on and not r.training:
        raise Unreadable(
            "this dropout stays on in inference",
            "Use nn.Dropout, or pass training=self.training.",
        )
    return p if is_on == r.training else 0


def features_last(r: Recording, tensor: Any, layer: str, features: int) -> Value:
    x = r.value(tensor, Layout.LAST)
    if x.tensor.is_map:
        raise lacking(
            f"{layer} over the last axis of a channels-first map; flatten it, or give the input as Seq(…)"
        )
    return r.claiming(x, features)
