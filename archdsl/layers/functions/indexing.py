"""NumPy's indexing, on one sample."""

import operator
from collections.abc import Sequence
from itertools import count
from math import prod
from typing import Annotated, Any, NamedTuple

from archdsl.diagnostics.words import counted
from archdsl.layers.axis_maps import AxisMap, AxisUse, Cut, Last, broadcast_to
from archdsl.layers.fields import Validator
from archdsl.layers.functions.base import (
    TensorFunction,
    broadcast,
    lined_up,
    permutation,
    require_places,
)
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import Bounds, Shape, Tensor
from archdsl.symbols import apply, is_never_negative, known, operands_of, same

ARRAY = "t"
"""Stands in an index for a tensor of integers. Those follow the indexed tensor among the inputs."""


class Range(NamedTuple):
    """`start:stop:step`."""

    start: Any = None
    stop: Any = None
    step: Any = None

    @property
    def is_backwards(self) -> bool:
        return self.step is not None and bool(self.step < 0)

    def forwards(self) -> "Range":
        """The same places, as they count along the flipped axis if the step is negative."""
        if not self.is_backwards:
            return self
        start, stop = (None if at is None else -at - 1 for at in self[:2])
        return Range(start, stop, None if self.step == -1 else -self.step)

    def length(self, size: Any) -> Any:
        if known(self, size):
            return len(range(size)[slice(*self)])
        start, stop, step = self.forwards()
        first = 0 if start is None else _clipped(start, size)
        last = size if stop is None else _clipped(stop, size)
        return (last - first + (step or 1) - 1) // (step or 1)

    def use(self, axis: int, size: int, is_alone: bool) -> AxisUse:
        """What it does to an axis of this size. `is_alone` says that the index changes no other axis."""
        places = range(size)[slice(*self)]
        if self == (-1, None, None):
            return Last()
        if (self.start or 0) < 0:
            return None
        if places == range(size) and self.step in (None, 1):
            return axis
        return Cut(axis, places.start) if is_alone else None

    def __str__(self) -> str:
        text = ":".join("" if part is None else str(part) for part in self)
        return text.removesuffix(":")


def _clipped(bound: Any, size: Any) -> Any:
    """Where a bound lies on an axis of this size."""
    if same(bound, 0) or any(same(size, each) for each in _dividend(bound)):
        return bound
    if is_never_negative(bound, size):
        return apply(min, bound, size)
    if known(bound):
        return apply(max, size + bound, 0)
    before = apply(slice, None, bound, kind=slice)
    return apply(len, apply(operator.getitem, apply(range, size), before))


def _dividend(bound: Any) -> tuple[Any, ...]:
    parts = operands_of(bound, operator.floordiv)
    return parts[:1] if parts and known(parts[1]) and parts[1] > 0 else ()


def _is_array(item: Any) -> bool:
    return isinstance(item, str)


def _is_place(item: Any) -> bool:
    """Whether an item of an index picks places, and so takes its axis away."""
    return not (item is None or item is Ellipsis or isinstance(item, Range))


