"""Readers of indices, and of the functions that take a tensor apart."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from archdsl.graph import Opaque, Value
from archdsl.layers import DType, Layout, Tensor
from archdsl.layers.embedding import Select
from archdsl.layers.functions.indexing import ARRAY, Index, Range
from archdsl.layers.lowering import compact
from archdsl.layers.rearrange import Slice
from archdsl.layers.resize import Crop
from archdsl.runtime.tracing import mistakes
from archdsl.runtime.tracing.operands import in_step, view_of
from archdsl.runtime.tracing.readers.axes import is_features
from archdsl.runtime.tracing.readers.moves import moved
from archdsl.runtime.tracing.readers.sources import SAMPLE_NUMBERS
from archdsl.runtime.tracing.readers.table import Reading, reads
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.sizes import follows_input, plain, symbolic
from archdsl.runtime.tracing.trace import lacking
from archdsl.runtime.tracing.views import Axis, View, axis_of, has_batch, size_of
from archdsl.symbols import same

ALL = slice(None)


def by_dimension(index: Any, rank: int) -> list[Any]:
    """An index with an item for every dimension, and its `None`s."""
    is_several = isinstance(index, tuple) or (
        isinstance(index, list) and any(not isinstance(each, int) for each in index)
    )
    items = list(index) if is_several else [index]
    spare = rank - sum(each is not None and each is not ... for each in items)
    at = next((at for at, each in enumerate(items) if each is ...), len(items))
    items[at : at + 1] = [ALL] * spare
    return items


@reads("getitem")
def _getitem(r: Recording, input: Any, index: Any) -> View:
    items = by_dimension(index, input.dim())
    items = [torch.tensor(each) if isinstance(each, list) else each for each in items]
    if any(getattr(each, "dtype", type(each)) in (torch.bool, bool) for each in items):
        raise lacking("indexing by a mask, whose result's size would depend on values")
    view = view_of(r, input)
    given = iter(view.axes)
    view = view.with_axes(() if each is None else next(given) for each in items)
    items = [_simplest(each, axis) for each, axis in zip(items, view.axes)]
    if any(map(torch.is_tensor, items)):
        return _look_up(r, view, items, input)
    # Along an axis whose values repeat, or that has only one, nothing need be computed.
    axes, rest = [], []
    for item, axis in zip(items, view.axes):
        if item is not ALL and has_batch(axis):
            raise mistakes.along_batch(r, view.batch.dim or 0, len(view.axes))
        if isinstance(item, int) and view.repeats_along(axis):
            continue
        if isinstance(item, slice) and item is not ALL and view.repeats_along(axis):
            item, axis = ALL, axis_of(_length(item, size_of(axis)))
        axes.append(axis)
        rest.append(item)
    view = (
        moved(r, view.with_axes(axes))
        if tuple(axes) != view_of(r, input).axes
        else view
    )
    return view if all(each is ALL for each in rest) else _sliced(r, view, rest, input)


def _simplest(item: Any, axis: Axis) -> Any:
    if item is None:
        return ALL
    if not isinstance(item, slice):
        return item
    size = size_of(axis)
    start = None if same(symbolic(item.start), 0) else item.start
    reaches_end = item.stop is not None and (
        same(symbolic(item.stop), symbolic(size))
        or (not follows_input((item.stop, size)) and plain(item.stop) >= plain(size))
    )
    bounds = (
        start,
        None if reaches_end else item.stop,
        None if item.step == 1 else item.step,
    )
    return ALL if bounds == (None, None, None) else slice(*bounds)


def _length(item: slice, size: Any) -> Any:
    places = range(plain(size))[plain(item)]
    bounds = (item.start or 0, size if item.stop is None else item.stop)
    start, stop = (at + size if plain(at) < 0 else at for at in bounds)
    is_inside = item.step is None and plain(stop - start) == len(places)
    return stop - start if is_inside else len(places)


def _as_range(item: Any) -> Any:
    return Range(item.start, item.stop, item.step) if isinstance(item, slice) else item


def _without_ones(view: View, items: list[Any]) -> tuple[View, list[Any], list[int]]:
    """Leaves out the axes of size 1 that the view has added, and gives their places in the result."""
    if all(view.source):
        added = [
            dim for dim, axis in enumerate(view.axes) if not axis and items[dim] is ALL
        ]
    else:
        added = []
    places = [dim - sum(isinstance(each, int) for each in items[:dim]) for dim in added]
    kept = [dim for dim in range(len(items)) if dim not in added]
    return (
        view.with_axes(view.axes[dim] for dim in kept),
        [items[dim] for dim in kept],
        places,
    )


def _sliced(r: Recording, view: View, items: list[Any], input: Any) -> View:
    view, items, added = _without_ones(view, items)
    x, batch = r.settled(view), view.batch
    r.name(x, input)
    own = [
        each for dim, each in enumerate(items) if dim != batch.dim or batch.is_folded
    ]
    y = _as_layer(r, x, own) or r.apply(Index, [x], items=_shortest(own))
    result = r.view(
        y, batch.without(d for d, each in enumerate(items) if isinstance(each, int))
    )
    axes = list(result.axes)
    for place in added:
        axes.insert(place, ())
    return moved(r, result.with_axes(axes))


def _shortest(items: list[Any]) -> tuple[Any, ...]:
    used = [at for at, each in enumerate(items) if each is not ALL]
    ranges = list(map(_as_range, items))
    if used[0] > 1 and used[-1] == len(items) - 1:
        return ..., *ranges[used[0] :]
    return tuple(ranges[: used[-1] + 1])


def _as_layer(r: Recording, x: Value, items: list[Any]) -> Value | None:
    tensor, node = x.tensor, x.producer
    (at, item), *others = [each for each in enumerate(items) if each[1] is not ALL]
    if follows_input(items):
        return None
    stacked = (
        vars(node.layer)["axis"] % len(items) if node and node.kind == "stack" else None
    )
    if node and at == stacked and isinstance(item, int) and not others:
        return node.inputs[item]
    if not (tensor.is_batched and tensor.dtype is DType.FLOAT):
        return None
    if isinstance(item, int):
        is_token = tensor.layout is Layout.LAST and tensor.rank == 1 and at == 0
        return r.apply(Select, [x], i=item) if is_token and not others else None
    if is_features(tensor, at) and not others and item.step is None:
        return r.apply(Slice, [x], start=item.start or 0, stop=item.stop)
    margins = _margins(tensor, items)
    return r.apply(Crop, [x], margin=compact(margins)) if margins else None


def _margins(x: Tensor, items: list[Any]) -> tuple[int, ...]:
    if not (x.is_map and x.rank <= 3 and items[0] is ALL):
        return ()
    margins = tuple(getattr(each, "start", 0) or 0 for each in items[1:])
    wanted = [slice(n, -n) if n > 0 else ALL for n in margins]
    return margins if items[1:] == wanted else ()


def _numbers_samples(view: View) -> bool:
    node = view.base.producer if isinstance(view.base, Value) else None
    return bool(
        node
        and isinstance(node.layer, Opaque)
        and node.layer.operation == SAMPLE_NUMBERS
    )


def _is_whole_axis(r: Recording, places: View, axis: Axis) -> bool:
    """Whether an index only counts through an axis, and so leaves it as it is."""
    node = places.base.producer if isinstance(places.base, Value) else None
    if not (
        node
        and node.kind == "arange"
        and [*filter(None, places.sample)] == [*places.source]
    ):
        return False
    return same(
        symbolic(tuple(r.trace.arguments[node].values())), symbolic((size_of(axis),))
    )


def _look_up(r: Recording, view: View, items: list[Any], input: Any) -> View:
    """An index with tensors in it, which must stand together."""
    places = [dim for dim, each in enumerate(items) if torch.is_tensor(each)]
    if places[-1] - places[0] >= len(places) or any(
        isinstance(each, int) for each in items
    ):
        raise TypeError(items)
    rank = max(items[dim].dim() for dim in places)
    arrays, inner = in_step(r, [view_of(r, items[dim]).padded(rank) for dim in places])
    batch, first = view.batch, places[0]
    if batch.dim in places:
        if batch.is_folded or not _numbers_samples(arrays.pop(places.index(batch.dim))):
            raise mistakes.along_batch(r, batch.dim or 0, len(items))
    elif batch.dim is not None and (
        items[batch.dim] is not ALL or inner.dim is not None
    ):
        raise mistakes.across_batch(r, [view, *arrays])
    if inner.dim is not None:
        after = inner._replace(dim=first + inner.dim)
    else:
        is_behind = batch.dim is not None and batch.dim > first
        after = (
            batch._replace(dim=batch.dim + rank - len(places)) if is_behind else batch
        )
    if (
        len(arrays) == 1
        and len(places) == len(items)
        and _is_whole_axis(r, arrays[0], view.axes[-1])
    ):
        axes = [
            view.axes[-1] if axis and not has_batch(axis) else axis
            for axis in arrays[0].axes
        ]
        if batch.dim is None or (
            after.dim is not None and view.axes[:-1] == (batch.factors,)
        ):
            return moved(
                r, view.with_axes(batch.factors if has_batch(a) else a for a in axes)
            )
    x, values = r.settled(view), [r.settled(each, Layout.PLAIN) for each in arrays]
    r.name(x, input)
    own = [
        ARRAY if torch.is_tensor(each) else each
        for dim, each in enumerate(items)
        if dim != batch.dim or batch.is_folded
    ]
    if not values:
        raise TypeError(items)
    return r.view(r.apply(Index, [x, *values], items=_shortest(own)), after)


def _along(r: Recording, input: Any, dim: int, item: Any) -> View:
    return _getitem(r, input, (*[ALL] * (dim % input.dim()), item))


@reads("select index_select")
def _select(r: Recording, input: Any, dim: int, index: Any) -> View:
    return _along(r, input, dim, index)


@reads("narrow")
def _narrow(r: Recording, input: Any, dim: int, start: int, length: int) -> View:
    return _along(r, input, dim, slice(start, start + length or None))


@reads("unbind")
def _unbind(r: Recording, input: Any, dim: int = 0) -> Reading:
    return [_along(r, input, dim, at) for at in range(input.size(dim))]


@reads("split split_with_sizes")
def _split(
    r: Recording, input: Any, sizes: Any = None, dim: int = 0, **named: Any
) -> Reading:
    (sizes,) = [sizes] if sizes is not None else named.values()
    if isinstance(sizes, int):
        sizes = [sizes] * -(-input.size(dim) // plain(sizes))
    bounds = [None, *accumulate(sizes[:-1]), None]
    return [_along(r, input, dim, slice(*each)) for each in pairwise(bounds)]


@reads("tensor_split")
def _split_at(
    r: Recording, input: Any, indices: Sequence[int], dim: int = 0
) -> Reading:
    bounds = [None, *indices, None]
    return [_along(r, input, dim, slice(*each)) for each in pairwise(bounds)]


@reads("chunk")
def _chunk(r: Recording, input: Any, chunks: int, dim: int = 0) -> Reading:
    size = view_of(r, input).shape[dim]
    return _split(r, input, (size + chunks - 1) // chunks, dim)
