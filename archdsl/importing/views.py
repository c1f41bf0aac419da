"""Name a run of `view`, `permute`, `chunk` and the like by what it does to the values.

The run is replayed on a tensor of the values' indices, and the result is compared with what
each of the language's layers would make of it. So no way of spelling it needs its own rule.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch

from archdsl.helpers.simple import center_crop
from archdsl.importing.trace import Frame, Lacking, Value
from archdsl.layers import Layout, Tensor
from archdsl.layers.tensor import shape_text

MOVES = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim swapaxes
    contiguous clone chunk split narrow unbind select __getitem__ channel_shuffle pixel_shuffle mT""".split()  # noqa: SIM905
)


class Moved(NamedTuple):
    """A value that has only been rearranged so far."""

    base: Value
    indices: torch.Tensor
    frames: tuple[Frame, ...]
    place: str


class Move(NamedTuple):
    kind: str
    arguments: dict[str, Any]
    result: Tensor


def indices_of(x: Tensor, batch: int) -> torch.Tensor:
    return torch.arange(batch * prod(x.shape), dtype=torch.int32, device="cpu").view(
        batch, *x.shape
    )


def recognise(
    x: Tensor, batch: int, moved: torch.Tensor, wanted: Layout | None
) -> list[Move]:
    """The layers that turn `x` into `moved`. `wanted` is the layout that its user needs, if it needs one."""
    start = indices_of(x, batch)
    if (
        moved.shape == start.shape
        and torch.equal(moved, start)
        and (wanted in (None, x.layout) or x.is_vector)
    ):
        return []
    shape = tuple(moved.shape[1:])
    for kind, arguments, layout, result in _candidates(x, start, moved, wanted):
        suits = wanted in (None, layout) or len(shape) == 1
        if suits and result.shape == moved.shape and torch.equal(result, moved):
            return [
                Move(
                    kind,
                    arguments,
                    Tensor(shape, layout if len(shape) > 1 else Layout.FIRST),
                )
            ]
    if x.layout is Layout.LAST and len(shape) == 3 and x.rank == 1:
        # Tokens back to a map.
        first = Tensor(x.shape[::-1])
        if start.mT.numel() == moved.numel() and torch.equal(
            start.mT.reshape(moved.shape), moved
        ):
            return [
                Move("ChannelsFirst", {}, first),
                Move("Reshape", {"shape": Tensor(shape)}, Tensor(shape)),
            ]
    raise Lacking(f"layer that rearranges {x} into {shape_text(shape)} in this way")


def _candidates(
    x: Tensor, start: torch.Tensor, moved: torch.Tensor, wanted: Layout | None
) -> Iterator[tuple[str, dict[str, Any], Layout, torch.Tensor]]:
    if moved.dim() < 2 or len(moved) != len(start) or not moved.numel():
        return
    axis, shape = x.feature_axis, tuple(moved.shape[1:])
    first = [
        int(index)
        for index in torch.unravel_index(moved.flatten()[0].long(), start.shape)
    ]
    yield "Flatten", {}, Layout.FIRST, start.flatten(1)
    if x.is_map:
        yield "Tokens", {}, Layout.LAST, start.flatten(2).mT
        yield "ChannelsLast", {}, Layout.LAST, start.movedim(1, -1)
    elif x.layout is Layout.LAST:
        if wanted is not Layout.LAST:
            yield "ChannelsFirst", {}, Layout.FIRST, start.movedim(-1, 1)
        yield "Tokens", {}, Layout.LAST, start.flatten(1, -2)
        if x.rank == 1:
            yield "Transpose", {}, Layout.LAST, start.mT
            yield (
                "Select",
                {"i": -1 if 0 < first[1] == x.positions - 1 else first[1]},
                Layout.FIRST,
                start[:, first[1]],
            )
    if moved.dim() == start.dim():
        stop = first[axis] + moved.size(axis)
        if stop <= x.features and moved.size(axis) < x.features:
            bounds = {
                "start": first[axis],
                "stop": None if stop == x.features else stop,
            }
            yield (
                "Slice",
                bounds,
                x.layout,
                start.narrow(axis, first[axis], moved.size(axis)),
            )
    if moved.shape == start.shape and x.is_map and x.features > 2:
        step = int(moved[0, 1].flatten()[0]) // x.positions
        if step > 0 and x.features % step == 0:
            yield (
                "Shuffle",
                {"groups": x.features // step},
                x.layout,
                start.unflatten(1, (-1, step)).transpose(1, 2).flatten(1, 2),
            )
    if x.is_map and x.rank == 2 and len(shape) == 3:
        scale = shape[1] // x.spatial[0]
        if scale > 1 and x.features % scale**2 == 0:
            yield (
                "PixelShuffle",
                {"r": scale},
                x.layout,
                torch.pixel_shuffle(start, scale),
            )
        if all(new <= old for new, old in zip(shape[1:], x.spatial)):
            yield "Crop", {"size": shape[1:]}, x.layout, center_crop(start, shape[1:])
    if moved.numel() == start.numel():
        layout = wanted or Layout.FIRST
        yield (
            "Reshape",
            {"shape": Tensor(shape, layout)},
            layout,
            start.view(moved.shape),
        )
