"""Readers of the functions that only move values, or change nothing but their type."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import torch

from archdsl.layers import Layout
from archdsl.layers.functions.elementwise import Operator, Truncate
from archdsl.layers.functions.factors import Quotient
from archdsl.layers.functions.maths import Detach
from archdsl.layers.rearrange import Flatten
from archdsl.runtime.tracing import mistakes, repairs
from archdsl.runtime.tracing.operands import operand, view_of
from archdsl.runtime.tracing.readers.table import listed_sizes, reads
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.sizes import (
    divided,
    follows_batch,
    follows_input,
    for_one_sample,
    is_one,
    measured,
    plain,
    symbolic,
)
from archdsl.runtime.tracing.trace import Blame, Unreadable
from archdsl.runtime.tracing.views import (
    Axis,
    Tangled,
    View,
    axis_of,
    has_batch,
    size_of,
)


def moved(r: Recording, view: View) -> View:
    return replace(view, where=(r.region, r.place()))


def axis_for(r: Recording, size: Any) -> Axis:
    """A new axis of this size. If that is a multiple of the batch's, it holds the batch."""
    if not follows_batch(size):
        return axis_of(size)
    batch = r.batch_axis()
    return batch + axis_of(divided(size, size_of(batch)))


@reads("view reshape")
def _reshape(r: Recording, input: Any, *given: Any, **named: Any) -> View:
    view, shape = view_of(r, input), listed_sizes((*given, *named.values()))
    if wrong := _wrong_flatten(r, view, shape):
        return wrong
    total, known = size_of(sum(view.axes, ())), prod(n for n in shape if plain(n) != -1)
    if plain(total) % plain(known) or (-1 not in shape and total != known):
        raise mistakes.wrong_view(view, plain(shape))
    rest = divided(total, known)
    if isinstance(symbolic(rest), Quotient) and follows_input(shape) and -1 in shape:
        # Sizes may cancel although their expressions do not, as a length does with rows×columns.
        fixed = measured(plain(rest), for_one_sample(rest), for_one_sample(rest))
        with suppress(Tangled):
            found = view.simplified().reshaped([fixed if n == -1 else n for n in shape])
            own = {factor for axis in view.axes for factor in axis}
            if all(
                f in own and not follows_input(f.size)
                for f in found.axes[shape.index(-1)]
            ):
                return moved(r, found)
    return reshaped(r, view, [rest if n == -1 else n for n in shape])


def reshaped(r: Recording, view: View, shape: list[Any]) -> View:
    try:
        return moved(r, view.simplified().reshaped(shape))
    except Tangled:
        view = moved(r, _merged_where_changed(view, plain(shape)))
    try:
        return moved(r, r.view(r.settled(view), view.batch).reshaped(shape))
    except Tangled:
        raise mistakes.batch_changed(view, plain(shape)) from None


def _merged_where_changed(view: View, shape: list[int]) -> View:
    """One axis for all those between the ones that the new shape starts and ends with."""
    old, start, end = plain(view.shape), 0, 0
    room = min(len(old), len(shape)) - 1
    while start < room and old[start] == shape[start]:
        start += 1
    while start + end < room and old[-1 - end] == shape[-1 - end]:
        end += 1
    axes, stop = view.axes, len(old) - end
    return view.with_axes([*axes[:start], sum(axes[start:stop], ()), *axes[stop:]])


def _wrong_flatten(r: Recording, view: View, shape: tuple[Any, ...]) -> View | None:
    """The result of `x.view(-1, 400)` where a sample does not have 400 values."""
    if not (r.importing and view.is_batched and view.batch.dim == 0):
        return None
    sample, features = plain(view.shape[1:]), plain(shape[-1]) if shape else -1
    ends = {-1, *(prod(sample[at:]) for at in range(len(sample) + 1))}
    if len(shape) != 2 or shape[0] not in (-1, r.batch) or features in ends:
        return None
    if view.batch.is_folded or (
        shape[0] == -1 and sample and sample[-1] % features == 0
    ):
        return None
    x = r.settled(view, Layout.FIRST)
    flat = x if x.tensor.is_vector else r.apply(Flatten, [x])
    why = Unreadable(
        f"this view makes rows of {features}, but each sample is {x.tensor}, which has {prod(sample)} values",
        f"Write x.flatten(1), and build the next layer for {prod(sample)} features.",
        Blame.SIZES,
    )
    return r.view(repairs.claiming(r, flat, features, why), view.batch)


@reads("view_as reshape_as")
def _reshape_as(r: Recording, input: Any, other: Any) -> View:
    shape = r.traced[other].shape if other in r.traced else other.shape
    return reshaped(r, view_of(r, input), list(shape))


@reads("flatten ravel")
def _flatten(r: Recording, input: Any, start_dim: int = 0, end_dim: int = -1) -> View:
    view = view_of(r, input).padded(1)
    axes, start, stop = (
        view.axes,
        start_dim % len(view.axes),
        end_dim % len(view.axes) + 1,
    )
    return moved(
        r, view.with_axes([*axes[:start], sum(axes[start:stop], ()), *axes[stop:]])
    )


@reads("unflatten")
def _unflatten(r: Recording, input: Any, dim: int, sizes: Any) -> View:
    shape, dim = view_of(r, input).shape, dim % input.dim()
    return _reshape(r, input, (*shape[:dim], *sizes, *shape[dim + 1 :]))


