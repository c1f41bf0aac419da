"""The types of layers' arguments, as annotations.

Each validator's `ValueError` finishes the sentence "this must be …". A `Sym` passes
if its kind is right; the checker has already seen its actual value.
"""

from collections.abc import Callable
from math import isclose, isfinite
from typing import Annotated, Any, NamedTuple

from archdsl.layers.fields import Validator
from archdsl.layers.tensor import Shape, differ
from archdsl.symbols import Sym, ValueNeeded, apply, element, element_kind, kind_of

PADDING_RULES = ("half", "same", "valid", "causal")

_FILLS = {
    "normal": "nn.init.normal_({0}, std={std})",
    "trunc_normal": "nn.init.trunc_normal_({0}, std={std}, a=-2 * {std}, b=2 * {std})",
    "kaiming": "nn.init.kaiming_normal_({0}, mode='fan_out', nonlinearity='relu')",
    "xavier": "nn.init.xavier_uniform_({0})",
    "orthogonal": "nn.init.orthogonal_({0})",
    "zeros": "nn.init.zeros_({0})",
    "ones": "nn.init.ones_({0})",
}


class Init(NamedTuple):
    """A way to start a layer's weights. Its biases start at zero."""

    name: str
    std: float | None = None

    @property
    def key(self) -> "Init":
        return self

    @property
    def fill(self) -> str:
        """The template of a `Formula` that fills the tensor `{0}` in place, and gives it."""
        return _FILLS[self.name]

    @property
    def needs_matrix(self) -> bool:
        """Whether it can fill only a tensor of two or more axes."""
        return self.name in ("kaiming", "xavier", "orthogonal")

    def __str__(self) -> str:
        return self.name if self.std is None else f"{self.name}({self.std})"


def as_integer(value: Any) -> Any:
    """The integer that a value serves as, or None."""
    if type(value) is int:
        return value
    if isinstance(value, Sym) and value.kind in (int, float):
        return value if value.kind is int else apply(round, value)
    if (
        isinstance(value, float)
        and isfinite(value)
        and isclose(value, round(value), rel_tol=1e-12, abs_tol=1e-9)
    ):
        return round(value)
    return None


def whole(least: int | None) -> Callable[[Any], Any]:
    wanted = "a whole number" + ("" if least is None else f" of {least} or more")

    def validate(value: Any) -> Any:
        number = as_integer(value)
        if number is None or (
            least is not None and type(number) is int and number < least
        ):
            raise ValueError(wanted)
        return number

    return validate


def number(wanted: str, holds: Callable[[float], bool]) -> Callable[[Any], Any]:
    def validate(value: Any) -> Any:
        if kind_of(value) not in (int, float) or not (
            isinstance(value, Sym) or holds(value)
        ):
            raise ValueError(wanted)
        return value

    return validate


def one_or_several(
    validate: Callable[[Any], Any], each: str = "axis"
) -> Callable[[Any], Any]:
    def validate_each(value: Any) -> Any:
        if isinstance(value, Sym) and isinstance(value.kind, tuple):
            if element_kind(value.kind) is not int:
                raise ValueNeeded(value)
            return value
        try:
            if isinstance(value, tuple) and value:
                return tuple(map(validate, value))
            return validate(value)
        except ValueError as error:
            raise ValueError(f"{error}, or one for each {each}") from None

    return validate_each


def _initialiser(value: Any) -> Any:
    if value is not None and not isinstance(value, Init):
        raise ValueError(
            "normal(std), trunc_normal(std), kaiming, xavier, orthogonal, zeros or ones"
        )
    return value


def _flag(value: Any) -> Any:
    if kind_of(value) is not bool:
        raise ValueError("true or false")
    return value


def _padding(value: Any) -> Any:
    if isinstance(value, str) and value in PADDING_RULES:
        return value
    try:
        return one_or_several(whole(0))(value)
    except ValueError as error:
        raise ValueError(f"{error}, or half, same, valid or causal") from None


def optional(validate: Callable[[Any], Any]) -> Validator:
    return Validator(lambda value: None if value is None else validate(value))


any_number = number("a number", lambda _: True)
positive = number("a number above 0", lambda value: value > 0)
probability = number("a number from 0 to 1", lambda value: 0 <= value <= 1)

Count = Annotated[int, Validator(whole(1))]
MaybeCount = Annotated[int | None, optional(whole(1))]
Integer = Annotated[int, Validator(whole(None))]
Sizes = Annotated[int | Shape, Validator(one_or_several(whole(1)))]
MaybeSizes = Annotated[int | Shape | None, optional(one_or_several(whole(1)))]
Margins = Annotated[int | Shape, Validator(one_or_several(whole(0)))]
Padding = Annotated[int | Shape | str, Validator(_padding)]
Number = Annotated[float, Validator(any_number)]
Positive = Annotated[float, Validator(positive)]
MaybePositive = Annotated[float | None, optional(positive)]
Probability = Annotated[float, Validator(probability)]
Flag = Annotated[bool, Validator(_flag)]
Initialiser = Annotated[Init | None, Validator(_initialiser, is_shown=False)]


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """One value for each axis, from one for all or one for each."""
    if isinstance(value, tuple):
        return value
    if isinstance(kind_of(value), tuple):
        return tuple(element(value, axis) for axis in range(rank))
    return (value,) * rank


def shapes_differ(first: Shape, second: Shape) -> bool:
    """Whether two shapes are known to be different."""
    return len(first) != len(second) or any(map(differ, first, second))
