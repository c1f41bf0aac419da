"""Layers that grow or trim a map."""

from math import inf
from typing import Annotated, Any, ClassVar, Literal

from archdsl.diagnostics.words import listed
from archdsl.layers.arguments import (
    Flag,
    MaybeSizes,
    Sizes,
    one_or_several,
    optional,
    per_axis,
    positive,
    whole,
)
from archdsl.layers.axis_maps import AxisMap, AxisUse, Sliding, kept
from archdsl.layers.base import Footprint, Layer, Misfit, spec_text
from archdsl.layers.convolution import check_padding_mode
from archdsl.layers.fields import Validator
from archdsl.layers.lowering import Formula, Module, compact, unless
from archdsl.layers.tensor import Layout, Shape, Tensor, shape_text
from archdsl.symbols import apply, choose, known, same

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Resize(Layer):
    """A layer whose output size is set by an argument in `sized_by`, or is that of another tensor."""

    reads_plain_as = Layout.FIRST
    keeps = "nothing"
    sized_by: ClassVar[tuple[str, ...]]
    named_inputs = optional_inputs = ("like",)

    def check(self, x: Tensor, like: Tensor | None = None) -> None:
        self.require_map(x)
        given = [like, *(getattr(self, name) for name in self.sized_by)]
        if sum(each is not None for each in given) != 1:
            ways = listed(
                [f"`{name}`" for name in (*self.sized_by, "like=label")], "or"
            )
            raise Misfit("value", f"{self.kind} takes one of {ways}")
        if like and not (like.is_map and like.rank == x.rank):
            raise Misfit(
                "layout",
                f"{self.kind} cannot size the map {x} like {like.describe()}",
            )


