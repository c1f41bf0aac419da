"""What a layer does along each axis of an input: which of its cells an output cell can see."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from archdsl.layers.tensor import Shape, Tensor


class Running(NamedTuple):
    """A cell of the output's `axis` sees its own place and those before it."""

    axis: int


class Sliding(NamedTuple):
    """Cell `j` of the output's `axis` sees `reach` cells, from `j - before` on."""

    axis: int
    before: int
    reach: int = 1


class Cut(NamedTuple):
    """The layer does nothing but take a range of this axis, from `start` on."""

    axis: int
    start: int


class Normalised(NamedTuple):
    """The cells of the output's `axis` share one total, as in a softmax."""

    axis: int


class Last(NamedTuple):
    """The output has only what stands at the last place."""


AxisUse = int | str | Running | Sliding | Cut | Normalised | Last | None
"""An integer is the axis of the output that it becomes, cell for cell; `-n` is the `n`th that `Each`
has folded into the batch. A string names an axis that is summed over. None is any other mixing or moving."""
AxisMap = tuple[AxisUse, ...]
KEYS = "keys"
"""The axis that attention sums over."""


def place_of(use: AxisUse) -> object:
    """The axis of the output, or the name of the sum, that an input's axis goes to."""
    return getattr(use, "axis", use)


def kept(x: Tensor, but: Sequence[int] = (), use: AxisUse = None) -> AxisMap:
    """Each axis stays where it is, and `use` stands for those in `but`."""
    return tuple(use if at in but else at for at in range(len(x.shape)))


def per_position(x: Tensor, use: AxisUse = None) -> AxisMap:
    return kept(x, [feature_position(x)], use)


def feature_position(x: Tensor) -> int:
    return 0 if x.feature_axis == 1 else len(x.shape) - 1


def broadcast_to(shape: Shape, axes: Sequence[AxisUse]) -> AxisMap:
    """The map of a shape that is broadcast against the last of these axes."""
    return tuple(axes[len(axes) - len(shape) :])


def regrouped(before: Shape, after: Shape) -> AxisMap:
    """The map of a reshape. An axis stays whole if it keeps its size, and as many values come before it."""
    places = {(prod(after[:at]), size): at for at, size in enumerate(after)}
    return tuple(
        places.get((prod(before[:at]), size)) for at, size in enumerate(before)
    )
