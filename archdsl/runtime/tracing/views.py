"""Name a run of `view`, `permute`, `chunk` and the like by what it does to the values.

The run is replayed on a tensor of the values' indices, and the result is compared with what
each of the language's layers would make of it. So no way of spelling it needs its own rule.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from archdsl.graph import Node, Region, Value
from archdsl.layers import Layer, Layout, Tensor, rearrange
from archdsl.layers.base import Misfit
from archdsl.layers.embedding import Select
from archdsl.layers.resize import Crop
from archdsl.layers.tensor import shape_text
from archdsl.runtime.examples import name_of, results
from archdsl.runtime.modules import module_for
from archdsl.runtime.tracing.trace import lacking

MOVES = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim swapaxes
    clone chunk split narrow unbind select __getitem__ channel_shuffle pixel_shuffle mT""".split()  # noqa: SIM905
)


class Moved(NamedTuple):
    """A tensor that holds the values of `base` in another arrangement, and has no node yet."""

    base: Value
    indices: torch.Tensor
    region: Region | None
    place: str


def _indices(x: Tensor, batch: int) -> torch.Tensor:
    count = batch * prod(x.shape)
    return torch.arange(count, dtype=torch.int32, device="cpu").view(batch, *x.shape)


def replayed(
    x: Value | Moved, batch: int, func: Callable[..., Any], args: Any, kwargs: Any
) -> list[torch.Tensor]:
    """The indices of `x` after one more of the `MOVES`."""
    indices = x.indices if isinstance(x, Moved) else _indices(x.tensor, batch)
    if name_of(func) in ("view", "view_as"):
        # The indices are not laid out in memory as the tensor is, so `view` could refuse them.
        indices = indices.contiguous()
    return results(func(indices, *args, **kwargs))


def recognise(moved: Moved, batch: int, wanted: Layout | None) -> list[Node]:
    """The layers that rearrange the values so, to the layout `wanted` if one is needed."""
    x, indices = moved.base.tensor, moved.indices
    shape = tuple(indices.shape[1:])
    for layers in _candidates(x, indices, wanted) if shape and indices.numel() else ():
        nodes, y = [], x
        with suppress(Misfit):
            for layer in layers:
                layer.check(y)
                nodes.append(Node(layer, [Value(y)], [Value(layer.output(y))]))
                y = nodes[-1].tensor
            if y.shape == shape and (wanted in (None, y.layout) or y.is_vector):
                result = _indices(x, batch)
                for node in nodes:
                    result = module_for(node, {})(result)
                if torch.equal(result, indices):
                    return nodes
    raise lacking(f"layer that rearranges {x} into {shape_text(shape)} in this way")


def _candidates(
    x: Tensor, indices: torch.Tensor, wanted: Layout | None
) -> Iterator[list[Layer]]:
    """What the layers could be, simplest first, with arguments read off the first indices."""
    yield []
    yield [rearrange.Flatten()]
    yield [rearrange.ChannelsFirst()]
    yield [rearrange.Tokens()]
    yield [rearrange.ChannelsLast()]
    yield [rearrange.Transpose()]
    shape, corner = tuple(indices.shape[1:]), (0,) * indices.dim()
    cell = int(indices[corner]) % prod(x.shape)
    first = [0, *map(int, np.unravel_index(cell, x.shape))]
    yield [Select(i=-1 if 0 < first[1] == x.positions - 1 else first[1])]
    if len(shape) == len(x.shape):
        start = first[x.feature_axis]
        stop = start + indices.size(x.feature_axis)
        yield [rearrange.Slice(start=start, stop=None if stop == x.features else stop)]
    if x.is_map and len(shape) == len(x.shape):
        step = int(indices[0, min(1, shape[0] - 1)][corner[2:]]) // x.positions
        yield [rearrange.Shuffle(groups=max(x.features // max(step, 1), 1))]
        yield [rearrange.PixelShuffle(r=max(shape[1] // x.spatial[0], 1))]
        yield [Crop(size=shape[1:])]
    layout = wanted if wanted and shape[1:] else Layout.FIRST
    yield [rearrange.Reshape(shape=Tensor(shape, layout))]
    yield [rearrange.ChannelsFirst(), rearrange.Reshape(shape=Tensor(shape))]
