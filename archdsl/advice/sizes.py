"""Which input sizes a net takes, axis by axis."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from archdsl.advice.sweeping import Sweeper
from archdsl.analysis.checker import ABOUT_SIZES
from archdsl.analysis.report import Report
from archdsl.diagnostics import SpecError
from archdsl.diagnostics.render import Paint, plain, printable
from archdsl.diagnostics.words import counted, listed
from archdsl.layers import Tensor
from archdsl.layers.tensor import AXIS_NAMES

_FROM_ONE = 512
_AROUND = 256
_LONGEST_PERIOD = 128
_FAR = 2**24
_AROUND_EDGE = 16

Params = Callable[[int], int | None]
"""The net's parameter count at a size; None where it does not take that size."""


class Axis(NamedTuple):
    name: str
    tried: list[int]
    working: list[int]
    same_weights: list[int]
    """Those that need the weights that the spec's own input does."""

    def to_json(self) -> dict[str, Any]:
        return {
            "axis": self.name,
            "works": in_words(self.working, self.tried),
            "smallest": min(self.working, default=None),
            "same_weights": runs(self.same_weights, self.tried),
            "verified": runs(self.tried),
        }


class Sizes(NamedTuple):
    report: Report
    axes: list[Axis]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.report.name,
            "axes": [axis.to_json() for axis in self.axes],
        }

    def text(self, paint: Paint = plain) -> str:
        first, *rest = map(printable, _summary(self.report, self.axes))
        return "\n".join([paint(first, "strong"), *rest])

    def __repr__(self) -> str:
        return self.text()


def runs(sizes: Collection[int], tried: Collection[int] = ()) -> list[tuple[int, int]]:
    """Each unbroken stretch, as its first and last. With `tried`, only one of those can break it."""
    ranks = {size: rank for rank, size in enumerate(sorted(tried))}
    groups = groupby(
        enumerate(sorted(sizes)), lambda pair: ranks.get(pair[1], pair[1]) - pair[0]
    )
    stretches = ([size for _, size in group] for _, group in groups)
    return [(stretch[0], stretch[-1]) for stretch in stretches]


def ranges_text(
    sizes: Collection[int], conjunction: str = "and", tried: Collection[int] = ()
) -> str:
    texts = [
        f"{first} to {last}" if last > first else str(first)
        for first, last in runs(sizes, tried)
    ]
    return (
        listed(texts, conjunction)
        if len(texts) <= 6
        else f"{', '.join(texts[:4])}, … {texts[-1]}"
    )


