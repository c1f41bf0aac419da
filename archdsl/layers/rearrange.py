"""Layers that move values without changing them."""

from math import prod
from typing import Annotated, Any

from archdsl.layers.arguments import (
    Count,
    Integer,
    Margins,
    Sizes,
    optional,
    per_axis,
    whole,
)
from archdsl.layers.axis_maps import (
    AxisMap,
    Cut,
    feature_position,
    per_position,
    regrouped,
)
from archdsl.layers.base import Footprint, Layer, Misfit, Pointwise
from archdsl.layers.fields import Validator
from archdsl.layers.lowering import Formula, Module, unless
from archdsl.layers.tensor import Layout, Tensor, differ, shape_text
from archdsl.layers.window import Window
from archdsl.symbols import Sym, ValueNeeded, choose, is_never_negative, known, same


class Wildcard:
    """`_`: any size."""

    def __repr__(self) -> str:
        return "_"

    def __reduce__(self) -> str:
        return "WILDCARD"


WILDCARD: Any = Wildcard()


def _pattern(value: Any) -> Tensor:
    if isinstance(value, Sym) and isinstance(value.kind, tuple):
        raise ValueNeeded(value)
    if not isinstance(value, Tensor):
        value = Tensor(tuple(value) if isinstance(value, tuple) else (value,))
    try:
        shape = tuple(
            size if size is WILDCARD else whole(1)(size) for size in value.shape
        )
    except ValueError:
        shape = ()
    if (
        not shape
        or sum(size is WILDCARD for size in shape) > 1
        or value.layout is Layout.IDS
    ):
        raise ValueError("a shape such as 64×7×7 or Seq(49, 64), with at most one `_`")
    return Tensor(shape, value.layout)


class Movement(Layer):
    keeps = "nothing"
    is_view = True


class Id(Pointwise):
    """Nothing: the tensor as it is. It stands for the skip in a merge."""

    takes_ids = True

    def module(self, x: Tensor) -> Module:
        return Module("nn.Identity")


class Flatten(Movement):
    """Makes a vector of all the values."""

    reads_plain_as = Layout.PLAIN

    def output(self, x: Tensor) -> Tensor:
        return Tensor((prod(x.shape),))

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [regrouped(x.shape, self.output(x).shape)]

    def module(self, x: Tensor) -> Module:
        return Module("nn.Flatten")

    def formula(self, x: Tensor) -> Formula:
        return Formula("torch.flatten({0}, 1)")


class Reshape(Movement):
    """The same values in the same order, as a channels-first map or as `Seq(t, d)`. One size may be `_`."""

    reads_plain_as = Layout.PLAIN
    positional = ("shape",)

    shape: Annotated[Tensor, Validator(_pattern)]

    def _given(self) -> int:
        return prod(size for size in self.shape.shape if size is not WILDCARD)

    def check(self, x: Tensor) -> None:
        have, given = prod(x.shape), self._given()
        free = any(size is WILDCARD for size in self.shape.shape)
        if (known(have, given) and have % given) if free else differ(have, given):
            holds = f"a multiple of {given}" if free else given
            message = (
                f"Reshape gets {have} values as {x}, but {self.shape} holds {holds}"
            )
            raise Misfit("shape-mismatch", message, result=self.output(x.blurred()))

    def output(self, x: Tensor) -> Tensor:
        rest = prod(x.shape) // self._given()
        sizes = (rest if size is WILDCARD else size for size in self.shape.shape)
        return Tensor(tuple(sizes), self.shape.layout)

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [regrouped(x.shape, self.output(x).shape)]

    def formula(self, x: Tensor) -> Formula:
        sizes = tuple(-1 if size is WILDCARD else size for size in self.shape.shape)
        template = (
            "{0}.unflatten(1, {sizes})"
            if x.is_vector
            else "{0}.flatten(1).unflatten(1, {sizes})"
        )
        return Formula(template, sizes=sizes)

    def arguments(self) -> str:
        shape, layout = self.shape.shape, self.shape.layout
        return (
            f"Seq({', '.join(map(str, shape))})"
            if layout is Layout.LAST
            else shape_text(shape)
        )


