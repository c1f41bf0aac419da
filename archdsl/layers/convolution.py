"""Convolutions, of the rank of their input."""

from math import ceil, prod
from typing import Any, ClassVar, Literal

from archdsl.layers.arguments import (
    Count,
    Flag,
    Initialiser,
    Margins,
    Padding,
    Sizes,
    per_axis,
)
from archdsl.layers.axis_maps import AxisMap
from archdsl.layers.base import Footprint, Layer, Misfit
from archdsl.layers.linear import check_computed_weight
from archdsl.layers.lowering import Module, compact, unless
from archdsl.layers.tensor import Layout, Shape, Tensor, shape_text
from archdsl.layers.window import Window, is_causal, refuse_causal
from archdsl.symbols import known


class Convolution(Layer):
    reads_plain_as = Layout.FIRST
    positional = ("out", "k")

    out: Count
    k: Sizes
    s: Sizes = 1
    p: Padding = 0
    d: Sizes = 1
    g: Count = 1
    bias: Flag = True
    init: Initialiser = None

    def window(self, x: Tensor) -> Window:
        return Window.of(x.rank, self.k, self.s, self.p, self.d)

    def check(self, x: Tensor) -> None:
        self.require_map(x)
        if known(self.g) and self.g > 1:
            result = self.output(x)
            self.require_multiple(
                x.features, "input channels", self.g, "groups", result
            )
            self.require_multiple(self.out, "output channels", self.g, "groups", result)

    def _weights(self, x: Tensor, first: int, second: int) -> dict[str, Shape]:
        weight = (first, second // self.g, *per_axis(self.k, x.rank))
        return {"weight": weight} | ({"bias": (self.out,)} if self.bias else {})

    def _module(self, target: str, x: Tensor, k: Any = None, **keywords: Any) -> Module:
        return Module(
            target,
            x.features,
            self.out,
            self.k if k is None else k,
            stride=unless(1, self.s),
            **keywords,
            dilation=unless(1, self.d),
            groups=unless(1, self.g),
            bias=unless(True, self.bias),
        ).starting(self.init)

    def arithmetic(self, x: Tensor) -> str:
        channels = x.features if self.g == 1 else f"{x.features}/{self.g}"
        fan_in = f"{shape_text(per_axis(self.k, x.rank))}×{channels}"
        return f"({fan_in}+1)×{self.out}" if self.bias else f"{fan_in}×{self.out}"


class Conv(Convolution):
    """A convolution with `out` filters of size `k`, stride `s`, padding `p`, dilation `d` and `g` groups.

    Each size `n` becomes `(n + 2p - d(k - 1) - 1) // s + 1`, or `ceil(n / s)` with `p=same` or
    `p=causal`. The latter pads only the start of each axis, so no output sees a later cell.

    `weight=t` uses the tensor `t`, shaped `[out, channels / g, k, …]`, in place of a weight of
    its own. If `t` depends on the input, each sample has its own weight.
    """

    with_relu = "CNN"
    stem = "conv"
    named_inputs = optional_inputs = ("weight",)
    unexpanded_inputs: ClassVar[tuple[str, ...]] = ("weight",)

    pad_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"

    def check(self, x: Tensor, weight: Tensor | None = None) -> None:
        super().check(x)
        window = self.window(x)
        window.check(self.kind, x, self.out)
        if self.pad_mode != "zeros":
            check_padding_mode(
                self.pad_mode, self._widest_padding(window, x), x, self.output(x)
            )
        if is_causal(self.p) and self.pad_mode in ("reflect", "circular"):
            message = f'pad_mode="{self.pad_mode}" would show p=causal the later cells'
            raise Misfit("value", message, 'use "zeros" or "replicate"', self.output(x))
        if weight:
            check_computed_weight(self, x, weight)

    def _widest_padding(self, window: Window, x: Tensor) -> Shape:
        if window.padding is not None:
            return window.padding
        spans = zip(window.slide(x.spatial), window.stride, window.reach, x.spatial)
        return tuple(((out - 1) * s + reach - n + 1) // 2 for out, s, reach, n in spans)

    def output(self, x: Tensor, **_: Tensor) -> Tensor:
        return x.resized(self.out, self.window(x).slide(x.spatial))

    def axis_maps(self, x: Tensor, **_: Tensor) -> list[AxisMap]:
        is_blind = self.pad_mode in ("zeros", "replicate")
        return [self.window(x).axis_map(self.p)] if is_blind else []

    def footprint(self, x: Tensor, **_: Tensor) -> Footprint:
        return self.window(x).footprint

    def weights(self, x: Tensor, weight: Tensor | None = None) -> dict[str, Shape]:
        weights = self._weights(x, self.out, x.features)
        if weight:
            del weights["weight"]
        return weights

    def macs(self, x: Tensor, **_: Tensor) -> int:
        return prod(self.weights(x)["weight"]) * self.output(x).positions

    def arithmetic(self, x: Tensor, weight: Tensor | None = None) -> str:
        return str(self.out if self.bias else 0) if weight else super().arithmetic(x)

    def _module_without_weight(self, x: Tensor) -> Module:
        window = self.window(x)
        if is_causal(self.p) or (window.padding is None and not window.centred):
            padding = {str(self.p): True}
        else:
            padding = {"padding": unless(0, window.written_padding(self.p))}
        mode = unless("zeros", self.pad_mode)
        kernel = per_axis(self.k, x.rank)
        return self._module("ComputedConv", x, kernel, **padding, padding_mode=mode)

    def module(self, x: Tensor, weight: Tensor | None = None) -> Module:
        if weight:
            return self._module_without_weight(x)
        window = self.window(x)
        mode = unless("zeros", self.pad_mode)
        if is_causal(self.p):
            return self._module(f"CausalConv{x.rank}d", x, padding_mode=mode)
        if window.padding is None and window.unstrided and not known(window.reach):
            # PyTorch's own rule is the same, but warns about an even kernel and takes no stride.
            return self._module(
                f"nn.Conv{x.rank}d", x, padding="same", padding_mode=mode
            )
        if window.padding is None and not window.centred:
            return self._module(f"SameConv{x.rank}d", x, padding_mode=mode)
        padding = unless(0, window.written_padding(self.p))
        return self._module(f"nn.Conv{x.rank}d", x, padding=padding, padding_mode=mode)


class ConvT(Convolution):
    """A transposed convolution. `op` adds cells at the end of each axis of the output.

    Each size `n` becomes `(n - 1)s - 2p + d(k - 1) + op + 1`, or `n·s` with `p=same`.
    """

    stem = "deconv"

    op: Margins = 0

    def check(self, x: Tensor) -> None:
        super().check(x)
        extra = per_axis(self.op, x.rank)
        steps = zip(extra, per_axis(self.s, x.rank), per_axis(self.d, x.rank))
        blurred = x.blurred().resized(self.out)
        refuse_causal(self.kind, self.p, blurred)
        if self.window(x).padding is None and any(extra):
            raise Misfit(
                "value", "`op` of ConvT has no use with p=same", result=blurred
            )
        if any(known(op, s, d) and op >= max(s, d) for op, s, d in steps):
            message = f"`op` of ConvT is {shape_text(extra)}, but must be below its stride or dilation"
            raise Misfit("value", message, result=blurred)
        if any(known(size) and size < 1 for size in self.output(x).spatial):
            message = f"the padding of ConvT crops away all that it makes of {x}"
            raise Misfit("too-small", message, "use less padding", blurred)

    def output(self, x: Tensor) -> Tensor:
        reach, stride, padding, _ = self.window(x)
        if padding is None:
            return x.resized(self.out, (n * s for n, s in zip(x.spatial, stride)))
        axes = zip(x.spatial, stride, padding, reach, per_axis(self.op, x.rank))
        return x.resized(
            self.out, ((n - 1) * s - 2 * p + r + op for n, s, p, r, op in axes)
        )

    def footprint(self, x: Tensor) -> Footprint:
        return [(ceil(reach / s), 1 / s) for reach, s in self.window(x).footprint]

    def weights(self, x: Tensor) -> dict[str, Shape]:
        return self._weights(x, x.features, self.out)

    def macs(self, x: Tensor) -> int:
        return prod(self.weights(x)["weight"]) * x.positions

    def module(self, x: Tensor) -> Module:
        window = self.window(x)
        padding, extra = window.written_padding(self.p), self.op
        if window.padding is None:
            surplus = [reach - s for reach, s in zip(window.reach, window.stride)]
            if not known(*surplus) or any(cells < 0 or cells % 2 for cells in surplus):
                return self._module(f"SameConvTranspose{x.rank}d", x)
            padding, extra = compact(tuple(cells // 2 for cells in surplus)), 0
        return self._module(
            f"nn.ConvTranspose{x.rank}d",
            x,
            padding=unless(0, padding),
            output_padding=unless(0, extra),
        )


def check_padding_mode(mode: str, padding: Shape, x: Tensor, result: Tensor) -> None:
    """PyTorch mirrors or wraps a map only once."""
    spare = {"reflect": 1, "circular": 0}.get(mode)
    for cells, size in zip(padding, x.spatial):
        if spare is not None and known(cells, size) and cells > size - spare:
            message = f"{mode} padding of {cells} needs a size of {cells + spare} or more, not {size}"
            raise Misfit("too-small", message, result=result)


LAYERS: tuple[type[Layer], ...] = (Conv, ConvT)
