"""Symbolic values: expressions that stand for values which are not known yet.

The code generator runs the compiler with a `Variable` in place of each parameter, so that
the same size rules that give the checker `256` give it `4 * c`. The checker uses an
`Unknown` for a size lost to an earlier error.

A `Sym` can be computed with, but never decided on: `bool(sym)` raises `ValueNeeded`. Code
written for plain numbers therefore gives the right expression or stops, and never
takes a wrong branch.
"""

import operator
from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from archdsl.diagnostics import Span

Kind = type | tuple["Kind", ...]
"""The type of a `Sym`: `int`, `float`, `bool`, a class of layer, or for a list its items' kinds."""

_LARGEST_EXPRESSION = 400
_MOST_TERMS = 16


class Undecided(Exception):
    """The base of the three signals that stop work on `values` which are not known.

    `reason` finishes a sentence that starts with the text at `span`.
    """

    reason = ""

    def __init__(
        self, *values: object, reason: str = "", span: "Span | None" = None
    ) -> None:
        super().__init__()
        self.variables = variables_of(values)
        self.reason, self.span = reason or self.reason, span


class EarlierFault(Undecided):
    """This cannot be checked, because of a fault that has been reported already."""


class ValueNeeded(Undecided):
    """What to build depends on the actual value of a variable."""

    reason = "is built differently for other values"


class Unwritable(Undecided):
    """What to build is clear, but generated code has no way to compute it from its variables."""

    reason = "cannot be written in Python for all values"


def _methods(function: Callable[..., Any]) -> tuple[Callable[["Sym", Any], Any], ...]:
    """The special method for an operator, and its reflected twin."""
    return (
        lambda self, other: _arithmetic(function, self, other),
        lambda self, other: _arithmetic(function, other, self),
    )


def _comparing(function: Callable[..., Any]) -> Callable[["Sym", Any], Any]:
    return lambda self, other: _comparison(function, self, other)


class Sym:
    """The base of all expression nodes. Nodes with equal `key`s have equal values."""

    def __init__(
        self, kind: Kind, operands: tuple[Any, ...] = (), key: Hashable = None
    ) -> None:
        self.kind, self.operands, self.key = kind, operands, key or object()
        self.variables = variables_of(operands)
        self.size: int = 1 + sum(
            item.size for item in operands if isinstance(item, Sym)
        )

    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub)
    __mul__, __rmul__ = _methods(operator.mul)
    __truediv__, __rtruediv__ = _methods(operator.truediv)
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv)
    __mod__, __rmod__ = _methods(operator.mod)
    __pow__, __rpow__ = _methods(operator.pow)
    __lt__, __le__ = _comparing(operator.lt), _comparing(operator.le)
    __gt__, __ge__ = _comparing(operator.gt), _comparing(operator.ge)
    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.ne)

    def __neg__(self) -> Any:
        return self * -1 if self.kind is int else apply(operator.neg, self, kind=float)

    def __hash__(self) -> int:
        return hash(self.key)

    def __bool__(self) -> NoReturn:
        raise ValueNeeded(self)

    __index__ = __float__ = __iter__ = __len__ = __bool__

    def __format__(self, _: str) -> str:
        return "?"

    def __repr__(self) -> str:
        return "?"

    def bounded(self) -> Any:
        """Itself, or an `Unknown` if it has grown too large to be compared or printed quickly."""
        too_large = self.size > _LARGEST_EXPRESSION
        return Unknown(self, kind=self.kind) if too_large else self


class Unknown(Sym):
    """A value that has no expression. Only the variables that it depends on are known."""

    reason = "needs a size that the constructor cannot compute"
    """What `Unwritable` says if generated code needs it."""

    def __init__(
        self, *sources: object, kind: Kind = int, key: Hashable = None
    ) -> None:
        super().__init__(kind, key=key)
        self.variables = variables_of(sources)


class Variable(Sym):
    """A name in generated code. `origin` is the parameter or the loop that gives it its value."""

    is_counter = False
    """Whether it counts the rounds of a loop from 0."""
    has_fixed_length = False
    """Whether, if it is a list, a module takes it as one value for each axis."""

    def __init__(
        self, name: str, kind: Kind = int, origin: Hashable = None, value: Any = None
    ) -> None:
        super().__init__(kind)
        self.name, self.origin, self.value = name, origin, value
        self.variables = variables_of(value) | {self}


class Operation(Sym):
    """`function(*operands)`, where the function is Python's own: `operator.mod`, `len`, `math.ceil`."""

    def __init__(self, function: Any, operands: tuple[Any, ...], kind: Kind) -> None:
        super().__init__(kind, operands, (function, key_of(operands)))
        self.function = function


class Conditional(Sym):
    """`if_true if condition else if_false`."""

    def __init__(self, condition: Sym, if_true: Any, if_false: Any, kind: Kind) -> None:
        operands = condition, if_true, if_false
        super().__init__(kind, operands, (Conditional, key_of(operands)))
        self.condition, self.if_true, self.if_false = operands