class Slice(Movement):
    """The features from `start` up to, but without, `stop`. Negative numbers count from the end."""

    positional = ("start", "stop")

    start: Integer
    stop: Annotated[int | None, optional(whole(None))] = None

    def _bounds(self, x: Tensor) -> tuple[int, int]:
        stop = x.features if self.stop is None else _from_start(self.stop, x.features)
        return _from_start(self.start, x.features), stop

    def check(self, x: Tensor) -> None:
        start, stop = self._bounds(x)
        if known(start, stop, x.features) and not 0 <= start < stop <= x.features:
            message = f"Slice({self.arguments()}) is empty or lies outside the {x.features} features"
            raise Misfit(
                "shape-mismatch", message, result=x.resized(x.blurred().features)
            )

    def output(self, x: Tensor) -> Tensor:
        start, stop = self._bounds(x)
        return x.resized(stop - start)

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [per_position(x, Cut(feature_position(x), self._bounds(x)[0]))]

    def formula(self, x: Tensor) -> Formula:
        leading = "..." if x.layout is Layout.LAST else ":"
        start = "" if same(self.start, 0) else "{start}"
        stop = "" if self.stop is None else "{stop}"
        return Formula(
            f"{{0}}[{leading}, {start}:{stop}]", start=self.start, stop=self.stop
        )


def _from_start(index: Any, length: int) -> Any:
    if is_never_negative(index, length):
        return index
    return choose(index < 0, index + length, index)


class Shuffle(Layer):
    """Interleaves the features of `groups` equal groups, as in ShuffleNet."""

    is_per_position = True
    positional = ("groups",)
    keeps = "nothing"

    groups: Count

    def check(self, x: Tensor) -> None:
        self.require_multiple(x.features, "features", self.groups, "groups", x)

    def formula(self, x: Tensor) -> Formula:
        axis, pair = (-1, "-2, -1") if x.layout is Layout.LAST else (1, "1, 2")
        template = f"{{0}}.unflatten({axis}, ({{groups}}, -1)).transpose({pair}).flatten({pair})"
        return Formula(template, groups=self.groups)


class PixelShuffle(Layer):
    """Trades channels for resolution: `[C·r², H, W]` becomes `[C, H·r, W·r]`."""

    reads_plain_as = Layout.FIRST
    positional = ("r",)
    stem = "pixel_shuffle"
    keeps = "nothing"

    r: Count

    def check(self, x: Tensor) -> None:
        self.require_map(x, ranks=[2])
        result = self.output(x).resized(x.blurred().features)
        self.require_multiple(
            x.features, "channels", self.r * self.r, "subpixels", result
        )

    def output(self, x: Tensor) -> Tensor:
        return x.resized(
            x.features // (self.r * self.r), (size * self.r for size in x.spatial)
        )

    def footprint(self, x: Tensor) -> Footprint:
        return [(1, 1 / self.r)] * 2

    def module(self, x: Tensor) -> Module:
        return Module("nn.PixelShuffle", self.r)


