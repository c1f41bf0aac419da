"""Activations."""

from typing import Any, ClassVar, Literal

from archdsl.layers.arguments import Flag, Number, Positive
from archdsl.layers.axis_maps import AxisMap, Normalised, kept
from archdsl.layers.base import Layer, Misfit, Pointwise
from archdsl.layers.functions.base import Axis, axis_position
from archdsl.layers.lowering import Formula, Module, unless
from archdsl.layers.tensor import Layout, Shape, Tensor
from archdsl.symbols import known


class Activation(Pointwise):
    function: ClassVar[str]
    in_nn: ClassVar[bool] = True
    """Whether `torch.nn` has it, under the same name and without weights."""

    def _options(self) -> dict[str, Any]:
        return {}

    def module(self, x: Tensor) -> Module | None:
        return Module(f"nn.{self.kind}", **self._options()) if self.in_nn else None

    def formula(self, x: Tensor) -> Formula | None:
        return Formula.call(self.function, **self._options())


class ReLU(Activation):
    """`max(x, 0)`."""

    function = "F.relu"
    keeps = "output"


class ReLU6(Activation):
    """`min(max(x, 0), 6)`."""

    stem = "relu"
    function = "F.relu6"


class LeakyReLU(Activation):
    """`x` where it is positive, `slope·x` elsewhere."""

    positional = ("slope",)
    stem = "relu"
    function = "F.leaky_relu"

    slope: Number = 0.01

    def _options(self) -> dict[str, Any]:
        return {"negative_slope": unless(0.01, self.slope)}


class PReLU(Activation):
    """A `LeakyReLU` with one learned slope, or with one for each feature."""

    in_nn = False
    needs_batch = True

    per_feature: Flag = False

    def check(self, x: Tensor) -> None:
        if self.per_feature:
            self.require_layout(x)

    def weights(self, x: Tensor) -> dict[str, Shape]:
        return {"weight": (x.features if self.per_feature else 1,)}

    def module(self, x: Tensor) -> Module:
        if not self.per_feature:
            return Module("nn.PReLU")
        is_last = x.layout is Layout.LAST
        return Module("FeaturesLastPReLU" if is_last else "nn.PReLU", x.features)

    def formula(self, x: Tensor) -> None:
        return None


class ELU(Activation):
    """`x` where it is positive, `alpha·(exp(x) - 1)` elsewhere."""

    positional = ("alpha",)
    function = "F.elu"

    alpha: Number = 1.0

    def _options(self) -> dict[str, Any]:
        return {"alpha": unless(1.0, self.alpha)}


class CELU(ELU):
    """`x` where it is positive, `alpha·(exp(x / alpha) - 1)` elsewhere."""

    function = "F.celu"

    alpha: Positive = 1.0


class SELU(Activation):
    """`1.0507·ELU(1.6733)`, which keeps a deep net's values normalised."""

    function = "F.selu"


class GELU(Activation):
    """`x·Φ(x)`; `approx="tanh"` gives the approximation that GPT-2 uses."""

    function = "F.gelu"

    approx: Literal["none", "tanh"] = "none"

    def _options(self) -> dict[str, Any]:
        return {"approximate": unless("none", self.approx)}


class SiLU(Activation):
    """`x·sigmoid(x)`, also called swish."""

    function = "F.silu"


class Mish(Activation):
    """`x·tanh(softplus(x))`."""

    function = "F.mish"


class Hardswish(Activation):
    """`x·Hardsigmoid(x)`."""

    function = "F.hardswish"


class Hardsigmoid(Activation):
    """`ReLU6(x + 3) / 6`."""

    function = "F.hardsigmoid"


class Sigmoid(Activation):
    """`1 / (1 + exp(-x))`."""

    function = "torch.sigmoid"
    keeps = "output"


class Tanh(Activation):
    """The hyperbolic tangent."""

    function = "torch.tanh"
    keeps = "output"


class Hardtanh(Activation):
    """`min(max(x, low), high)`."""

    positional = ("low", "high")
    function = "F.hardtanh"

    low: Number = -1.0
    high: Number = 1.0

    def check(self, x: Tensor) -> None:
        if known(self.low, self.high) and self.low >= self.high:
            message = f"`low` of Hardtanh is {self.low}, but must be below `high`, {self.high}"
            raise Misfit("value", message, result=x)

    def _options(self) -> dict[str, Any]:
        return {"min_val": unless(-1.0, self.low), "max_val": unless(1.0, self.high)}


class Softplus(Activation):
    """`log(1 + exp(beta·x)) / beta`."""

    positional = ("beta",)
    function = "F.softplus"

    beta: Positive = 1.0

    def _options(self) -> dict[str, Any]:
        return {"beta": unless(1.0, self.beta)}


class Softsign(Activation):
    """`x / (1 + |x|)`."""

    function = "F.softsign"


class LogSigmoid(Activation):
    """The logarithm of `Sigmoid`, computed stably."""

    function = "F.logsigmoid"


class Abs(Activation):
    """The absolute value."""

    function = "torch.abs"
    in_nn = False


class Exp(Activation):
    """The exponential."""

    function = "torch.exp"
    keeps = "output"
    in_nn = False


class GLU(Layer):
    """The first half of the features times the sigmoid of the second half."""

    is_per_position = True
    reads_plain_as = Layout.PLAIN

    def check(self, x: Tensor) -> None:
        result = x.resized(x.blurred().features)
        self.require_multiple(x.features, "features", 2, "halves", result)

    def output(self, x: Tensor) -> Tensor:
        return x.resized(x.features // 2)

    def module(self, x: Tensor) -> Module:
        return Module("nn.GLU", dim=x.feature_axis)

    def formula(self, x: Tensor) -> Formula:
        return Formula.call("F.glu", dim=x.feature_axis)


class Softmax(Layer):
    """Turns the features of each position into probabilities, or the values along another `axis`."""

    reads_plain_as = Layout.PLAIN
    function: ClassVar[str] = "F.softmax"
    keeps = "output"

    axis: Axis = None

    def check(self, x: Tensor) -> None:
        axis_position(self.kind, x, self.axis)

    def size(self, x: Tensor) -> int:
        """How many values share one total."""
        return x.shape[axis_position(self.kind, x, self.axis)]

    def _dim(self, x: Tensor) -> int:
        return x.feature_axis if self.axis is None else self.axis + (self.axis >= 0)

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        at = axis_position(self.kind, x, self.axis)
        return [kept(x, [at], Normalised(at))]

    def module(self, x: Tensor) -> Module:
        return Module(f"nn.{self.kind}", dim=self._dim(x))

    def formula(self, x: Tensor) -> Formula:
        return Formula.call(self.function, dim=self._dim(x))


class LogSoftmax(Softmax):
    """The logarithm of `Softmax`, computed stably."""

    function = "F.log_softmax"


LAYERS: tuple[type[Layer], ...] = (
    ReLU,
    ReLU6,
    LeakyReLU,
    PReLU,
    ELU,
    CELU,
    SELU,
    GELU,
    SiLU,
    Mish,
    Hardswish,
    Hardsigmoid,
    Sigmoid,
    Tanh,
    Hardtanh,
    Softplus,
    Softsign,
    LogSigmoid,
    Abs,
    Exp,
    GLU,
    Softmax,
    LogSoftmax,
)
