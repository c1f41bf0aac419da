"""The functions of one value."""

from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.elementwise import Clamp, Truncate, Unary


class ExpFunction(Unary):
    """The exponential."""

    name = "exp"
    keeps = "output"


class LogFunction(Unary):
    """The natural logarithm."""

    name = "log"


class SqrtFunction(Unary):
    """The square root."""

    name = "sqrt"
    keeps = "output"


class RsqrtFunction(Unary):
    """One over the square root."""

    name = "rsqrt"
    keeps = "output"


class AbsFunction(Unary):
    """The absolute value."""

    name = "abs"
    keeps_integers = True


class SinFunction(Unary):
    """The sine."""

    name = "sin"


class CosFunction(Unary):
    """The cosine."""

    name = "cos"


class ErfFunction(Unary):
    """The error function."""

    name = "erf"


class FloorFunction(Unary):
    """Rounded down."""

    name = "floor"
    keeps = "nothing"
    keeps_integers = True


class CeilFunction(Unary):
    """Rounded up."""

    name = "ceil"
    keeps = "nothing"
    keeps_integers = True


class RoundFunction(Unary):
    """Rounded; a half goes to even."""

    name = "round"
    keeps = "nothing"
    keeps_integers = True


class Detach(Unary):
    """The same values, through which no gradient flows."""

    name = "detach"
    keeps = "nothing"
    keeps_integers = True
    is_view = True


FUNCTIONS: tuple[type[TensorFunction], ...] = (
    ExpFunction,
    LogFunction,
    SqrtFunction,
    RsqrtFunction,
    AbsFunction,
    SinFunction,
    CosFunction,
    ErfFunction,
    FloorFunction,
    CeilFunction,
    RoundFunction,
    Truncate,
    Clamp,
    Detach,
)
