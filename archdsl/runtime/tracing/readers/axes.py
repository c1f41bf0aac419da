"""Readers of the functions that work along an axis: reductions, softmax, joining and rolling."""

from typing import Any

import torch

from archdsl.graph import Value
from archdsl.layers import DType, Layer, Layout, Tensor, activation, pooling
from archdsl.layers.axis_maps import feature_position
from archdsl.layers.functions import axes, elementwise, reductions
from archdsl.layers.merge import Concat
from archdsl.layers.normalisation import L2Norm
from archdsl.runtime.tracing.operands import in_step, operand, own_axis, view_of
from archdsl.runtime.tracing.readers.arithmetic import pairwise
from archdsl.runtime.tracing.readers.table import Reading, listed_sizes, reads
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import lacking
from archdsl.runtime.tracing.views import Batch, View

_POOLS: dict[Any, tuple[type[Layer], type[Layer] | None]] = {
    reductions.Mean: (pooling.GAP, pooling.AdaptiveAP),
    reductions.Max: (pooling.GMP, pooling.AdaptiveMP),
    reductions.Sum: (pooling.GSP, None),
}


def is_features(x: Tensor, axis: int) -> bool:
    has_layout = x.layout in (Layout.FIRST, Layout.LAST)
    return has_layout and axis % len(x.shape) == feature_position(x)


