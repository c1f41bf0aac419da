"""What every layer declares about itself."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal

from archdsl.diagnostics.words import counted, listed
from archdsl.layers.arguments import PADDING_RULES
from archdsl.layers.axis_maps import AxisMap, kept, per_position
from archdsl.layers.fields import HasFields
from archdsl.layers.lowering import Formula, Module
from archdsl.layers.tensor import (
    Bounds,
    DType,
    Layout,
    Shape,
    Tensor,
    common_float,
    shape_text,
)
from archdsl.symbols import known, same

Kept = Literal["input", "output", "nothing"]
Footprint = list[tuple[float, float]]
"""For each spatial axis, the input cells that one output cell sees, and the step between outputs."""


class Misfit(Exception):
    """A layer cannot take its input.

    `result` is as much of the output as is still certain, so that the checker can go
    on to find unrelated faults without reporting those that follow from this one.
    """

    def __init__(
        self,
        code: str,
        message: str,
        help: str | None = None,
        result: Tensor | None = None,
        division: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(message)
        self.code, self.message, self.help, self.result = code, message, help, result
        self.division = division
        """A size, and the number that fails to divide it."""


class Layer(HasFields):
    """One kind of layer. Its fields are its arguments and its docstring is its reference.

    Each rule takes the layer's inputs: `x`, then a merge's other branches, then by name those of
    `named_inputs` that the spec gives. By default a layer keeps the shape of `x` and has no
    weights. It must give a `module`, a `formula`, or both.
    """

    positional: ClassVar[tuple[str, ...]] = ()
    """The arguments that may be given without their name, in order."""
    named_inputs: ClassVar[tuple[str, ...]] = ()
    """Its further inputs, which a spec gives as `name=label`."""
    optional_inputs: ClassVar[tuple[str, ...]] = ()
    """Those of `named_inputs` that a spec may leave out."""
    unexpanded_inputs: ClassVar[tuple[str, ...]] = ()
    """Those of `named_inputs` that get no batch axis if they have none."""
    leading_arguments: ClassVar[tuple[str, ...]] = ()
    """The arguments that come before all others, such as the pattern of `einsum`."""
    internal_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that the evaluator fills in, and no spec gives."""
    takes_any_name: ClassVar[bool] = False
    """Whether the spec chooses the names of further arguments."""
    aliases: ClassVar[tuple[str, ...]] = ()
    with_relu: ClassVar[str | None] = None
    """The name of this layer followed by a ReLU."""
    stem: ClassVar[str] = ""
    """What unlabelled uses are called: `conv` gives conv1, conv2. Stored in checkpoints."""
    takes_ids: ClassVar[bool] = False
    flattens: ClassVar[bool] = False
    """Whether a channels-first map is flattened on its way in."""
    reads_plain_as: ClassVar[Layout | None] = None
    """The layout that its PyTorch module assumes; PLAIN if any will do, and None if it must be told."""
    needs_batch: ClassVar[bool] = True
    """Whether an input that has no batch axis, such as a `Param`, must be given one."""

    is_per_position: ClassVar[bool] = False
    """Whether it treats each position alike and by itself, and mixes only features."""
    keeps: ClassVar[Kept] = "input"
    """What training holds on to for this layer's backward pass."""
    is_view: ClassVar[bool] = False
    """Whether the output shares the input's memory."""

    @property
    def has_weights(self) -> bool:
        return type(self).weights is not Layer.weights

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        """What its inputs, but for the named ones, are converted to first."""
        if self.takes_ids:
            return [x.dtype for x in tensors]
        return [DType.FLOAT if self.has_weights else common_float(tensors)] * len(
            tensors
        )

    def check(self, *inputs: Any, **named: Any) -> None:
        """Raise `Misfit` if PyTorch would fail on these inputs."""

    def output(self, *inputs: Any, **named: Any) -> Tensor:
        x: Tensor = inputs[0]
        return x

    def bounds(self, *inputs: Any, **named: Any) -> Bounds | None:
        """The smallest and largest values of an output of integers. Both must occur in it."""
        return None

    def weights(self, *inputs: Any, **named: Any) -> dict[str, Shape]:
        return {}

    def buffers(self, *inputs: Any, **named: Any) -> dict[str, Shape]:
        return {}

    def macs(self, *inputs: Any, **named: Any) -> int:
        return 0

    def also_keeps(self, *inputs: Any, **named: Any) -> int:
        """How many more values it holds for the backward pass, for one sample."""
        return 0

    def scratch(self, *inputs: Any, **named: Any) -> int:
        """How many values it holds for a moment in inference, beside its inputs and output."""
        return self.also_keeps(*inputs, **named)

    def axis_maps(self, *inputs: Any, **named: Any) -> list[AxisMap]:
        """What it does along the axes of its inputs, whose sizes are known. It may mix those left out."""
        return [per_position(inputs[0])] if self.is_per_position else []

    def footprint(self, *inputs: Any, **named: Any) -> Footprint | None:
        """Which input positions an output position sees. None if it can depend on all of them."""
        x, y = inputs[0], self.output(*inputs, **named)
        return [(1, 1)] * x.rank if y.spatial == x.spatial else None

    def module(self, *inputs: Any, **named: Any) -> Module | None:
        return None

    def formula(self, *inputs: Any, **named: Any) -> Formula | None:
        return None

    def functional(self, *inputs: Any, **named: Any) -> Formula | None:
        """The formula for where an argument comes from a tensor's size, which no constructor knows."""
        return self.formula(*inputs, **named)

    def arithmetic(self, *inputs: Any, **named: Any) -> str:
        """How the parameter count comes about."""
        return " + ".join(map(shape_text, self.weights(*inputs, **named).values()))

    @classmethod
    def is_built_in(cls) -> bool:
        """Whether it is one of archdsl's own layers, and not a plug-in or a stand-in."""
        return cls.__module__.startswith("archdsl.layers.")

    @classmethod
    def spelling(cls) -> str:
        """What a spec calls it."""
        return cls.__name__

    @property
    def kind(self) -> str:
        return type(self).__name__

    def arguments(self) -> str:
        """The arguments as a spec would give them, without defaults, `tie` and `init`."""
        shown = []
        for name, field in self.argument_fields.items():
            if (
                field.validator.is_shown
                and name not in self.internal_fields
                and not same(value := getattr(self, name), field.default)
            ):
                bare = name in self.positional and field.is_required
                shown.append(spec_text(value) if bare else f"{name}={spec_text(value)}")
        return ", ".join(shown)

    def require_layout(self, x: Tensor) -> None:
        """Refuse a plain tensor, which does not say where its features are."""
        if x.layout is Layout.PLAIN:
            sizes = ", ".join("_" * len(x.shape))
            raise Misfit(
                "layout",
                f"{self.kind} needs to know where the features are, but gets {x.describe()}",
                f"put Seq({sizes}) before it if they are last, or Map({sizes}) if they are first"
                if x.shape
                else "give it an axis with t[none]",
            )

    def require_map(self, x: Tensor, ranks: Iterable[int] = (1, 2, 3)) -> None:
        """Refuse all but a channels-first map, and per-axis arguments of another rank."""
        if not x.is_map:
            help = "put ChannelsFirst before it" if x.layout is Layout.LAST else None
            raise Misfit(
                "layout",
                f"{self.kind} needs a channels-first map, but gets {x.describe()}",
                help
                or "make a map of it with Reshape, or move the layer that flattened it",
            )
        if x.rank not in ranks:
            raise Misfit(
                "layout", f"{self.kind} cannot work on the {x.rank} spatial axes of {x}"
            )
        for name, value in vars(self).items():
            if type(value) is tuple and len(value) != x.rank:
                raise Misfit(
                    "value",
                    f"`{name}` of {self.kind} has {counted(len(value), 'value')}, but {x} has "
                    + counted(x.rank, "spatial axis", "spatial axes"),
                )

    def require_features_last(
        self, x: Tensor, ranks: Iterable[int] | None = None
    ) -> None:
        if x.layout is Layout.LAST and not (ranks and x.rank not in ranks):
            return
        help = "put Tokens before it"
        if x.is_vector:
            help = "make tokens with Reshape(Seq(t, d))"
        elif x.is_map and x.rank == 1:
            steps, features = x.shape
            help = (
                f"if the input is {steps} steps of {features} features, write Seq({steps}, {features}); "
                f"if the {steps} are channels, {help}"
            )
        message = f"{self.kind} needs tokens, with their features last, but gets {x.describe()}"
        raise Misfit("layout", message, help)

    def require_multiple(
        self, size: int, what: str, divisor: int, of: str, result: Tensor
    ) -> None:
        if known(size, divisor) and size % divisor:
            message = f"{self.kind} cannot split {size} {what} into {divisor} {of}"
            below = size - size % divisor
            nearest = listed(filter(None, [below, below + divisor]), "or")
            help = f"the {what} must be a multiple of {divisor}, such as {nearest}"
            raise Misfit("not-divisible", message, help, result, (size, divisor))


class Pointwise(Layer):
    """A layer that treats every value alike, whatever the shape."""

    reads_plain_as = Layout.PLAIN
    needs_batch = False

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [kept(x)]


def called_with[Result](
    function: Callable[..., Result], inputs: Sequence[object], names: Sequence[str]
) -> Result:
    """Call a layer's rule, or its module, with its inputs. The last of them go by `names`."""
    if not names:
        return function(*inputs)
    split = len(inputs) - len(names)
    return function(*inputs[:split], **dict(zip(names, inputs[split:])))


def spec_text(value: Any) -> str:
    """A plain value as a spec writes it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return value if value in PADDING_RULES else f'"{value}"'
    if type(value) is tuple:
        return f"[{', '.join(map(spec_text, value))}]"
    return str(value)