class PixelUnshuffle(Layer):
    """Undoes `PixelShuffle`: `[C, H·r, W·r]` becomes `[C·r², H, W]`."""

    reads_plain_as = Layout.FIRST
    positional = ("r",)
    stem = "pixel_unshuffle"
    keeps = "nothing"

    r: Count

    def check(self, x: Tensor) -> None:
        self.require_map(x, ranks=[2])
        result = self.output(x).resized(spatial=x.blurred().spatial)
        for size, cells in zip(x.spatial, ("rows", "columns")):
            self.require_multiple(size, cells, self.r, "subpixels", result)

    def output(self, x: Tensor) -> Tensor:
        return x.resized(x.features * self.r * self.r, (n // self.r for n in x.spatial))

    def footprint(self, x: Tensor) -> Footprint:
        return [(self.r, self.r)] * 2

    def module(self, x: Tensor) -> Module:
        return Module("nn.PixelUnshuffle", self.r)


class Unfold(Layer):
    """The patches that a `Conv` with these arguments sees: `[C, H, W]` becomes `[C·k², patches]`."""

    reads_plain_as = Layout.FIRST
    positional = ("k",)
    keeps = "nothing"

    k: Sizes
    s: Sizes = 1
    p: Margins = 0
    d: Sizes = 1

    def _window(self) -> Window:
        return Window.of(2, self.k, self.s, self.p, self.d)

    def check(self, x: Tensor) -> None:
        self.require_map(x, ranks=[2])
        try:
            self._window().check(self.kind, x, x.features)
        except Misfit as misfit:
            misfit.result = self.output(x).blurred()
            raise

    def output(self, x: Tensor) -> Tensor:
        patches = prod(self._window().slide(x.spatial))
        return x.resized(x.features * prod(per_axis(self.k, 2)), [patches])

    def footprint(self, x: Tensor) -> None:
        return None

    def module(self, x: Tensor) -> Module:
        return Module(
            "nn.Unfold",
            self.k,
            dilation=unless(1, self.d),
            padding=unless(0, self.p),
            stride=unless(1, self.s),
        )


class Tokens(Movement):
    """One token for each position: `[C, H, W]` becomes `[H·W, C]`."""

    def check(self, x: Tensor) -> None:
        if x.is_vector:
            self.require_map(x)

    def output(self, x: Tensor) -> Tensor:
        return Tensor(
            (x.positions, x.features), Layout.LAST, patches=x.is_map or x.patches
        )

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(1, 0) if x.is_map else (0, 1)] if x.rank == 1 else []

    def formula(self, x: Tensor) -> Formula:
        return Formula(
            "{0}.flatten(2).transpose(1, 2)" if x.is_map else "{0}.flatten(1, -2)"
        )


class ChannelsLast(Movement):
    """Moves the features to the last axis: `[C, H, W]` becomes `[H, W, C]`."""

    reads_plain_as = Layout.FIRST
    stem = "channels_last"

    def check(self, x: Tensor) -> None:
        if not x.is_map:
            raise Misfit(
                "layout",
                f"ChannelsLast has nothing to move in {x.describe()}",
                "remove it",
                x,
            )

    def output(self, x: Tensor) -> Tensor:
        return Tensor((*x.spatial, x.features), Layout.LAST)

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(x.rank, *range(x.rank))]

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}.movedim(1, -1)")


class ChannelsFirst(Movement):
    """Moves the features to the first axis: `[H, W, C]` becomes `[C, H, W]`."""

    reads_plain_as = Layout.LAST
    stem = "channels_first"

    def check(self, x: Tensor) -> None:
        if x.layout is not Layout.LAST:
            raise Misfit(
                "layout",
                f"ChannelsFirst has nothing to move in {x.describe()}",
                "remove it",
                x,
            )

    def output(self, x: Tensor) -> Tensor:
        return Tensor((x.features, *x.spatial))

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(*range(1, x.rank + 1), 0)]

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}.movedim(-1, 1)")


class Transpose(Movement):
    """Swaps tokens and features, so that the next `Linear` mixes tokens."""

    reads_plain_as = Layout.LAST

    def check(self, x: Tensor) -> None:
        self.require_features_last(x, ranks=[1])

    def output(self, x: Tensor) -> Tensor:
        return x._replace(shape=x.shape[::-1])

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(1, 0)]

    def footprint(self, x: Tensor) -> None:
        return None

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}.transpose(1, 2)")


LAYERS: tuple[type[Layer], ...] = (
    Id,
    Flatten,
    Reshape,
    Slice,
    Shuffle,
    PixelShuffle,
    PixelUnshuffle,
    Unfold,
    Tokens,
    ChannelsLast,
    ChannelsFirst,
    Transpose,
)
