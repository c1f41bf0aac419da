"""Pools over a window, to a given size, or over everything."""

from math import ceil, prod
from typing import Any, ClassVar

from archdsl.layers.arguments import (
    Flag,
    MaybeSizes,
    Padding,
    Sizes,
    per_axis,
    shapes_differ,
)
from archdsl.layers.axis_maps import AxisMap
from archdsl.layers.base import Footprint, Layer, Misfit
from archdsl.layers.lowering import Formula, Module, unless
from archdsl.layers.tensor import Layout, Tensor, shape_text
from archdsl.layers.window import Window, refuse_causal
from archdsl.symbols import known


class Pool(Layer):
    reads_plain_as = Layout.FIRST
    positional = ("k", "s")
    stem = "pool"
    reduction: ClassVar[str]

    k: Sizes
    s: MaybeSizes = None
    p: Padding = 0
    ceil: Flag = False

    def window(self, x: Tensor) -> Window:
        stride = self.k if self.s is None else self.s
        return Window.of(x.rank, self.k, stride, self.p, ceil=self.ceil)

    def check(self, x: Tensor) -> None:
        self.require_map(x)
        window = self.window(x)
        refuse_causal(self.kind, self.p, x.blurred().resized(x.features))
        for padding, kernel in zip(window.padding or (), window.reach):
            if known(padding, kernel) and 2 * padding > kernel:
                message = f"the padding of {self.kind} is {padding}, more than half its kernel of {kernel}"
                raise Misfit("value", message, result=x.blurred().resized(x.features))
        window.check(self.kind, x, x.features)

    def output(self, x: Tensor) -> Tensor:
        return x.resized(spatial=self.window(x).slide(x.spatial))

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [self.window(x).axis_map(self.p)]

    def footprint(self, x: Tensor) -> Footprint:
        return self.window(x).footprint

    def module(self, x: Tensor) -> Module:
        window = self.window(x)
        if window.padding is None:
            return Module(f"Same{self.reduction}Pool", window.reach, window.stride)
        return Module(
            f"nn.{self.reduction}Pool{x.rank}d",
            self.k,
            stride=unless(None, self.s),
            padding=unless(0, window.written_padding(self.p)),
            ceil_mode=unless(False, self.ceil),
            **self._options(),
        )

    def _options(self) -> dict[str, Any]:
        return {}


class MP(Pool):
    """The maximum of each window of size `k`. The stride `s` is `k` unless given.

    Each size `n` becomes `(n + 2p - k) // s + 1`; `ceil=true` rounds up instead.
    """

    aliases = ("MaxPool",)
    reduction = "Max"

    def also_keeps(self, x: Tensor) -> int:
        # The place of each maximum, as a 64-bit integer.
        return 2 * prod(self.output(x).shape)


class AP(Pool):
    """The mean of each window, sized like `MP`.

    Padding counts as zeros, except with `count_include_pad=false` or `p=same`.
    """

    aliases = ("AvgPool",)
    reduction = "Avg"

    count_include_pad: Flag = True

    def _options(self) -> dict[str, Any]:
        return {"count_include_pad": unless(True, self.count_include_pad)}

    def check(self, x: Tensor) -> None:
        super().check(x)
        window = self.window(x)
        # In three dimensions alone, PyTorch compares the kernel with the unpadded map.
        if x.rank == 3 and window.padding is not None:
            window._replace(padding=(0, 0, 0), ceil=False).check(
                self.kind, x, x.features
            )


class AdaptivePool(Layer):
    reads_plain_as = Layout.FIRST
    positional = ("size",)
    stem = "pool"
    reduction: ClassVar[str]

    size: Sizes

    def check(self, x: Tensor) -> None:
        self.require_map(x)

    def output(self, x: Tensor) -> Tensor:
        return x.resized(spatial=per_axis(self.size, x.rank))

    def footprint(self, x: Tensor) -> Footprint:
        return [
            (ceil(n / out), n / out)
            for n, out in zip(x.spatial, self.output(x).spatial)
        ]

    def module(self, x: Tensor) -> Module:
        return Module(f"nn.Adaptive{self.reduction}Pool{x.rank}d", self.size)

    def functional(self, x: Tensor) -> Formula:
        function = f"F.adaptive_{self.reduction.lower()}_pool{x.rank}d"
        return Formula(f"{function}({{0}}, {{size}})", size=self.size)


class AdaptiveAP(AdaptivePool):
    """An average pool whose windows are chosen so that the map comes out as `size`."""

    reduction = "Avg"


class AdaptiveMP(AdaptivePool):
    """A max pool whose windows are chosen so that the map comes out as `size`."""

    reduction = "Max"


def check_mask(kind: str, x: Tensor, mask: Tensor, result: Tensor) -> None:
    """Refuses a mask unless it has a value for each position, with or without a feature axis of 1."""
    if all(shapes_differ(mask.shape, form) for form in (x.spatial, x.resized(1).shape)):
        message = (
            f"the mask of {kind} is {mask}, not one value for each position of {x}"
        )
        help = f"give it the shape {shape_text(x.spatial)}"
        raise Misfit("shape-mismatch", message, help, result)


class GlobalPool(Layer):
    named_inputs = optional_inputs = ("mask",)
    method: ClassVar[str]
    masked: ClassVar[str]
    """The helper that takes a mask."""

    def check(self, x: Tensor, mask: Tensor | None = None) -> None:
        if x.is_vector:
            message = f"{self.kind} pools over positions, and a vector of {shape_text(x.shape)} has none"
            raise Misfit(
                "layout", message, "remove it, or the layer that flattened the map", x
            )
        if mask:
            check_mask(self.kind, x, mask, self.output(x))

    def output(self, x: Tensor, **_: Tensor) -> Tensor:
        return Tensor((x.features,))

    def module(self, x: Tensor, mask: Tensor | None = None) -> Module | None:
        return Module(self.masked, dim=unless(-1, x.feature_axis)) if mask else None

    def formula(self, x: Tensor, mask: Tensor | None = None) -> Formula | None:
        if mask:
            return None
        first = 1 if x.layout is Layout.LAST else 2
        axes = tuple(range(first, first + x.rank))
        return Formula(
            f"{{0}}.{self.method}(dim={{dim}})", dim=axes if x.rank > 1 else first
        )


class GAP(GlobalPool):
    """The mean over all positions or tokens. It gives a vector.

    `mask` has one value for each position. Those where it is 0 are left out, and if all are, the
    result is 0.
    """

    method = "mean"
    masked = "MaskedMean"
    keeps = "nothing"


class GMP(GlobalPool):
    """The maximum over all positions or tokens. It gives a vector, and takes a `mask` as `GAP` does."""

    method = "amax"
    masked = "MaskedMax"


class GSP(GlobalPool):
    """The sum over all positions or tokens. It gives a vector, and takes a `mask` as `GAP` does."""

    method = "sum"
    masked = "MaskedSum"
    keeps = "nothing"


LAYERS: tuple[type[Layer], ...] = (MP, AP, GAP, GMP, GSP, AdaptiveAP, AdaptiveMP)