@reads("mean", reductions.Mean)
@reads("sum", reductions.Sum)
@reads("amax", reductions.Max)
@reads("amin", reductions.Min)
@reads("argmax", reductions.ArgMax)
@reads("logsumexp", reductions.LogSumExp)
def _reduction(
    kind: type[Layer],
    r: Recording,
    input: Any,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> View:
    x, batch = operand(r, input)
    rank, given = input.dim(), listed_sizes((dim,)) if dim is not None else ()
    dims = sorted(each % rank for each in given) or list(range(rank))
    own = [own_axis(r, batch, each, rank) for each in dims]
    after = batch if keepdim else batch.without(dims)
    y = _pooled(r, kind, x, own, keepdim)
    axis = tuple(each % len(x.shape) for each in own) if own[1:] else own[0]
    return r.view(y or r.apply(kind, [x], axis=axis, keep=bool(keepdim)), after)


def _pooled(
    r: Recording, kind: type[Layer], x: Value, own: list[int], keep: bool
) -> Value | None:
    """A reduction over all the positions is a pool."""
    tensor = x.tensor
    is_values = tensor.is_batched and tensor.dtype is DType.FLOAT
    if not (
        is_values and kind in _POOLS and tensor.layout in (Layout.FIRST, Layout.LAST)
    ):
        return None
    if len(own) != tensor.rank or any(is_features(tensor, axis) for axis in own):
        return None
    pool, keeping = _POOLS[kind]
    if not keep:
        return r.apply(pool, [x])
    fits = keeping and tensor.is_map and tensor.rank <= 3
    return r.apply(keeping, [x], size=1) if keeping and fits else None


@reads("max", reductions.Max, elementwise.Larger)
@reads("min", reductions.Min, elementwise.Smaller)
def _extreme(
    kind: type[Layer],
    of_two: type[Layer],
    r: Recording,
    input: Any,
    *args: Any,
    **named: Any,
) -> Reading:
    other = named.get("other", args[0] if args else None)
    if torch.is_tensor(other):
        return pairwise(of_two, r, input, other)
    values = _reduction(kind, r, input, *args, **named)
    if kind is reductions.Min:
        return [values, lacking("function for the place of a minimum")]
    return [values, _reduction(reductions.ArgMax, r, input, *args, **named)]


@reads("var")
def _variance(
    r: Recording,
    input: Any,
    dim: Any = None,
    unbiased: Any = True,
    keepdim: bool = False,
    **named: Any,
) -> View:
    if named.get("correction", unbiased):
        raise TypeError(unbiased)
    return _reduction(reductions.Variance, r, input, dim, keepdim)


@reads("norm linalg_norm linalg_vector_norm")
def _norm(
    r: Recording,
    input: Any,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    **named: Any,
) -> View:
    if named.get("ord", p) not in (2, "fro", None) or named.get("out") is not None:
        raise TypeError(p)
    return _reduction(reductions.Length, r, input, dim, keepdim)


@reads("softmax", activation.Softmax)
@reads("log_softmax", activation.LogSoftmax)
def _softmax(
    kind: Any, r: Recording, input: Any, dim: Any = None, *_: Any, **__: Any
) -> View:
    x, batch = operand(r, input)
    # Without a dim, PyTorch takes the first of 1 or 3, and else the second.
    dim = int(input.dim() not in (1, 3)) if dim is None else dim
    axis = own_axis(r, batch, dim, input.dim())
    is_default = is_features(x.tensor, axis) or (axis == -1 and not x.tensor.is_map)
    return r.view(
        r.apply(kind, [x]) if is_default else r.apply(kind, [x], axis=axis), batch
    )


def _on_features(
    r: Recording, kind: type[Layer], input: Any, dim: int, **arguments: Any
) -> View:
    x, batch = operand(r, input)
    axis = own_axis(r, batch, dim, input.dim())
    if not is_features(x.tensor, axis):
        raise TypeError(dim)
    return r.view(r.apply(kind, [x], **arguments), batch)


@reads("glu")
def _glu(r: Recording, input: Any, dim: int = -1) -> View:
    return _on_features(r, activation.GLU, input, dim)


@reads("normalize")
def _normalize(
    r: Recording, input: Any, p: float, dim: int, eps: float, out: Any = None
) -> View:
    if p != 2 or out is not None:
        raise TypeError(p)
    return _on_features(r, L2Norm, input, dim, eps=eps)


@reads("cumsum")
def _cumsum(r: Recording, input: Any, dim: int, dtype: Any = None) -> View:
    x, batch = operand(r, input)
    axis = own_axis(r, batch, dim, input.dim())
    return r.view(r.apply(axes.CumulativeSum, [x], axis=axis), batch)


def _own_axes(r: Recording, batch: Batch, dims: Any, rank: int) -> Any:
    own = tuple(own_axis(r, batch, dim, rank) for dim in listed_sizes(dims))
    return own if own[1:] else own[0]


@reads("flip")
def _flip(r: Recording, input: Any, *given: Any, **named: Any) -> View:
    x, batch = operand(r, input)
    axis = _own_axes(r, batch, (*given, *named.values()), input.dim())
    return r.view(r.apply(axes.Flip, [x], axis=axis), batch)


@reads("roll")
def _roll(r: Recording, input: Any, shifts: Any, dims: Any) -> View:
    x, batch = operand(r, input)
    axis, shift = _own_axes(r, batch, (dims,), input.dim()), listed_sizes((shifts,))
    return r.view(
        r.apply(axes.Roll, [x], shift=shift if shift[1:] else shift[0], axis=axis),
        batch,
    )


@reads("topk")
def _topk(
    r: Recording, input: Any, k: int, dim: int = -1, largest: bool = True, **_: Any
) -> Reading:
    x, batch = operand(r, input)
    axis = own_axis(r, batch, dim, input.dim())
    if not largest:
        raise TypeError(largest)
    pieces = (r.apply(axes.TopK, [x], k=k, axis=axis, piece=piece) for piece in (0, 1))
    return [r.view(each, batch) for each in pieces]


@reads("one_hot")
def _one_hot(r: Recording, tensor: Any, num_classes: int) -> View:
    x, batch = operand(r, tensor)
    return r.view(r.apply(axes.OneHot, [x], n=num_classes), batch)


def _joined(r: Recording, tensors: Any) -> tuple[list[Value], Batch]:
    views, batch = in_step(r, [view_of(r, each) for each in tensors])
    values = [r.settled(view) for view in views]
    for value, tensor in zip(values, tensors):
        r.name(value, tensor)
    return values, batch


@reads("gather take_along_dim")
def _gather(
    r: Recording, input: Any, dim: Any, index: Any = None, **named: Any
) -> View:
    if torch.is_tensor(dim):
        dim, index = index, dim
    index = named.get("indices", index)
    if not isinstance(number := view_of(r, input).base, Value):
        return View(number, (), view_of(r, index).axes)
    values, batch = _joined(r, [input, index])
    axis = own_axis(r, batch, dim, input.dim())
    return r.view(r.apply(axes.Gather, values, axis=axis), batch)


@reads("cat concat concatenate")
def _cat(r: Recording, tensors: Any, dim: int = 0) -> View:
    tensors = [each for each in tensors if each.numel()]
    if len(tensors) == 1:
        return view_of(r, tensors[0])
    values, batch = _joined(r, tensors)
    axis = own_axis(r, batch, dim, tensors[0].dim())
    if all(
        is_features(each.tensor, axis) and each.tensor.layout is values[0].tensor.layout
        for each in values
    ):
        return r.view(r.apply(Concat, values), batch)
    return r.view(r.apply(Concat, values, axis=axis), batch)


@reads("stack")
def _stack(r: Recording, tensors: Any, dim: int = 0) -> View:
    values, batch = _joined(r, tensors)
    rank = tensors[0].dim() + 1
    if batch.dim is not None and dim % rank <= batch.dim:
        batch = batch._replace(dim=batch.dim + 1)
    axis = own_axis(r, batch, dim, rank)
    return r.view(r.apply(axes.Stack, values, axis=axis), batch)
