"""The table of readers, and what they share. A reader has the signature of the function that it reads."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from archdsl.importing.trace import Lacking, Op, Value
from archdsl.layers import Layout, Tensor
from archdsl.layers.lowering import compact


class Context(Protocol):
    training: bool

    @property
    def module(self) -> nn.Module: ...

    def refuse(self, what: str, cure: str) -> NoReturn: ...

    def value(self, tensor: Any, wanted: Layout | None = None) -> Value: ...

    def is_traced(self, tensor: Any) -> bool: ...

    def is_weight(self, tensor: Any) -> bool: ...

    def is_learned(self, tensor: Any) -> bool: ...

    def inserted(self, op: Op, result: Tensor) -> Value: ...

    def claiming(self, x: Value, features: int) -> Value: ...


Reader = Callable[..., Op | Value]
READERS: dict[str, Reader] = {}


def reads(names: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(names.split(), reader))
        return reader

    return register


def sizes_of(value: Any) -> Any:
    return compact(tuple(value)) if isinstance(value, list | tuple) else value


def weights_of(
    context: Context, **tensors: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if not all(map(context.is_weight, given.values())):
        context.refuse(
            "the language has no layer whose weights are computed",
            "If the layer is in a plain list, use nn.ModuleList. "
            "If it has weight_norm, spectral_norm or pruning, apply that to the loaded model instead.",
        )
    return given


def dropout_rate(c: Context, p: float, is_on: bool) -> float:
    """The rate in training of a dropout that is on, or not, in this run."""
    if p and is_on and not c.training:
        c.refuse(
            "this dropout stays on in inference",
            "Use nn.Dropout, or pass training=self.training.",
        )
    return p if is_on == c.training else 0


def features_last(c: Context, tensor: Any, layer: str) -> Value:
    x = c.value(tensor, Layout.LAST)
    if x.tensor.is_map:
        raise Lacking(
            f"{layer} over the last axis of a channels-first map; flatten it, or give the input as Seq(…)"
        )
    return x