class Term(NamedTuple):
    coefficient: int
    factors: tuple[Sym, ...] = ()
    monomial: frozenset[tuple[Hashable, int]] = frozenset()
    """The key and the power of each factor. Their order makes no difference."""


class Polynomial(Sym):
    """A sum of products of integers with like terms collected, so `(h + 2 - 3) // 1 + 1` is `h`.

    A product of sums is not multiplied out, since generated code would be the worse for it.
    """

    def __init__(self, terms: list[Term]) -> None:
        factors = tuple(factor for term in terms for factor in term.factors)
        key = frozenset((term.coefficient, term.monomial) for term in terms)
        super().__init__(int, factors, key)
        self.terms = terms


def opaque(*sources: object) -> Any:
    """An unknown integer, typed so that it can stand wherever an `int` does."""
    return Unknown(*sources)


def apply(function: Any, *operands: Any, kind: Kind = int) -> Any:
    return Operation(function, operands, kind).bounded()


def operands_of(value: object, *functions: object) -> tuple[Any, ...]:
    """The operands if a value is an `Operation` of one of these functions, or else none."""
    if isinstance(value, Operation) and value.function in functions:
        return value.operands
    return ()


def known(*values: object) -> bool:
    # A plain loop, because this is the checker's most frequent call.
    for value in values:
        if type(value) is not int and (
            isinstance(value, Sym) or (isinstance(value, tuple) and not known(*value))
        ):
            return False
    return True


def variables_of(value: object) -> frozenset[Variable]:
    if isinstance(value, Sym):
        return value.variables
    if isinstance(value, tuple):
        return frozenset().union(*map(variables_of, value))
    return frozenset()


def key_of(value: object) -> Hashable:
    """A key that is equal for values that are written alike; `1`, `1.0` and `true` all differ."""
    if type(value) is int:
        return value
    if isinstance(value, tuple):
        return type(value), *map(key_of, value)
    return getattr(value, "key", None) or (type(value), value)


def same(first: object, second: object) -> bool:
    return key_of(first) == key_of(second)


def kind_of(value: object) -> Kind | None:
    """A value's kind; None for a value that generated code cannot hold in a variable."""
    if isinstance(value, bool | int | float):
        return type(value)
    if isinstance(value, tuple):
        kinds = tuple(kind for kind in map(kind_of, value) if kind is not None)
        return kinds if len(kinds) == len(value) else None
    return getattr(value, "kind", None)


def common_kind(first: Kind | None, second: Kind | None) -> Kind | None:
    if isinstance(first, tuple) and isinstance(second, tuple):
        if len(first) != len(second):
            first = second = (element_kind(first + second),)
        kinds = tuple(
            kind for kind in map(common_kind, first, second) if kind is not None
        )
        return kinds if len(kinds) == len(first) else None
    if not (isinstance(first, type) and isinstance(second, type)):
        return None
    if {first, second} == {int, float}:
        return float
    if first is not second and bool in (first, second):
        return None
    if issubclass(second, first):
        return first
    return second if issubclass(first, second) else None


def covers(kind: Kind, other: Kind | None) -> bool:
    """Whether code written for values of `kind` is right for those of `other` too."""
    if isinstance(kind, tuple) and isinstance(other, tuple):
        pairs = zip(kind, other) if len(kind) == len(other) else product(kind, other)
        return all(covers(*pair) for pair in pairs)
    return common_kind(kind, other) is kind