class Up(Resize):
    """Resizes a map by `scale`, to `size`, or to the size of `like`. `mode="linear"` suits every rank."""

    positional = ("scale",)
    sized_by = ("scale", "size")

    scale: Annotated[
        float | tuple[float, ...] | None, optional(one_or_several(positive))
    ] = None
    size: MaybeSizes = None
    mode: Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"] = "nearest"
    align_corners: Flag = False

    def check(self, x: Tensor, like: Tensor | None = None) -> None:
        super().check(x, like)
        result = self.output(x, like)
        if {"bilinear": 2, "bicubic": 2, "trilinear": 3}.get(
            self.mode, x.rank
        ) != x.rank:
            message = f'mode="{self.mode}" does not suit the map {x}'
            raise Misfit("value", message, 'use mode="linear"', result)
        if self.mode == "nearest" and self.align_corners:
            raise Misfit(
                "value",
                '`align_corners` has no use with mode="nearest"',
                result=result,
            )
        if any(known(size) and size < 1 for size in result.spatial):
            raise Misfit("too-small", f"Up shrinks {x} to nothing", result=x.blurred())

    def output(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        if like:
            return x.resized(spatial=like.spatial)
        if self.size is not None:
            return x.resized(spatial=per_axis(self.size, x.rank))
        return x.resized(spatial=map(_scaled, x.spatial, per_axis(self.scale, x.rank)))

    def footprint(self, x: Tensor, like: Tensor | None = None) -> Footprint:
        cells = {"nearest": 1, "bicubic": 4}.get(self.mode, 2)
        return [
            (cells, n / out) for n, out in zip(x.spatial, self.output(x, like).spatial)
        ]

    def _options(self, x: Tensor) -> dict[str, Any]:
        mode = _LINEAR_MODES[x.rank] if self.mode == "linear" else self.mode
        return {
            "mode": unless("nearest", mode),
            "align_corners": unless(False, self.align_corners),
        }

    def module(self, x: Tensor, like: Tensor | None = None) -> Module | None:
        return (
            None
            if like
            else Module(
                "nn.Upsample",
                size=unless(None, self.size),
                scale_factor=unless(None, self.scale),
                **self._options(x),
            )
        )

    def formula(self, x: Tensor, like: Tensor | None = None) -> Formula | None:
        if not like:
            return None
        return Formula.call(
            "F.interpolate", "{0}, size={1}.shape[2:]", **self._options(x)
        )

    def functional(self, x: Tensor, like: Tensor | None = None) -> Formula | None:
        module = self.module(x, like)
        if module is None:
            return self.formula(x, like)
        return Formula.call("F.interpolate", **module.keywords)


def _scaled(size: int, scale: Any) -> Any:
    product = size * scale
    # A scale that is not known yet may be a fraction, even if its default is whole.
    if type(scale) is int:
        return product
    return int(product) if known(product) else apply(int, product)


class Crop(Resize):
    """Keeps the centre of a map: `size` cells, as many as `like` has, or all but `margin` on each side."""

    positional = ("size",)
    sized_by = ("size", "margin")
    is_view = True

    size: MaybeSizes = None
    margin: Annotated[int | Shape | None, optional(one_or_several(whole(0)))] = None

    def check(self, x: Tensor, like: Tensor | None = None) -> None:
        super().check(x, like)
        result = self.output(x, like)
        if any(known(size) and size < 1 for size in result.spatial):
            message = f"the margin of Crop leaves nothing of {shape_text(x.spatial)}"
            raise Misfit("too-small", message, result=x.blurred())
        if any(
            known(new, old) and new > old for new, old in zip(result.spatial, x.spatial)
        ):
            message = f"Crop cannot take {shape_text(result.spatial)} from {shape_text(x.spatial)}"
            raise Misfit("too-small", message, result=result)

    def output(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        if self.margin is not None:
            margins = per_axis(self.margin, x.rank)
            return x.resized(spatial=(n - 2 * m for n, m in zip(x.spatial, margins)))
        return x.resized(spatial=like.spatial if like else per_axis(self.size, x.rank))

    def footprint(self, x: Tensor, like: Tensor | None = None) -> Footprint:
        return [(1, 1)] * x.rank

    def formula(self, x: Tensor, like: Tensor | None = None) -> Formula:
        if like:
            return Formula("center_crop({0}, {1}.shape[2:])")
        if self.margin is not None:
            bounds, slices = {}, ""
            for axis, cells in enumerate(per_axis(self.margin, x.rank)):
                bounds[f"start{axis}"] = cells
                bounds[f"stop{axis}"] = choose(cells > 0, -cells, None)
                slices += (
                    ", :" if same(cells, 0) else f", {{start{axis}}}:{{stop{axis}}}"
                )
            return Formula(f"{{0}}[:, :{slices}]", **bounds)
        return Formula("center_crop({0}, {size})", size=per_axis(self.size, x.rank))


def _one_or_both_sides(value: Any) -> Any:
    if isinstance(value, tuple) and len(value) == 2:
        return tuple(map(whole(0), value))
    return whole(0)(value)


class Pad(Layer):
    """Adds `n` cells on each side. A list has an item for each axis: a number, or `[before, after]`.

    So `Pad([[2, 0]])` pads only the start of a sequence, and `Pad([0, [0, 1]])` only the right of
    an image. Zeros can also be added to a features-last tensor, along its other axes.
    """

    reads_plain_as = Layout.FIRST
    positional = ("n",)
    keeps = "nothing"

    n: Annotated[
        int | tuple[int | Shape, ...],
        Validator(one_or_several(_one_or_both_sides)),
    ]
    mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"

    def _sides(self, x: Tensor) -> list[Shape]:
        return [per_axis(cells, 2) for cells in per_axis(self.n, x.rank)]

    def _how_to_give_sides(self, x: Tensor) -> str:
        cells = per_axis(self.n, 1)
        if len(cells) != 2 * x.rank or any(isinstance(each, tuple) for each in cells):
            example = spec_text(((1, 0),) * x.rank)
            return f"give each axis a number or [before, after], as in Pad({example})"
        # PyTorch's order, which starts with the last axis.
        pairs = spec_text(tuple(zip(cells[::2], cells[1::2]))[::-1])
        return f"give each axis its own [before, after], the first axis first: Pad({pairs})"

    def check(self, x: Tensor) -> None:
        takes_any_layout = self.mode == "zeros" and x.layout is Layout.LAST
        try:
            self.require_map(x._replace(layout=Layout.FIRST) if takes_any_layout else x)
        except Misfit as misfit:
            if misfit.code == "value":
                misfit.help = self._how_to_give_sides(x)
            raise
        for side in zip(*self._sides(x)):
            check_padding_mode(self.mode, side, x, self.output(x))

    def output(self, x: Tensor) -> Tensor:
        return x.resized(
            spatial=(n + sum(sides) for n, sides in zip(x.spatial, self._sides(x)))
        )

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        is_blind = self.mode in ("zeros", "replicate")
        positions: list[AxisUse] = [
            at if not before + after else Sliding(at, before) if is_blind else None
            for at, (before, after) in enumerate(self._sides(x), x.is_map)
        ]
        return [(0, *positions) if x.is_map else (*positions, x.rank)]

    def footprint(self, x: Tensor) -> Footprint:
        return [(1, 1)] * x.rank

    def _last_axis_first(self, x: Tensor) -> Shape:
        return tuple(cells for sides in reversed(self._sides(x)) for cells in sides)

    def functional(self, x: Tensor) -> Formula:
        sides = (0, 0) * (not x.is_map) + self._last_axis_first(x)
        mode = "" if self.mode == "zeros" else ", mode={mode}"
        return Formula(f"F.pad({{0}}, {{sides}}{mode})", sides=sides, mode=self.mode)

    def formula(self, x: Tensor) -> Formula | None:
        return None if x.is_map else self.functional(x)

    def module(self, x: Tensor) -> Module | None:
        if not x.is_map:
            return None
        names = {
            "zeros": "Zero",
            "reflect": "Reflection",
            "replicate": "Replication",
            "circular": "Circular",
        }
        last_axis_first = self._last_axis_first(x)
        # PyTorch would read a list passed for an unknown `n` as sides, not as axes.
        sides = compact(last_axis_first) if known(self.n) else last_axis_first
        return Module(f"nn.{names[self.mode]}Pad{x.rank}d", sides)


class Within(Layer):
    """Passes its input on, and refuses one whose positions are not from `low` to `high` along each axis.

    Unlike a claim, it holds in the built module too. Each bound is a number, or a list with one
    for each axis.
    """

    positional = ("low", "high")
    takes_ids = True
    is_view = True
    keeps = "nothing"

    low: Sizes = 1
    high: MaybeSizes = None

    def _bounds(self, x: Tensor) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        high = inf if self.high is None else self.high
        return per_axis(self.low, x.rank), per_axis(high, x.rank)

    def check(self, x: Tensor) -> None:
        low, high = self._bounds(x)
        if not len(low) == len(high) == x.rank > 0:
            message = (
                f"Within needs a bound for each axis of positions in {x.describe()}"
            )
            raise Misfit("value", message, result=x)
        for size, least, most in zip(x.spatial, low, high):
            if known(size, least, most) and not least <= size <= most:
                message = (
                    f"Within({self.arguments()}) does not take {shape_text(x.spatial)}"
                )
                raise Misfit("shape-mismatch", message, result=x)

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [kept(x)]

    def formula(self, x: Tensor) -> Formula:
        low, high = self._bounds(x)
        template = "within({0}, {first}, {low}, {high})"
        return Formula(template, first=1 + x.is_map, low=low, high=high)


LAYERS: tuple[type[Layer], ...] = (Up, Crop, Pad, Within)
