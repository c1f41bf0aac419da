"""The functions that work along a sequence: `attend`, `rope` and the scans."""

from math import prod
from typing import Any

from archdsl.layers.arguments import (
    Flag,
    MaybeCount,
    MaybePositive,
    Positive,
    Probability,
)
from archdsl.layers.axis_maps import KEYS, AxisMap, Running, broadcast_to, kept
from archdsl.layers.base import Misfit
from archdsl.layers.functions.base import (
    FloatFunction,
    TensorFunction,
    broadcast,
    fits_into,
    lined_up,
)
from archdsl.layers.functions.elementwise import Elementwise
from archdsl.layers.lowering import Formula
from archdsl.layers.rotary import MaybeNumbers, Rotary, Scaling
from archdsl.layers.tensor import Layout, Shape, Tensor, differ, shape_text
from archdsl.symbols import known, same

_ORDER = "order the axes of each as heads, positions, features; k takes no .T"


class Attend(FloatFunction):
    """Attention over the last two axes, on PyTorch's fused kernel: `softmax(scale·q @ k.T + bias) @ v`.

    The other axes broadcast, and `k` and `v` may have fewer heads, on the axis before those two.
    `scale` is `1/√features` unless given. `mask` and `bias` broadcast to the scores. Keys where
    `mask` is false or 0 are ignored, and a query that has none left gives 0.
    """

    name = "attend"
    operands = ("q", "k", "v")
    named_inputs = optional_inputs = unexpanded_inputs = ("mask", "bias")

    causal: Flag = False
    scale: MaybePositive = None
    dropout: Probability = 0

    def _leading(self, q: Tensor, k: Tensor, v: Tensor) -> Shape:
        """The axes of the result before its last two."""
        own, shared = q.shape[:-2], broadcast([k.shape[:-2], v.shape[:-2]])
        if own and shared and not same(own[-1], 1):
            heads, groups = own[-1], shared[-1]
            if known(heads, groups) and heads != 1 and heads % groups:
                rule = f"{heads} heads of queries cannot share {groups} of keys evenly"
                help = f"give k and v a number of heads that divides {heads}"
                raise self.mismatch([q, k, v], rule, help)
            shared = (*shared[:-1], 1)
        leading = None if shared is None else broadcast([own, shared])
        if leading is None:
            rule = "their axes before the last two do not broadcast"
            raise self.mismatch([q, k, v], rule, _ORDER)
        return leading

    def _scores(self, q: Tensor, k: Tensor, v: Tensor) -> Shape:
        return (*self._leading(q, k, v), q.shape[-2], k.shape[-2])

    def check(self, q: Tensor, k: Tensor, v: Tensor, **named: Tensor) -> None:
        if min(len(each.shape) for each in (q, k, v)) < 2:
            raise self.mismatch([q, k, v], "each needs positions and features", _ORDER)
        if differ(q.shape[-1], k.shape[-1]):
            raise self.mismatch(
                [q, k, v], "queries and keys need as many features", _ORDER
            )
        if differ(k.shape[-2], v.shape[-2]):
            raise self.mismatch(
                [q, k, v], "keys and values need as many positions", _ORDER
            )
        scores = self._scores(q, k, v)
        for name, tensor in named.items():
            if not fits_into(tensor.shape, scores):
                raise Misfit(
                    "shape-mismatch",
                    f"`{name}` of attend is {tensor}, but the scores are {shape_text(scores)}",
                    "it must broadcast to them; their last two axes are queries and keys",
                    self.output(q, k, v),
                )
        if differ(*scores[-2:]) and self.causal:
            rule = "`causal` needs as many queries as keys"
            raise self.mismatch([q, k, v], rule, "say which keys count with a mask")

    def output(self, q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Tensor:
        shape = (*self._leading(q, k, v), q.shape[-2], v.shape[-1])
        is_tokens = q.layout is Layout.LAST and len(shape) == len(q.shape)
        return q.reshaped(shape, Layout.LAST if is_tokens else Layout.PLAIN)

    def macs(self, q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> int:
        return prod(self._scores(q, k, v)) * (q.shape[-1] + v.shape[-1])

    def also_keeps(self, q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> int:
        """Training keeps the result, but no scores: the fused kernel has none."""
        return prod(self.output(q, k, v).shape)

    def scratch(self, q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> int:
        return 0

    def axis_maps(
        self, q: Tensor, k: Tensor, v: Tensor, **named: Tensor
    ) -> list[AxisMap]:
        y = self.output(q, k, v)
        *leading, queries, features = kept(y)
        if any(x.shape[-3:-2] not in ((), (1,), y.shape[-3:-2]) for x in (k, v)):
            # Several heads of queries share one of keys.
            leading[-1] = None
        return [
            broadcast_to(q.shape, (*leading, queries, None)),
            broadcast_to(k.shape, (*leading, KEYS, None)),
            broadcast_to(v.shape, (*leading, KEYS, features)),
            *(broadcast_to(x.shape, (*leading, queries, KEYS)) for x in named.values()),
        ]

    def formula(self, q: Tensor, k: Tensor, v: Tensor, **named: Tensor) -> Formula:
        axes = max(len(each.shape) for each in (q, k, v))
        given = [
            (f"{name}=", named[name]) for name in self.named_inputs if name in named
        ]
        arguments = [
            keyword + lined_up(f"{{{slot}}}", tensor, axes)
            for slot, (keyword, tensor) in enumerate(
                [("", q), ("", k), ("", v), *given]
            )
        ]
        values: dict[str, Any] = {}
        for name, text in [
            ("causal", "is_causal={causal}"),
            ("scale", "scale={scale}"),
            ("dropout", "dropout_p={dropout} if {training} else 0.0"),
        ]:
            if not same(getattr(self, name), Attend.argument_fields[name].default):
                arguments.append(text)
                values[name] = getattr(self, name)
        is_kernels_own = (
            axes == 3
            and not named
            and all(same(each.shape[:-2], q.shape[:-2]) for each in (k, v))
        )
        function = "F.scaled_dot_product_attention" if is_kernels_own else "attend"
        return Formula(f"{function}({', '.join(arguments)})", **values)


class Rope(FloatFunction):
    """The rotary encoding of a tensor whose last two axes are positions and features.

    Its options are those of `Attention` that start with `rope_`, without that prefix.
    """

    name = "rope"
    positional = ("base",)
    needs_batch = False
    keeps = "nothing"

    base: Positive
    features: MaybeCount = None
    interleaved: Flag = False
    scaling: Scaling = "linear"
    factor: Positive = 1
    length: MaybeCount = None
    ramp: MaybeNumbers = None
    truncate: Flag = True
    short: MaybeNumbers = None
    long: MaybeNumbers = None
    gain: MaybePositive = None

    def check(self, x: Tensor) -> None:
        if len(x.shape) < 2:
            raise self.mismatch(
                [x], "needs positions and features", "add an axis with t[none]"
            )
        Rotary.of(self, self.base).check(self, x.shape[-1], x, "")

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        positions = len(x.shape) - 2
        return [(*range(positions), Running(positions), None)]

    def formula(self, x: Tensor) -> Formula:
        rotary = Rotary.of(self, self.base)
        values = {"base": self.base, "gain": rotary.amplitude()}
        rates = "rotary_rates({0}, {base})"
        if rotary.features is not None:
            rates, values["dim"] = (
                "rotary_rates({0}[..., :{dim}], {base})",
                rotary.features,
            )
        if self.scaling != "linear":
            stretch = {f"s{n}": v for n, v in enumerate(rotary.stretch(x.shape[-1]))}
            slots = ["0"] * (self.scaling == "longrope") + list(stretch)
            rates = f"{self.scaling}_rates({rates}, {', '.join(f'{{{slot}}}' for slot in slots)})"
            values |= stretch
        elif not same(self.factor, 1):
            rates, values["factor"] = rates + " / {factor}", self.factor
        rotation = "rotate_interleaved" if self.interleaved else "rotate"
        gain = "" if same(values["gain"], 1) else ", gain={gain}"
        if gain or rotary.features is not None:
            return Formula(f"rotate_start({rotation}, {{0}}, {rates}{gain})", **values)
        return Formula(f"{rotation}({{0}}, {rates})", **values)


class Scan(FloatFunction, Elementwise):
    """`h[t] = a[t]·h[t-1] + b[t]` along axis 0, starting from zero. `a` and `b` broadcast."""

    name = "scan"
    operands = ("a", "b")
    needs_batch = True

    def check(self, *tensors: Tensor) -> None:
        super().check(*tensors)
        if not any(x.shape for x in tensors):
            help = "add one with none, as in t[none]"
            raise self.mismatch(tensors, "needs an axis of steps", help)

    def axis_maps(self, *tensors: Tensor) -> list[AxisMap]:
        return [
            tuple(Running(0) if use == 0 else use for use in each)
            for each in super().axis_maps(*tensors)
        ]

    def footprint(self, *tensors: Tensor) -> Any:
        return None

    def also_keeps(self, *tensors: Tensor) -> int:
        return prod(self.output(*tensors).shape)

    def formula(self, *tensors: Tensor) -> Formula:
        return Formula(f"scan({', '.join(self.slots(tensors))})")


class MatrixScan(FloatFunction):
    """`h[t] = a[t] @ h[t-1] + b[t]` along axis 0, starting from zero, as in DeltaNet.

    The last two axes of `a` and `b` are matrices. They have as many axes, and the others broadcast.
    """

    name = "matrix_scan"
    operands = ("a", "b")

    def check(self, a: Tensor, b: Tensor) -> None:
        if len(a.shape) != len(b.shape) or len(a.shape) < 3:
            rule = "they need as many axes: the steps first, and a matrix last"
            help = "add an axis of size 1 with none, as in t[none] or t[..., none]"
            raise self.mismatch([a, b], rule, help)
        if differ(a.shape[-1], a.shape[-2]) or differ(a.shape[-1], b.shape[-2]):
            rule = "the first must be square, with as many rows as the second"
            raise self.mismatch([a, b], rule)
        if broadcast([a.shape[:-2], b.shape[:-2]]) is None:
            rule = "the axes before the last two must be equal or 1"
            raise self.mismatch([a, b], rule)

    def output(self, a: Tensor, b: Tensor) -> Tensor:
        leading = broadcast([a.shape[:-2], b.shape[:-2]]) or ()
        return b.reshaped((*leading, *b.shape[-2:]))

    def macs(self, a: Tensor, b: Tensor) -> int:
        return prod(self.output(a, b).shape) * a.shape[-1]

    def also_keeps(self, a: Tensor, b: Tensor) -> int:
        return prod(self.output(a, b).shape)

    def axis_maps(self, a: Tensor, b: Tensor) -> list[AxisMap]:
        _, *leading, _, columns = kept(self.output(a, b))
        return [
            (Running(0), *leading, None, None),
            (Running(0), *leading, None, columns),
        ]

    def formula(self, a: Tensor, b: Tensor) -> Formula:
        return Formula("matrix_scan({0}, {1})")


FUNCTIONS: tuple[type[TensorFunction], ...] = (Attend, Rope, Scan, MatrixScan)
