"""Which input sizes a net takes, axis by axis."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from archdsl.advice.probing import Prober
from archdsl.analysis.checker import ABOUT_SIZES
from archdsl.analysis.report import Report
from archdsl.diagnostics import SpecError
from archdsl.diagnostics.render import Paint, plain, printable
from archdsl.diagnostics.words import listed
from archdsl.layers import Tensor
from archdsl.layers.tensor import AXIS_NAMES

_FROM_ONE = 512
_AROUND = 256
_LONGEST_PERIOD = 128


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
    later = [size for size in tried if size >= min(good)]
    for period in range(1, min(_LONGEST_PERIOD, len(later) // 3) + 1):
        remainders = {size % period for size in good}
        if all((size % period in remainders) == (size in good) for size in later):
            return period, sorted(remainders)
    return None


def in_words(working: Collection[int], tried: Collection[int]) -> str:
    if not working:
        return "no size"
    smallest, found = min(working), pattern(working, tried)
    if found is None:
        return f"only {ranges_text(working, tried=tried)}"
    period, remainders = found
    if period == 1:
        return "any size" if smallest == 1 else f"{smallest} or more"
    start = f", from {smallest} up" if smallest > period else ""
    plus = "" if remainders == [0] else f" plus {ranges_text(remainders, 'or')}"
    return f"any multiple of {period}{plus}{start}"


def explore(report: Report) -> Sizes:
    """Raises `SpecError` if the net has a fault that no size of input cures."""
    if report.circuit is None or any(
        error.code not in (*ABOUT_SIZES, "expect") for error in report.faults
    ):
        raise SpecError(report.errors)
    prober = Prober(report)
    by_size = {
        wire.tensor.spatial: wire
        for wire in reversed(report.circuit.inputs)
        if wire.tensor.rank
    }
    axes = [
        _axis(
            f"{name} of {wire.name}" if len(by_size) > 1 else name,
            prober,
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
    name: str, prober: Prober, x: Tensor, axis: int, own_params: int | None
) -> Axis:
    @cache
    def params(size: int) -> int | None:
        # If the net's own input fails, it gives the other axes no size to stay at.
        sizes = (
            {axis: size}
            if own_params is not None
            else dict.fromkeys(range(x.rank), size)
        )
        circuit = prober.run(prober.resized(sizes, x))
        return circuit.params if circuit and not circuit.failed else None

    tried = sorted(set(_sizes_to_try(x.spatial[axis], params)))
    working = [size for size in tried if params(size) is not None]
    return Axis(
        name, tried, working, [size for size in working if params(size) == own_params]
    )


def _sizes_to_try(own: int, params: Callable[[int], int | None]) -> Iterator[int]:
    yield from range(1, _FROM_ONE + 1)
    yield from range(max(own - _AROUND, 1), own + _AROUND + 1)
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
        yield from range(max(edge - 16, 1), edge + 16)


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
        lines.append(
            f"  Verified by checking every size from {ranges_text(axis.tried)}."
        )
    if len(axes) > 1:
        lines.append(
            "Each axis was varied with the others as written."
            if report.complete
            else "The axes were varied together."
        )
    return lines


def _same_weights(axis: Axis) -> str:
    sizes = ranges_text(axis.same_weights, tried=axis.working)
    return f"{sizes} fit" if axis.same_weights[1:] else f"Only {sizes} fits"
