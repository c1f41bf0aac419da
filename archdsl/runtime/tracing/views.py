"""Follow a tensor's axes, and the batch among them, through reshapes and permutations.

Each axis is a row of *factors*. A reshape regroups them, and splits one where it must. Nothing
is added to the graph until an operation needs the tensor's values.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from archdsl.graph import Region, Value
from archdsl.records import record
from archdsl.runtime.tracing import sizes
from archdsl.runtime.tracing.sizes import divided, follows_input, is_one, plain


@record
class Factor:
    size: Any
    is_batch: bool = False


Axis = tuple[Factor, ...]
"""The first factor changes most slowly. An axis that is 1 for every input has none."""


def axis_of(size: Any) -> Axis:
    return () if is_one(size) else (Factor(size),)


def size_of(axis: Iterable[Factor]) -> Any:
    return prod(factor.size for factor in axis)


def has_batch(axis: Axis) -> bool:
    return any(factor.is_batch for factor in axis)


class Tangled(Exception):
    """A reshape cuts across factors."""


class Batch(NamedTuple):
    """Where the batch is in a live tensor. It may be folded into one axis with other factors."""

    dim: int | None = None
    """None if the tensor is the same for every sample."""
    factors: Axis = ()

    @property
    def is_folded(self) -> bool:
        return len(self.factors) > 1

    def axis(self, dim: int) -> int:
        """The number that another dimension has within one sample."""
        is_behind = self.dim is not None and dim > self.dim
        return dim - (is_behind and not self.is_folded)

    def without(self, dims: Iterable[int]) -> "Batch":
        """Where the batch is once these dimensions are gone."""
        if self.dim is None:
            return self
        return self._replace(dim=self.dim - sum(dim < self.dim for dim in dims))

    def lines_up_with(self, other: "Batch") -> bool:
        def outer(batch: Batch) -> tuple[int, int]:
            at = [factor.is_batch for factor in batch.factors].index(True)
            return plain(size_of(batch.factors[:at])), plain(size_of(batch.factors))

        return self.dim == other.dim and outer(self) == outer(other)


@record
class View:
    """A live tensor, as an arrangement of a value in the graph or as one number throughout."""

    base: Value | float
    source: tuple[Axis, ...]
    """The axes of `base`."""
    axes: tuple[Axis, ...]
    """The live tensor's. Along a factor that `source` lacks, the values repeat."""
    where: tuple[Region | None, str] | None = None
    """The region and the line of its last move."""

    @classmethod
    def of(cls, value: Value, shape: Sequence[Any], batch: Batch) -> "View":
        source = list(map(axis_of, shape))
        axes = list(source)
        if batch.dim is not None and batch.is_folded:
            axes[batch.dim] = batch.factors
            source[batch.dim] = tuple(f for f in batch.factors if not f.is_batch)
        elif batch.dim is not None:
            axes.insert(batch.dim, batch.factors)
        return cls(value, tuple(source), tuple(axes))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def batch(self) -> Batch:
        found = (Batch(*each) for each in enumerate(self.axes) if has_batch(each[1]))
        return next(found, Batch())

    @property
    def is_batched(self) -> bool:
        """Whether samples have values of their own."""
        return isinstance(self.base, Value) and self.base.tensor.is_batched

    @property
    def sample(self) -> tuple[Axis, ...]:
        """The axes of one sample."""
        return tuple(
            tuple(factor for factor in axis if not factor.is_batch)
            for axis in self.axes
            if not (len(axis) == 1 and axis[0].is_batch)
        )

    def repeats_along(self, axis: Axis) -> bool:
        own = {factor for each in self.source for factor in each}
        return not any(f in own or (f.is_batch and self.is_batched) for f in axis)

    def with_axes(self, axes: Iterable[Axis]) -> "View":
        return replace(self, axes=tuple(axes))

    def padded(self, rank: int) -> "View":
        """The view with axes of size 1 in front, as broadcasting adds them."""
        return self.with_axes([()] * (rank - len(self.axes)) + list(self.axes))

    def reshaped(self, shape: Sequence[Any]) -> "View":
        """The view in another shape.

        Raises `Tangled` unless the new axes can be made of whole factors, or of parts of one.
        """
        pending = deque(factor for axis in self.axes for factor in axis)
        parts: dict[Factor, Axis] = {}
        axes: list[list[Factor]] = []
        for at, size in enumerate(shape):
            following = shape[at + 1] if shape[at + 1 :] else 0
            axes.append(_taken(pending, size, following, parts))
        if pending:
            if not axes or has_batch(tuple(pending)):
                raise Tangled
            axes[-1] += pending

        def leaves(axis: Iterable[Factor]) -> Axis:
            return tuple(
                leaf for f in axis for leaf in (leaves(parts[f]) if f in parts else [f])
            )

        source = tuple(map(leaves, self.source))
        return replace(self, source=source, axes=tuple(map(leaves, axes)))

    def simplified(self) -> "View":
        """The view with factors joined that are neighbours on both sides."""
        for axis in self.source:
            for pair in zip(axis, axis[1:]):  # noqa: RUF007
                if any(pair in zip(each, each[1:]) for each in self.axes):  # noqa: RUF007
                    whole = Factor(size_of(pair))
                    source, axes = (
                        tuple(_joined(each, pair, whole) for each in side)
                        for side in (self.source, self.axes)
                    )
                    return replace(self, source=source, axes=axes).simplified()
        return self


def _joined(axis: Axis, pair: Axis, whole: Factor) -> Axis:
    return tuple(whole if f is pair[0] else f for f in axis if f is not pair[1])


def _taken(
    pending: deque[Factor], size: Any, following: Any, parts: dict[Factor, Axis]
) -> list[Factor]:
    """The factors that make the next axis of a reshape. Those that are split are noted in `parts`."""
    axis: list[Factor] = []

    def take(part: Any) -> None:
        whole = pending.popleft()
        first, rest = parts[whole] = Factor(part), Factor(divided(whole.size, part))
        pending.appendleft(rest)
        axis.append(first)

    while (need := plain(size) // plain(size_of(axis))) > 1:
        have = plain(pending[0].size)
        if need % have == 0:
            axis.append(pending.popleft())
        elif have % need == 0 and not pending[0].is_batch:
            take(_rest_of(size, axis))
        else:
            raise Tangled
    if not follows_input(size):
        # The rest of a split is a constant if the reshape says so.
        if len(axis) == 1 and any(axis[0] in each for each in parts.values()):
            axis[0].size = size
        return axis
    # A size that is 1 only for this input still needs a factor, or its own.
    shares = follows_input(following) and plain(following) == 1
    while pending and plain(pending[0].size) == 1 and not (axis and shares):
        axis.append(pending.popleft())
    is_covered = any(follows_input(factor.size) for factor in axis)
    if not is_covered and pending and follows_input(pending[0].size):
        take(_rest_of(size, axis))
    return axis


def _rest_of(size: Any, axis: list[Factor]) -> Any:
    rest = divided(size, size_of(axis))
    return plain(rest) if sizes.follows_batch(rest) else rest
