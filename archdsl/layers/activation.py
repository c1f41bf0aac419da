"""Activations."""

from typing import Any, ClassVar, Literal

from archdsl.layers.arguments import Number
from archdsl.layers.base import Layer, Pointwise
from archdsl.layers.lowering import Formula, Module, unless
from archdsl.layers.tensor import Layout, Shape, Tensor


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
    """A `LeakyReLU` with one learned slope."""

    in_nn = False

    def weights(self, x: Tensor) -> dict[str, Shape]:
        return {"weight": (1,)}

    def module(self, x: Tensor) -> Module:
        return Module("nn.PReLU")

    def formula(self, x: Tensor) -> None:
        return None


class ELU(Activation):
    """`x` where it is positive, `alpha·(exp(x) - 1)` elsewhere."""

    positional = ("alpha",)
    function = "F.elu"

    alpha: Number = 1.0

    def _options(self) -> dict[str, Any]:
        return {"alpha": unless(1.0, self.alpha)}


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


class Abs(Activation):
    """The absolute value."""

    function = "torch.abs"
    in_nn = False


class Exp(Activation):
    """The exponential."""

    function = "torch.exp"
    keeps = "output"
    in_nn = False


class Softmax(Layer):
    """Turns the features of each position into probabilities."""

    reads_plain_as = Layout.PLAIN
    function: ClassVar[str] = "F.softmax"
    keeps = "output"

    def module(self, x: Tensor) -> Module:
        return Module(f"nn.{self.kind}", dim=x.feature_axis)

    def formula(self, x: Tensor) -> Formula:
        return Formula.call(self.function, dim=x.feature_axis)


class LogSoftmax(Softmax):
    """The logarithm of `Softmax`, computed stably."""

    function = "F.log_softmax"


LAYERS: tuple[type[Layer], ...] = (
    ReLU,
    ReLU6,
    LeakyReLU,
    PReLU,
    ELU,
    GELU,
    SiLU,
    Mish,
    Hardswish,
    Hardsigmoid,
    Sigmoid,
    Tanh,
    Abs,
    Exp,
    Softmax,
    LogSoftmax,
)