class Index(TensorFunction):
    """`t[…]`. Each item is an integer, a `Range`, None, an ellipsis or `ARRAY`."""

    name = "[]"
    internal_fields = ("items",)
    needs_batch = False

    items: Annotated[tuple[Any, ...], Validator(tuple)]

    @property
    def title(self) -> str:
        return f"the index [{self.arguments()}]"

    @property
    def is_view(self) -> bool:  # type: ignore[override]
        return not any(map(_is_array, self.items))

    def _by_axis(self, x: Tensor) -> list[tuple[Any, Any]]:
        """Each item with the size of its axis, and a `Range` for each axis that is left as it is."""
        items = list(self.items)
        spare = len(x.shape) - sum(
            each is not None and each is not ... for each in items
        )
        dots = [at for at, each in enumerate(items) if each is ...]
        if spare < 0:
            axes = counted(len(x.shape), "axis", "axes")
            help = "leave out the batch axis"
            raise self.misfit(
                "index", f"has too many items for the {axes} of {x}", help
            )
        if dots[1:]:
            raise self.misfit("index", "may have only one ...")
        at = dots[0] if dots else len(items)
        items[at : at + 1] = [Range()] * spare
        sizes = iter(x.shape)
        return [(item, 1 if item is None else next(sizes)) for item in items]

    def check(self, x: Tensor, *arrays: Tensor) -> None:
        for array in arrays:
            self.require_integers(array)
        if broadcast([array.shape for array in arrays]) is None:
            help = "for every pair of places, write t[i[:, none], j]"
            raise self.mismatch(arrays, "their sizes must be equal or 1", help)
        sizes = (size for item, size in self._by_axis(x) if _is_array(item))
        for array, size in zip(arrays, sizes):
            among = f"an axis of {size} in {x.describe()}"
            require_places("an index", array, size, among, from_end=True)
        for item, size in self._by_axis(x):
            if item is None or _is_array(item) or not known(item, size):
                continue
            if not isinstance(item, Range):
                if not -size <= item < size:
                    message = (
                        f"has no place {item} on an axis of {size} in {x.describe()}"
                    )
                    raise self.misfit("index", message, "places count from 0")
            elif item.step == 0:
                raise self.misfit("index", "has a step of 0")
            elif not item.length(size):
                raise self.misfit(
                    "index", f"leaves nothing of an axis of {size} in {x}"
                )

    def _numpy_place(self, x: Tensor) -> int:
        """Where the axes of the arrays go among the others: first, unless all places stand together."""
        places = [at for at, item in enumerate(self.items) if _is_place(item)]
        if not places or places[-1] - places[0] >= len(places):
            return 0
        return [_is_place(item) for item, _ in self._by_axis(x)].index(True)

    def output(self, x: Tensor, *arrays: Tensor) -> Tensor:
        sizes = [
            size if item is None else item.length(size)
            for item, size in self._by_axis(x)
            if not _is_place(item)
        ]
        if all(item is ... or isinstance(item, Range) for item in self.items):
            return x.reshaped(sizes, x.layout)
        at = self._numpy_place(x)
        sizes[at:at] = _picked(arrays)
        return x.reshaped(sizes)

    def bounds(self, x: Tensor, *arrays: Tensor) -> Bounds | None:
        keeps_all = not arrays and same(prod(self.output(x).shape), prod(x.shape))
        return x.bounds if keeps_all else None

    def axis_maps(self, x: Tensor, *arrays: Tensor) -> list[AxisMap]:
        shape, first = self.output(x, *arrays).shape, self._numpy_place(x)
        picked = range(first, first + len(_picked(arrays)))
        others = (at for at in range(len(shape)) if at not in picked)
        bounds = (array.bounds for array in arrays)
        uses: list[AxisUse] = []
        for item, size in self._by_axis(x):
            if _is_place(item):
                ends = next(bounds) if _is_array(item) else (item, item)
                uses.append(Last() if ends == (-1, -1) else None)
                continue
            at = next(others)
            if item is not None:
                is_alone = x.shape == (*shape[:at], size, *shape[at + 1 :])
                uses.append(item.use(at, size, is_alone and self._only_cuts()))
        return [tuple(uses), *(broadcast_to(each.shape, picked) for each in arrays)]

    def _only_cuts(self) -> bool:
        return all(
            item is ... or (isinstance(item, Range) and item.step in (None, 1))
            for item in self.items
        )

    def formula(self, x: Tensor, *arrays: Tensor) -> Formula:
        axes, slots = len(_picked(arrays)), count(1)
        values: dict[str, Any] = {}

        def written(value: Any) -> str:
            values[name := f"at{len(values)}"] = value
            return "" if value is None else f"{{{name}}}"

        index = []
        for item in self.items:
            if _is_array(item):
                slot = next(slots)
                index.append(lined_up(f"{{{slot}}}", arrays[slot - 1], axes))
            elif isinstance(item, Range):
                index.append(":".join(map(written, item.forwards())).removesuffix(":"))
            else:
                index.append(
                    "None" if item is None else "..." if item is ... else written(item)
                )
        if x.is_batched and any(array.is_batched for array in arrays):
            spread = f"[:{', None' * axes}]" if axes else ""
            index.insert(0, f"torch.arange({{0}}.size(0), device={{0}}.device){spread}")
        elif x.is_batched and self.items[0] is not ...:
            index.insert(0, ":")
        order = permutation(self._order(x, arrays))
        return Formula(f"{{0}}{self._flips(x)}[{', '.join(index)}]{order}", **values)

    def _flips(self, x: Tensor) -> str:
        """PyTorch takes no negative step."""
        items = [item for item, _ in self._by_axis(x) if item is not None]
        dims = [
            str(at + x.is_batched)
            for at, item in enumerate(items)
            if isinstance(item, Range) and item.is_backwards
        ]
        return f".flip({', '.join(dims)})" if dims else ""

    def _order(self, x: Tensor, arrays: Sequence[Tensor]) -> list[int]:
        """The permutation from PyTorch's result to NumPy's, with the batch axis first.

        PyTorch takes single places out before it looks at whether the arrays stand together.
        """
        if not arrays:
            return []
        picked = [f"picked {at}" for at in range(len(_picked(arrays)))]
        each_sample = any(array.is_batched for array in arrays)
        given = iter(arrays)
        row: list[str] = [ARRAY if each_sample else "batch"] * x.is_batched
        for at, (item, _) in enumerate(self._by_axis(x)):
            if not _is_place(item):
                row.append(f"axis {at}")
            elif _is_array(item) and ((array := next(given)).shape or array.is_batched):
                row.append(ARRAY)
        places = [at for at, name in enumerate(row) if name == ARRAY]
        found = [name for name in row if name != ARRAY]
        wanted = [name for name in found if name != "batch"]
        at = places[0] if places and places[-1] - places[0] < len(places) else 0
        found[at:at] = ["batch"] * each_sample + picked
        at = self._numpy_place(x)
        wanted[at:at] = picked
        return [found.index(name) for name in ["batch"] * ("batch" in found) + wanted]

    def arguments(self) -> str:
        return ", ".join(
            "none" if item is None else "..." if item is ... else str(item)
            for item in self.items
        )


def _picked(arrays: Sequence[Tensor]) -> Shape:
    return broadcast([array.shape for array in arrays]) or ()