def element_kind(row: Any) -> Any:
    """The kind that covers every element of a list of kind `row`, if there is one."""
    return reduce(common_kind, row) if isinstance(row, tuple) and row else None


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true if condition else if_false`, where the condition may be symbolic."""
    if not isinstance(condition, Sym):
        return if_true if condition else if_false
    if_true = given(if_true, condition, True)
    if_false = given(if_false, condition, False)
    if same(if_true, if_false):
        return if_true
    # `t * c if t != 1 else c` is `t * c`.
    sides = operands_of(condition, operator.eq, operator.ne)
    if sides and same(substituted(if_true, *sides), substituted(if_false, *sides)):
        return if_true if operands_of(condition, operator.ne) else if_false
    if if_true is True and if_false is False:
        return condition
    kind = common_kind(kind_of(if_true), kind_of(if_false))
    if kind is None:
        raise Unwritable(condition, reason="chooses between values of different types")
    return Conditional(condition, if_true, if_false, kind).bounded()


def given(value: Any, condition: Sym, holds: bool) -> Any:
    """A value where a condition is known to hold, or not to."""
    if isinstance(value, Conditional) and same(value.condition, condition):
        return value.if_true if holds else value.if_false
    return value


def substituted(value: Any, old: Any, new: Any) -> Any:
    """A polynomial with the integer `new` in place of its factor `old`."""
    if not (isinstance(old, Sym) and old.kind is kind_of(new) is int):
        return value
    if same(value, old):
        return new
    if not (isinstance(value, Polynomial) and old.variables <= value.variables):
        return value
    return sum(
        coefficient * prod(substituted(factor, old, new) for factor in factors)
        for coefficient, factors, _ in value.terms
    )


def element(items: Any, index: Any) -> Any:
    """`items[index]`, where either may be symbolic."""
    if not isinstance(items, Sym) and not isinstance(index, Sym):
        return items[index]
    row = kind_of(items)
    exact = isinstance(row, tuple) and known(index) and -len(row) <= index < len(row)
    kind = row[index] if exact and isinstance(row, tuple) else element_kind(row)
    if kind is None:
        raise Unwritable(items, index, reason="indexes a list of mixed types")
    return apply(operator.getitem, items, index, kind=kind)


def _comparison(function: Callable[..., Any], left: Any, right: Any) -> Any:
    kinds = kind_of(left), kind_of(right)
    if kinds == (int, int):
        difference = left - right
        if known(difference):
            return function(difference, 0)
        if function in (operator.lt, operator.ge) and is_never_negative(difference):
            return function is operator.ge
    if function in (operator.eq, operator.ne) and (None in kinds or same(left, right)):
        return function(same(left, right), True)
    if all(isinstance(kind, tuple) for kind in kinds):
        left, right = _as_tuple(left), _as_tuple(right)
    return apply(function, left, right, kind=bool)


def _as_tuple(items: Any) -> Any:
    """A caller may pass a list, which in Python equals no tuple."""
    if isinstance(items, tuple):
        return tuple(map(_as_tuple, items))
    if not isinstance(items, Sym) or not isinstance(items.kind, tuple):
        return items
    if any(isinstance(kind, tuple) for kind in items.kind):
        raise Unwritable(items, reason="compares nested lists")
    return apply(tuple, items, kind=items.kind)


def _arithmetic(function: Callable[..., Any], left: Any, right: Any) -> Any:
    kinds = kind_of(left), kind_of(right)
    if not all(kind in (int, float) for kind in kinds):
        raise ValueNeeded(left, right)
    if function is operator.mul and (same(left, 1) or same(right, 1)):
        return right if same(left, 1) else left
    if float in kinds or function is operator.truediv:
        return apply(function, left, right, kind=float)
    match function:
        case operator.add:
            return _collected([*_terms(left), *_terms(right)])
        case operator.sub:
            return _collected([*_terms(left), *_scaled(right, -1)])
        case operator.mul:
            return _collected(_multiplied(left, right))
        case operator.floordiv if known(right) and right > 0:
            terms = _terms(left)
            if all(term.coefficient % right == 0 for term in terms):
                return _collected(
                    term._replace(coefficient=term.coefficient // right)
                    for term in terms
                )
        case operator.floordiv if len(terms := _terms(left)) > 1:
            # `(size - patch) // patch` is `size // patch - 1`.
            for times, factors, _ in terms:
                if same(factors, (right,)):
                    return (left - times * right) // right + times
        case operator.pow if not is_never_negative(right):
            return apply(function, left, right, kind=float)
    return apply(function, left, right)


def is_never_negative(value: Any, size: Any = None) -> bool:
    """Whether an integer is plainly 0 or more, as a loop's counter or `size // 2` is."""
    if known(value):
        return bool(value >= 0)
    if same(value, size) or (isinstance(value, Variable) and value.is_counter):
        return True
    parts = operands_of(value, operator.floordiv)
    if isinstance(value, Polynomial):
        parts = (*value.operands, *(term.coefficient for term in value.terms))
    return bool(parts) and all(is_never_negative(each, size) for each in parts)


def _term(coefficient: int, *factors: Sym) -> Term:
    keys = [factor.key for factor in factors]
    return Term(coefficient, factors, frozenset((key, keys.count(key)) for key in keys))


def _terms(value: Any) -> list[Term]:
    if isinstance(value, Polynomial):
        return value.terms
    return [_term(1, value) if isinstance(value, Sym) else Term(value)]


def _scaled(value: Any, by: int) -> list[Term]:
    return [Term(n * by, factors, monomial) for n, factors, monomial in _terms(value)]


def _multiplied(left: Any, right: Any) -> list[Term]:
    if known(left) or known(right):
        return _scaled(right, left) if known(left) else _scaled(left, right)
    a, b = (
        terms[0] if len(terms := _terms(side)) == 1 else _term(1, side)
        for side in (left, right)
    )
    return [_term(a.coefficient * b.coefficient, *a.factors, *b.factors)]


def _collected(summands: Iterable[Term]) -> Any:
    """The simplest value that is the sum of these terms."""
    alike: dict[Hashable, Term] = {}
    for term in summands:
        if earlier := alike.get(term.monomial):
            term = earlier._replace(coefficient=earlier.coefficient + term.coefficient)
        alike[term.monomial] = term
    match terms := [term for term in alike.values() if term.coefficient]:
        case [] | [Term(factors=())]:
            return sum(term.coefficient for term in terms)
        case [Term(1, (factor,))]:
            return factor
    total = Polynomial(terms)
    # Each addition copies the terms, so a long sum would take quadratic time.
    return Unknown(total) if len(terms) > _MOST_TERMS else total.bounded()
