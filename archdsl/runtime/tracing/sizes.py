"""Numbers that remember how the model computed them from the sizes of its tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from archdsl.layers.functions.factors import quotient
from archdsl.symbols import Undecided, Variable, apply, kind_of, known

_ORDERINGS = ("lt", "le", "gt", "ge")


class Guard(NamedTuple):
    """A comparison of a size with a constant, which comes out the same from `low` to `high`."""

    size: float
    low: float
    high: float


class Dim(Variable):
    """The size of an axis, where that changes with the size of the model's input."""

    # To the rules of sizes, this says that it is not negative.
    is_counter = True

    def __init__(self, guards: list[Guard], form: Any = None) -> None:
        super().__init__("size")
        self.guards = guards
        self.form = form
        """How it follows from earlier ones, unless it is an input's."""


class Measured:
    """The base of numbers that came from a shape. To the model they are plain `int`s and `float`s."""

    single: Any
    """Its value for a batch of one."""
    expression: Any
    """That value in terms of `Dim`s."""

    def __hash__(self) -> int:
        return hash(plain(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(plain(self)), (plain(self),)


class Size(Measured, int):
    pass


class Ratio(Measured, float):
    pass


def measured(value: Any, single: Any, expression: Any) -> Any:
    """A plain number if it depends on neither the input's size nor the batch's."""
    if known(expression) and value == single:
        return value
    number = (Size if isinstance(value, int) else Ratio)(value)
    number.single, number.expression = single, expression
    return number


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Measured):
        return change(value)
    if isinstance(value, slice):
        return slice(*_mapped((value.start, value.stop, value.step), change))
    if isinstance(value, dict):
        return {key: _mapped(each, change) for key, each in value.items()}
    if not (isinstance(value, list | tuple) and numbers_in(value)):
        return value
    items = [_mapped(each, change) for each in value]
    if hasattr(value, "_make"):
        return value._make(items)
    return items if isinstance(value, list) else tuple(items)


def numbers_in(value: Any) -> list[Measured]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for each in value for number in numbers_in(each)]
    return [value] if isinstance(value, Measured) else []


def plain(value: Any) -> Any:
    """A value with Python's own numbers in it, however deep they are."""
    return _mapped(value, lambda n: (int if isinstance(n, int) else float).conjugate(n))


def for_one_sample(value: Any) -> Any:
    return _mapped(value, lambda number: number.single)


def symbolic(value: Any) -> Any:
    return _mapped(value, lambda number: number.expression)


def follows_input(value: Any) -> bool:
    return not all(known(each.expression) for each in numbers_in(value))


def follows_batch(value: Any) -> bool:
    return any(each.single != plain(each) for each in numbers_in(value))


def is_one(size: Any) -> bool:
    """Whether it is 1 for every input."""
    return not isinstance(size, Measured) and size == 1


def divided(whole: Any, part: Any) -> Any:
    """`whole // part`, where nothing is left over."""
    value = plain(whole) // plain(part)
    single, rest = divmod(for_one_sample(whole), for_one_sample(part))
    if rest:
        return value
    return measured(value, single, quotient(symbolic(whole), symbolic(part)))


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    if not all(isinstance(each, int | float) for each in operands):
        return NotImplemented
    value = function(*plain(operands))
    try:
        single, terms = function(*for_one_sample(operands)), symbolic(operands)
        if known(terms):
            expression = single
        elif function in (math.ceil, math.floor, round, abs):
            is_whole = function is not abs and kind_of(terms[0]) is int
            expression = (
                terms[0] if is_whole else apply(function, *terms, kind=type(value))
            )
        else:
            expression = function(*terms)
    except (ArithmeticError, Undecided):
        # The number is then taken for a constant, and other sizes show whether it is one.
        return value
    return measured(value, single, expression) if type(value) in (int, float) else value


def _compared(name: str, left: Any, right: Any) -> Any:
    if not isinstance(right, int | float):
        return NotImplemented
    size, bound = plain(left), plain(right)
    holds = getattr(operator, name)(size, bound)
    if follows_input(left) and not (follows_input(right) or follows_batch(left)):
        next(iter(left.expression.variables)).guards.extend(
            guards_of(name, size, bound)
        )
    return holds


def guards_of(ordering: str, size: float, bound: float) -> list[Guard]:
    """Comparisons with 0 and 1 are of remainders and paddings, which do not grow with the input."""
    if ordering not in _ORDERINGS or size <= 0 or bound <= 1:
        return []
    last_below = bound - (ordering in ("lt", "ge"))
    span = (0, last_below) if size <= last_below else (last_below + 1, math.inf)
    return [Guard(size, *span)]


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Measured, f"__{name}__", method)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        function = getattr(operator, name)
        define(name, lambda a, b, f=function: _computed(f, a, b))
        define(f"r{name}", lambda a, b, f=function: _computed(f, b, a))
    for function in (operator.neg, abs, math.ceil, math.floor, round):
        define(function.__name__, lambda *a, f=function: _computed(f, *a))
    for name in _ORDERINGS:
        define(name, lambda a, b, name=name: _compared(name, a, b))
    define("divmod", lambda a, b: (a // b, a % b))


_define_operators()