@reads("unsqueeze")
def _unsqueeze(r: Recording, input: Any, dim: int) -> View:
    view, dim = view_of(r, input), dim % (input.dim() + 1)
    return moved(r, view.with_axes([*view.axes[:dim], (), *view.axes[dim:]]))


@reads("squeeze")
def _squeeze(r: Recording, input: Any, *given: Any, **named: Any) -> View:
    view, dims = view_of(r, input), listed_sizes((*given, *named.values()))
    if not dims and view.is_batched and not view.batch.is_folded:
        r.warn(
            "squeeze() without a dimension drops the batch too when it holds one sample",
            "Name the dimensions, as in x.squeeze(-1), or use x.flatten(1).",
        )
    chosen = {dim % max(input.dim(), 1) for dim in dims} or range(input.dim())
    dropped = [dim for dim in chosen if input.shape[dim : dim + 1] == (1,)]
    axes = [axis for dim, axis in enumerate(view.axes) if dim not in dropped]
    # An axis that is 1 only for this input joins the last one.
    if spare := sum((view.axes[dim] for dim in dropped), ()):
        axes[-1] += spare
    return moved(r, view.with_axes(axes))


@reads("permute")
def _permute(r: Recording, input: Any, *given: Any, **named: Any) -> View:
    view, dims = view_of(r, input), listed_sizes((*given, *named.values()))
    return moved(r, view.with_axes(view.axes[dim] for dim in dims))


@reads("transpose swapaxes swapdims")
def _transpose(r: Recording, input: Any, dim0: int, dim1: int) -> View:
    order = list(range(input.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(r, input, order)


@reads("mT")
def _swap_last(r: Recording, input: Any) -> View:
    return _transpose(r, input, -2, -1)


@reads("t T H")
def _reverse(r: Recording, input: Any) -> View:
    return _permute(r, input, list(reversed(range(input.dim()))))


@reads("movedim moveaxis")
def _move(r: Recording, input: Any, source: Any, destination: Any) -> View:
    # On the meta device it costs nothing to ask PyTorch for the order.
    marks = torch.empty(*range(1, input.dim() + 1), device="meta")
    return _permute(r, input, [n - 1 for n in marks.movedim(source, destination).shape])


@reads("expand broadcast_to")
def _expand(r: Recording, input: Any, *given: Any, **named: Any) -> View:
    shape = listed_sizes((*given, *named.values()))
    view = view_of(r, input).padded(len(shape))
    axes = [
        axis or (() if size == -1 or is_one(size) else axis_for(r, size))
        for axis, size in zip(view.axes, shape)
    ]
    if sum(map(has_batch, axes)) > 1:
        raise mistakes.across_batch(r, [view, view.with_axes(axes)])
    return moved(r, view.with_axes(axes))


@reads("expand_as")
def _expand_as(r: Recording, input: Any, other: Any) -> View:
    return _expand(
        r, input, r.traced[other].shape if other in r.traced else other.shape
    )


@reads("repeat tile")
def _repeat(r: Recording, input: Any, *given: Any, **named: Any) -> View:
    counts = listed_sizes((*given, *named.values()))
    view = view_of(r, input).padded(len(counts))
    counts = (1,) * (len(view.axes) - len(counts)) + counts
    return moved(
        r, view.with_axes(axis_for(r, n) + a for n, a in zip(counts, view.axes))
    )


@reads("repeat_interleave")
def _interleave(r: Recording, input: Any, repeats: Any, dim: Any = None) -> View:
    if not isinstance(repeats, int):
        raise TypeError(repeats)
    view = _flatten(r, input) if dim is None else view_of(r, input)
    axes = list(view.axes)
    axes[dim or 0] += axis_for(r, repeats)
    return moved(r, view.with_axes(axes))


@reads("contiguous clone cpu cuda requires_grad alias conj")
def _unchanged(r: Recording, input: Any, *_: Any, **__: Any) -> View:
    return view_of(r, input)


@reads("detach data")
def _detach(r: Recording, input: Any) -> View:
    if not (input.is_floating_point() and view_of(r, input).base in r.learned):
        return view_of(r, input)
    x, batch = operand(r, input)
    return r.view(r.apply(Detach, [x]), batch)


@reads("float double half bfloat16", torch.float32)
@reads("long int short", torch.long)
@reads("bool", torch.bool)
def _cast(dtype: torch.dtype, r: Recording, input: Any) -> View:
    """The language turns integers and booleans into floats wherever they are needed."""
    rounds = input.is_floating_point() and not dtype.is_floating_point
    if not (rounds or (dtype is torch.bool and input.dtype is not dtype)):
        return view_of(r, input)
    view = view_of(r, input)
    if isinstance(view.base, int | float):
        return replace(
            view, base=int(bool(view.base) if dtype is torch.bool else view.base)
        )
    x, batch = operand(r, input)
    if dtype is torch.bool:
        return r.view(r.apply(Operator, [x], symbol="!=", right=0), batch)
    return r.view(r.apply(Truncate, [x]), batch)


@reads("to type type_as")
def _to(r: Recording, input: Any, *given: Any, **named: Any) -> View:
    kinds = (getattr(each, "dtype", each) for each in (*given, *named.values()))
    dtype = next((each for each in kinds if isinstance(each, torch.dtype)), input.dtype)
    return _cast(dtype, r, input)
