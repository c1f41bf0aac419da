"""Readers of concatenation and arithmetic, between tensors or with constants and parameters."""

from typing import Any

import torch

from archdsl.graph import Node, Value
from archdsl.layers import Layout
from archdsl.layers.embedding import ClassToken, PosEmbed
from archdsl.layers.linear import Affine, Scale
from archdsl.layers.lowering import compact
from archdsl.layers.merge import Add, Concat, Mul, Sub
from archdsl.layers.tensor import AXIS_NAMES
from archdsl.runtime.tracing.readers.table import reads
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import Unreadable, lacking


@reads("cat concat concatenate")
def _cat(r: Recording, tensors: Any, dim: int = 0, axis: Any = None) -> Node | Value:
    first, dim = tensors[0], (dim if axis is None else axis) % tensors[-1].dim()
    if len(tensors) == 2 and r.is_learned(first) and dim == first.size(1) == 1:
        tokens = r.value(tensors[1], Layout.LAST)
        return r.weighted(ClassToken(), tokens, weight=first[0])
    branches = [r.value(tensor) for tensor in tensors]
    x = branches[0].tensor
    if len(branches) == 1:
        return branches[0]
    if dim == 0:
        raise lacking("concatenation along the batch")
    is_features = dim == x.feature_axis % first.dim()
    along: Any = "features" if is_features else AXIS_NAMES[x.rank][dim - 1 - x.is_map]
    return Node(Concat(axis=along), branches)


@reads("add iadd", "+")
@reads("sub isub", "-")
@reads("mul imul", "*")
@reads("div truediv itruediv", "/")
def _arithmetic(symbol: str, r: Recording, input: Any, other: Any) -> Node:
    if symbol == "/" and r.is_traced(other):
        raise lacking("division by a tensor")
    traced_first = r.is_traced(input)
    if traced_first and r.is_traced(other):
        return _merge(symbol, r.value(input), r.value(other))
    x, constant = (r.value(input), other) if traced_first else (r.value(other), input)
    if r.is_learned(constant):
        return _learned(r, symbol, x, constant)
    if isinstance(constant, torch.Tensor) and constant.requires_grad:
        raise Unreadable(
            "this value is computed from a parameter, and a spec would hold it as a constant",
            "Use the parameter as it is, or make the value a buffer.",
        )
    mul, add = 1, constant
    if symbol in "*/":
        mul, add = constant if symbol == "*" else 1 / constant, 0
    elif symbol == "-":
        mul, add = (1, -constant) if traced_first else (-1, constant)
    return Node(Affine(mul=_per_feature(x, mul), add=_per_feature(x, add)), [x])


@reads("radd", "+")
@reads("rsub", "-")
@reads("rmul", "*")
@reads("rdiv rtruediv", "/")
def _reflected(symbol: str, r: Recording, input: Any, other: Any) -> Node | Value:
    return _arithmetic(symbol, r, other, input)


def _per_feature(x: Value, constant: Any) -> Any:
    """A number, or a tuple of one for each feature."""
    if not isinstance(constant, torch.Tensor):
        return constant
    shape = (1,) * (len(x.tensor.shape) + 1 - constant.dim()) + constant.shape
    if constant.numel() not in (1, shape[x.tensor.feature_axis]):
        raise lacking("arithmetic with a constant that varies over positions")
    return compact(tuple(float(f"{n:.7g}") for n in constant.flatten().tolist()))


def _merge(symbol: str, left: Value, right: Value) -> Node:
    if symbol == "*":
        return Node(Mul(), [left, right])
    axes = zip(left.tensor.shape, right.tensor.shape)
    broadcast = any(a != b and 1 in (a, b) for a, b in axes)
    return Node((Add if symbol == "+" else Sub)(broadcast=broadcast), [left, right])


def _learned(r: Recording, symbol: str, x: Value, weight: torch.Tensor) -> Node:
    axes = zip(weight.stride(), weight.shape)
    is_expanded = any(step == 0 and n > 1 for step, n in axes)
    if symbol == "*" and weight.numel() == x.tensor.features and not is_expanded:
        return r.weighted(Scale(value=1), x, weight=weight.reshape(-1))
    is_tokens = x.tensor.layout is Layout.LAST
    if symbol == "+" and is_tokens and weight.shape[-2:] == x.tensor.shape:
        return r.weighted(PosEmbed(), x, weight=weight.reshape(x.tensor.shape))
    raise lacking(
        "arithmetic with a parameter, except a factor for each feature or a position embedding"
    )
