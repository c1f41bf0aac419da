"""Name an arrangement of factors: as a layer that does just that, as an index, or by a pattern."""

from collections.abc import Sequence
from typing import Any

from archdsl.layers import DType, Layer, Layout, Tensor, rearrange
from archdsl.layers.functions.factors import Quotient
from archdsl.layers.functions.indexing import Index, Range
from archdsl.layers.functions.products import SwapLastAxes
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.runtime.tracing.sizes import follows_input, symbolic
from archdsl.runtime.tracing.views import Axis, Factor, size_of

Call = tuple[type[Layer], dict[str, Any]]

_POSITIONS = {1: "t", 2: "hw", 3: "dhw"}
_PLAIN = "abcdefghijklmnop"


def arrangement(
    x: Tensor,
    dims: Sequence[Any],
    source: tuple[Axis, ...],
    target: tuple[Axis, ...],
    wanted: Layout | None,
) -> Call:
    """The call that brings the axes of `x` from one order to another.

    `dims` are the sizes of `x`. `wanted` is the layout in which the result will be read, if any.
    """
    is_split = any(axis[1:] for axis in source)
    is_values = x.is_batched and x.dtype is DType.FLOAT
    if is_values and (call := _as_layer(x, source, target, wanted)):
        return call
    swaps = source[1:] and target == (*source[:-2], *source[:-3:-1])
    if swaps and not is_split and wanted is Layout.PLAIN:
        return SwapLastAxes, {}
    only_ones = not is_split and [*filter(None, source)] == [*filter(None, target)]
    if only_ones and source != target and (not is_values or wanted is Layout.PLAIN):
        return Index, {"items": _ones_as_index(source, target)}
    return Rearrange, _pattern(x, dims, source, target)


def _as_layer(
    x: Tensor, source: tuple[Axis, ...], target: tuple[Axis, ...], wanted: Layout | None
) -> Call | None:
    first, last = source[:1], source[-1:]
    if source[1:] and target == (sum(source, ()),):
        return rearrange.Flatten, {}
    if x.is_vector and wanted is Layout.FIRST and (sum(target, ()),) == source:
        return rearrange.Reshape, {"shape": tuple(map(size_of, target))}
    if x.is_map and len(source[0]) == 2 and target == (source[0][::-1], *source[1:]):
        return rearrange.Shuffle, {"groups": source[0][0].size}
    is_in_order = sum(source, ()) == sum(target, ()) and len(target) > len(source)
    if (
        x.layout is Layout.LAST
        and is_in_order
        and target[-1:] == last
        and wanted in (None, x.layout)
    ):
        sizes = tuple(map(size_of, target[:-1]))
        if not follows_input(sizes) and any(axis[1:] for axis in source):
            return rearrange.Reshape, {
                "shape": Tensor((*sizes, rearrange.WILDCARD), x.layout)
            }
    if any(axis[1:] for axis in source) or source == target:
        return None
    if x.is_map and wanted is not Layout.FIRST:
        if target == (sum(source[1:], ()), *first):
            return rearrange.Tokens, {}
        if target == (*source[1:], *first):
            return rearrange.ChannelsLast, {}
    if x.layout is Layout.LAST:
        if target == (*last, *source[:-1]) and wanted in (Layout.FIRST, None):
            return rearrange.ChannelsFirst, {}
        if target == source[::-1] and x.rank == 1 and wanted is Layout.LAST:
            return rearrange.Transpose, {}
        if target == (sum(source[:-1], ()), *last) and wanted is not Layout.FIRST:
            return rearrange.Tokens, {}
    return None


def _ones_as_index(
    source: tuple[Axis, ...], target: tuple[Axis, ...]
) -> tuple[Any, ...]:
    """An index that drops and adds axes of size 1. It keeps the last ones where it can."""
    old, new, items = list(source), list(target), list[Any]()
    while old or new:
        if old[-1:] == new[-1:]:
            items += [Range()] * bool(items)
            del old[-1], new[-1]
        elif old and not old[-1]:
            items.append(0)
            old.pop()
        else:
            items.append(None)
            new.pop()
    return tuple(reversed(items))


def _letters(x: Tensor) -> str:
    positions = _POSITIONS.get(x.rank, "")
    if x.layout is Layout.IDS and positions:
        return positions
    if x.layout is Layout.PLAIN or len(positions) != x.rank:
        return _PLAIN
    return f"c{positions}" if x.layout is Layout.FIRST else f"{positions}c"


def _pattern(
    x: Tensor, dims: Sequence[Any], source: tuple[Axis, ...], target: tuple[Axis, ...]
) -> dict[str, Any]:
    names: dict[Factor, str] = {}
    given: list[Factor] = []
    for at, (letter, axis) in enumerate(zip(_letters(x), source)):
        for number, factor in enumerate(axis, 1):
            names[factor] = f"{letter}{number}" if axis[1:] else letter
        is_features = at == (0 if x.layout is Layout.FIRST else len(source) - 1)
        free = [factor for factor in axis if follows_input(factor.size)]
        free.sort(key=lambda factor: not isinstance(symbolic(factor.size), Quotient))
        # If the model gives every part of an axis that can change, the pattern must insist on them too.
        if not follows_input(dims[at]):
            free = list(axis[::-1] if is_features else axis)
        given += [factor for factor in axis if factor not in free[:1] and axis[1:]]
    new = [factor for axis in target for factor in axis if factor not in names]
    names |= {f: f"r{n}" if new[1:] else "r" for n, f in enumerate(new, 1)}

    def text(side: tuple[Axis, ...]) -> str:
        groups = (" ".join(map(names.__getitem__, axis)) for axis in side)
        return " ".join(f"({each})" if " " in each else each or "1" for each in groups)

    pattern = f"{text(source)} → {text(target)}".strip()
    return {"pattern": pattern} | {names[each]: each.size for each in given + new}