def pattern(
    working: Collection[int], tried: Collection[int]
) -> tuple[int, list[int]] | None:
    """A period and the remainders that work, if that explains every size tried from the smallest on."""
    good = set(working)
    smallest = min(good)
    later = [size for size in tried if size >= smallest]
    periods = list(range(1, min(_LONGEST_PERIOD, len(later) // 3) + 1))
    if len(starts := [first for first, _ in runs(good)]) > 2:
        periods.append(starts[1] - starts[0])
    for period in periods:
        remainders = {size % period for size in good}
        if all((size % period in remainders) == (size in good) for size in later):
            return period, sorted(remainders)
    return None


def multiple_text(period: int, remainders: list[int]) -> str:
    plus = "" if remainders == [0] else f" plus {ranges_text(remainders, 'or')}"
    return f"multiple of {period}{plus}"


def in_words(working: Collection[int], tried: Collection[int]) -> str:
    if not working:
        return "no size"
    smallest, largest = min(working), max(working)
    unbounded = pattern(working, tried)
    found = unbounded or pattern(working, [size for size in tried if size <= largest])
    if found is None or (found[0] == 1 and not unbounded):
        if largest >= _FAR:
            return f"{ranges_text(working)}, among others"
        return f"only {ranges_text(working, tried=tried)}"
    period, remainders = found
    if period == 1:
        return "any size" if smallest == 1 else f"{smallest} or more"
    multiples = f"any {multiple_text(period, remainders)}"
    if not unbounded:
        return f"{multiples}, from {smallest} to {largest}"
    return f"{multiples}, from {smallest} up" if smallest > period else multiples


def explore(report: Report) -> Sizes:
    """The input sizes at which a net works.

    Raises `SpecError` if the net has a fault that no size of input cures.
    """
    if report.circuit is None or any(
        error.code not in (*ABOUT_SIZES, "not-divisible", "expect")
        for error in report.faults
    ):
        raise SpecError(report.errors)
    sweeper = Sweeper(report)
    by_size = {
        wire.tensor.spatial: wire
        for wire in reversed(report.circuit.inputs)
        if wire.tensor.rank
    }
    axes = [
        _axis(
            f"{name} of {wire.name}" if len(by_size) > 1 else name,
            sweeper,
            wire.tensor,
            axis,
            report.params,
        )
        for wire in reversed(by_size.values())
        for axis, name in enumerate(
            AXIS_NAMES.get(wire.tensor.rank)
            or [f"axis {n + 1}" for n in range(wire.tensor.rank)]
        )
    ]
    if not report.complete and not (axes and all(axis.working for axis in axes)):
        raise SpecError(report.errors)
    return Sizes(report, axes)


def _axis(
    name: str, sweeper: Sweeper, x: Tensor, axis: int, own_params: int | None
) -> Axis:
    # If the net's own input fails, it gives the other axes no size to stay at.
    varied = [axis] if own_params is not None else range(x.rank)
    counts: dict[int, int | None] = {}

    def check(sizes: Iterable[int]) -> set[int]:
        asked = set(sizes)
        if new := sorted(asked - counts.keys()):
            cases = [sweeper.prober.resized(dict.fromkeys(varied, n), x) for n in new]
            counts.update(zip(new, sweeper.params(cases)))
        return asked

    def params(size: int) -> int | None:
        check([size])
        return counts[size]

    near = check(_near_sizes(x.spatial[axis], params))
    tried = sorted(near | check(_far_sizes(near, params, own_params)))
    working = [size for size in tried if params(size) is not None]
    return Axis(
        name, tried, working, [size for size in working if params(size) == own_params]
    )


def _near_sizes(own: int, params: Params) -> Iterator[int]:
    yield from range(1, _FROM_ONE + 1)
    yield from range(max(own - _AROUND, 1), own + _AROUND + 1)
    # Multiples and powers of two reveal a period that is too long to repeat in those ranges.
    yield from (
        2 * own,
        3 * own,
        *(2**power for power in range((4 * own).bit_length())),
    )
    if own <= _FROM_ONE + _AROUND or params(own) is None:
        return
    # A long input leaves a gap, in which the smallest size and the ends of the own weights' range may lie.
    edges = [
        bisect_left(range(own), True, lo=1, key=lambda size: params(size) is not None),
        bisect_left(
            range(own), True, lo=1, key=lambda size: params(size) == params(own)
        ),
        bisect_left(
            range(2 * own), True, lo=own, key=lambda size: params(size) != params(own)
        ),
    ]
    for edge in edges:
        yield from _around(edge)


def _around(edge: int) -> range:
    return range(max(edge - _AROUND_EDGE, 1), edge + _AROUND_EDGE)


def _far_sizes(near: set[int], params: Params, own_params: int | None) -> Iterator[int]:
    """A huge size in the pattern of `near`, and those where the net fails or needs other weights."""
    working = [size for size in near if params(size) is not None]
    if not working:
        return
    largest = max(working)
    period, _ = pattern(working, [size for size in near if size <= largest]) or (
        largest,
        None,
    )
    alike = range(largest, max(largest, _FAR) + 2 * period, period)
    yield alike[-1]
    edges = (
        [bisect_left(alike, True, key=lambda size: params(size) is None)]
        if params(alike[-1]) is None
        else []
    )
    if params(largest) == own_params != params(alike[-1]):
        edges.append(
            bisect_left(alike, True, key=lambda size: params(size) != own_params)
        )
    for edge in edges:
        yield from alike[max(edge - 1, 0) : edge + 1]
        yield from _around(alike[edge])


def _summary(report: Report, axes: list[Axis]) -> list[str]:
    if not axes:
        return [f"The input of {report.name} is a vector, so only the batch can vary."]
    lines = [
        f"{report.name}, written for {listed(source.tensor for source in report.flat.inputs)}"
    ]
    for _, alike in groupby(axes, lambda axis: axis[1:]):
        group = list(alike)
        axis, names = group[0], listed(each.name for each in group).capitalize()
        lines.append(f"{names}: {in_words(axis.working, axis.tried)}.")
        if axis.same_weights == axis.working:
            lines.append("  All of these fit the same weights.")
        elif axis.same_weights:
            lines.append(
                f"  {_same_weights(axis)} the same weights; other sizes change the parameter count."
            )
        lines.append(f"  Verified by checking {_tried_text(axis.tried)}.")
    if len(axes) > 1:
        lines.append(
            "Each axis was varied with the others as written."
            if report.complete
            else "The axes were varied together."
        )
    return lines


def _tried_text(tried: list[int]) -> str:
    long = [run for run in runs(tried) if run[1] - run[0] >= _AROUND]
    others = len(tried) - sum(last - first + 1 for first, last in long)
    stretches = listed(f"{first} to {last}" for first, last in long)
    return f"every size from {stretches}, and {counted(others, 'other')} up to {tried[-1]:,}"


def _same_weights(axis: Axis) -> str:
    sizes = ranges_text(axis.same_weights, tried=axis.working)
    return f"{sizes} fit" if axis.same_weights[1:] else f"Only {sizes} fits"
