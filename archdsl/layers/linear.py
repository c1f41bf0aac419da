"""Fully connected layers, and factors per feature."""

from typing import Annotated, ClassVar, Literal

from archdsl.layers.arguments import (
    Count,
    Flag,
    Initialiser,
    Number,
    any_number,
    one_or_several,
    shapes_differ,
)
from archdsl.layers.axis_maps import AxisMap, kept, per_position
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.fields import Validator
from archdsl.layers.lowering import Formula, Module, unless
from archdsl.layers.tensor import Layout, Shape, Tensor, differ, shape_text
from archdsl.symbols import Sym, ValueNeeded, same

PerFeature = Annotated[
    float | tuple[float, ...], Validator(one_or_several(any_number, "feature"))
]


def check_computed_weight(layer: Layer, x: Tensor, weight: Tensor) -> None:
    """Refuses a computed weight that is not shaped like the one that the layer would have had."""
    own = layer.weights(x)["weight"]
    if shapes_differ(weight.shape, own):
        message = f"`weight` is {weight}, but this {layer.kind} needs {shape_text(own)}"
        help = "its axes are the outputs, then the inputs, then those of any kernel"
        raise Misfit("shape-mismatch", message, help, layer.output(x))


class Linear(Layer):
    """A fully connected layer with `out` units.

    It flattens a channels-first map, and acts on each position of a features-last tensor.
    `tie=label` shares the weight of that `Embed`, which then starts as `normal(0.02)`.
    `weight=t` uses the tensor `t`, shaped `[out, features]`, in place of a weight of its own. If `t`
    depends on the input, each sample has its own weight.
    """

    is_per_position = True
    reads_plain_as = Layout.LAST
    needs_batch = False
    positional = ("out",)
    aliases = ("Dense",)
    with_relu = "FC"
    stem = "fc"
    flattens = True
    named_inputs = optional_inputs = ("weight",)
    unexpanded_inputs: ClassVar[tuple[str, ...]] = ("weight",)

    out: Count
    bias: Flag = True
    tie: Annotated[Literal[True] | None, Validator(is_shown=False)] = None
    """True if the spec names a label here. Wiring finds the weight."""
    init: Initialiser = None

    def check(self, x: Tensor, weight: Tensor | None = None) -> None:
        if weight and self.tie:
            message = "`tie` and `weight` both give Linear its weight"
            raise Misfit("value", message, "leave out one of them", self.output(x))
        if weight:
            check_computed_weight(self, x, weight)

    def output(self, x: Tensor, **_: Tensor) -> Tensor:
        return x.resized(self.out)

    def weights(self, x: Tensor, weight: Tensor | None = None) -> dict[str, Shape]:
        own: dict[str, Shape] = {} if weight else {"weight": (self.out, x.features)}
        return own | ({"bias": (self.out,)} if self.bias else {})

    def macs(self, x: Tensor, **_: Tensor) -> int:
        return x.positions * x.features * self.out

    def module(self, x: Tensor, weight: Tensor | None = None) -> Module:
        target = "ComputedLinear" if weight else "nn.Linear"
        bias = unless(True, self.bias)
        return Module(target, x.features, self.out, bias=bias).starting(self.init)

    def arithmetic(self, x: Tensor, weight: Tensor | None = None) -> str:
        if weight:
            return str(self.out if self.bias else 0)
        if self.tie is not None:
            return f"tied + {self.out if self.bias else 0}"
        return (
            f"({x.features}+1)×{self.out}" if self.bias else f"{x.features}×{self.out}"
        )


class Scale(Layer):
    """A learned factor for each feature, starting at `value`."""

    is_per_position = True
    positional = ("value",)

    value: Number

    def weights(self, x: Tensor) -> dict[str, Shape]:
        return {"weight": (x.features,)}

    def module(self, x: Tensor) -> Module:
        return Module("LayerScale", x.features, self.value, dim=unless(-1, _axis(x)))


class Affine(Layer):
    """`x·mul + add`, fixed. Each is a number, or a list with one number for each feature."""

    reads_plain_as = Layout.PLAIN
    positional = ("mul", "add")

    mul: PerFeature
    add: PerFeature = 0

    def _lists(self) -> dict[str, tuple[float, ...]]:
        for value in (self.mul, self.add):
            if isinstance(value, Sym) and isinstance(value.kind, tuple):
                raise ValueNeeded(value)
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, tuple)
        }

    def check(self, x: Tensor) -> None:
        for name, values in self._lists().items():
            self.require_layout(x)
            if differ(len(values), x.features):
                message = f"`{name}` of Affine has {len(values)} numbers for {x.features} features"
                raise Misfit("shape-mismatch", message, result=x)

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [per_position(x) if self._lists() else kept(x)]

    def module(self, x: Tensor) -> Module | None:
        if not self._lists():
            return None
        return Module("FixedAffine", self.mul, self.add, dim=unless(-1, _axis(x)))

    def formula(self, x: Tensor) -> Formula | None:
        if self._lists():
            return None
        template = "{0} * {mul}" if same(self.add, 0) else "{0} * {mul} + {add}"
        return Formula(template, mul=self.mul, add=self.add)


def _axis(x: Tensor) -> int:
    return 1 if x.is_map else -1


LAYERS: tuple[type[Layer], ...] = (Linear, Scale, Affine)
