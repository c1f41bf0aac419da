"""Turn the live tensors that an operation takes into values of one sample."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from archdsl.graph import Value
from archdsl.layers import Layer, Layout
from archdsl.runtime.tracing import constants, mistakes
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.sizes import plain
from archdsl.runtime.tracing.trace import Unreadable
from archdsl.runtime.tracing.views import Axis, Batch, View, has_batch, size_of


def view_of(r: Recording, tensor: Any) -> View:
    if isinstance(tensor, int | float):
        return View(int(tensor) if isinstance(tensor, bool) else tensor, (), ())
    if not torch.is_tensor(tensor):
        raise TypeError(tensor)
    if tensor in r.overwritten:
        what = "this changes a tensor in place, and the model goes on to use another view of it"
        r.miss(Unreadable(what, "Compute a new tensor instead."), r.overwritten[tensor])
    if tensor not in r.traced:
        r.traced[tensor] = constants.introduced(r, tensor)
    return r.traced[tensor]


def operand(
    r: Recording, tensor: Any, wanted: Layout | None = None
) -> tuple[Value, Batch]:
    """One sample of a tensor, and where the batch is. The next layer reads it as `wanted`."""
    view = view_of(r, tensor)
    value = r.settled(view, wanted)
    r.name(value, tensor)
    return value, view.batch


def shared(r: Recording, tensor: Any) -> Value:
    """A tensor that must be the same for every sample, as a weight is."""
    x, batch = operand(r, tensor)
    if batch.dim is not None:
        raise Unreadable("the language has no layer whose weights come from the batch")
    return x


def features_last(r: Recording, tensor: Any) -> tuple[Value, Batch]:
    x, batch = operand(r, tensor, Layout.LAST)
    own_axis(r, batch, -1, tensor.dim())
    return x, batch


class Samples(NamedTuple):
    """The input of a layer that takes dimension 0 for the batch and dimension 1 for channels."""

    recording: Recording
    x: Value
    view: View
    each: bool
    """Whether the first axis of `x` is among what the layer takes for the batch."""

    @classmethod
    def of(cls, r: Recording, tensor: Any) -> "Samples":
        view = view_of(r, tensor)
        if view.batch.dim not in (None, 0):
            raise mistakes.batch_as_channels(r, tensor)
        first, *rest = view.axes
        each = bool(first) and view.sample != tuple(rest)
        wanted = Layout.LAST if each and len(rest) == 1 else Layout.FIRST
        x = r.settled(view if first else view.with_axes(rest), wanted)
        r.name(x, tensor)
        return cls(r, x, view, each)

    @property
    def was_last(self) -> bool:
        """Whether the model passes features-last values as they are."""
        base, view = self.view.base, self.view
        is_last = isinstance(base, Value) and base.tensor.layout is Layout.LAST
        return is_last and view.sample == view.source

    def apply(self, kind: type[Layer], named: Any = None, /, **arguments: Any) -> Value:
        return self.recording.apply(kind, [self.x], named, each=self.each, **arguments)

    def result(self, y: Value) -> View:
        return self.recording.view(y, self.view.batch).padded(len(self.view.axes))


def own_axis(r: Recording, batch: Batch, dim: int, rank: int) -> int:
    """The axis of one sample that an operation works along; -1 if it is the last."""
    if dim % rank == batch.dim:
        raise mistakes.along_batch(r, dim, rank)
    return -1 if dim % rank == rank - 1 else batch.axis(dim % rank)


def in_step(r: Recording, views: Sequence[View]) -> tuple[list[View], Batch]:
    """Views of one rank, with the batch lined up. Each then has it, or the same values for all."""
    batches = [view.batch for view in views if view.is_batched]
    batches += [view.batch for view in views if view.batch.dim is not None]
    if not batches:
        return list(views), Batch()
    batch, lined_up = batches[0], []
    assert batch.dim is not None
    for view in views:
        axes = list(view.axes)
        if view.repeats_along(axes[batch.dim]) and not has_batch(axes[batch.dim]):
            is_spread = batch.is_folded and not axes[batch.dim]
            axes[batch.dim] = () if is_spread else batch.factors
            view = view.with_axes(axes)
        if view.axes[batch.dim] and not (
            view.batch.dim is not None and view.batch.lines_up_with(batch)
        ):
            raise mistakes.across_batch(r, views)
        if sum(map(has_batch, view.axes)) > 1:
            raise mistakes.across_batch(r, views)
        lined_up.append(view)
    return lined_up, batch


class Broadcast:
    """The operands of an operation that broadcasts all but their last `kept` dimensions."""

    def __init__(self, r: Recording, tensors: Sequence[Any], kept: int = 0) -> None:
        self._r = r
        views = [view_of(r, each) for each in tensors]
        rank = max(len(view.axes) for view in views)
        views, self.batch = in_step(r, [view.padded(rank) for view in views])
        self._spread: dict[int, Axis] = {}
        """The dimensions along which every operand repeats, and so the result does."""
        views = self._without_repeats(views, rank - kept)
        self._rank = len(views[0].sample)
        is_number = [not (kept or isinstance(view.base, Value)) for view in views]
        is_number[0] &= not all(is_number)
        found = {
            at: self._trimmed(view, max(kept, 2))
            for at, view in enumerate(views)
            if not is_number[at] and not self._is_vector(view, kept)
        }
        # Columns come first, since a vector beside one needs another axis.
        for at in sorted(range(len(views)), key=lambda at: any(views[at].axes[-1:])):
            if at not in found and not is_number[at]:
                found[at] = self._vector(views[at], [x.tensor for x in found.values()])
        for at, value in found.items():
            if torch.is_tensor(tensors[at]):
                r.name(value, tensors[at])
        self.operands: list[Any] = [
            found.get(at, view.base) for at, view in enumerate(views)
        ]
        """Values, and numbers where a tensor has one value throughout."""

    def _without_repeats(self, views: list[View], count: int) -> list[View]:
        rows = [list(view.axes) for view in views]
        for dim in range(count):
            repeats = [view.repeats_along(view.axes[dim]) for view in views]
            if dim == self.batch.dim and (all(repeats) or not self.batch.is_folded):
                continue
            if all(repeats):
                self._spread[dim] = max((row[dim] for row in rows), key=len)
            for row, is_repeat in zip(rows, repeats):
                row[dim] = () if is_repeat else row[dim]
        return [view.with_axes(row) for view, row in zip(views, rows)]

    @staticmethod
    def _is_vector(view: View, kept: int) -> bool:
        return not kept and len(view.source) < 2 and sum(map(bool, view.sample)) < 2

    def _trimmed(self, view: View, least: int) -> Value:
        """Leading axes of size 1 are as good as none, so it keeps those that its base has."""
        view = view.simplified()
        axes = list(view.sample)
        while len(axes) > least and not axes[0] and tuple(axes) != view.source:
            del axes[0]
        return self._r.settled(view.with_axes(axes), Layout.PLAIN)

    def _vector(self, view: View, others: list[Any]) -> Value:
        """A vector, shaped to broadcast as it does in PyTorch.

        In the language a vector lines up with the channels of a map, and not with a column.
        """
        view = view.simplified()
        axes, maps = view.sample, [x for x in others if x.is_map]
        if (
            axes[:1] == view.source
            and maps
            and all(len(x.shape) == len(axes) for x in maps)
        ):
            return self._r.settled(view.with_axes(view.source))
        is_misread = (
            axes
            and axes[-1]
            and (maps or any(x.shape == (plain(size_of(axes[-1])), 1) for x in others))
        )
        return self._trimmed(view, 2 if is_misread else 0)

    @property
    def tensors(self) -> list[Value]:
        return [each for each in self.operands if isinstance(each, Value)]

    def result(self, y: Value) -> View:
        dims = self._r.trace.dims[y]
        view = View.of(y, (1,) * (self._rank - len(dims)) + dims, self.batch)
        axes = [self._spread.get(dim, axis) for dim, axis in enumerate(view.axes)]
        return View(y, view.source[len(view.source) - len(dims) :], tuple(axes))
