"""Values that are not known yet.

The code generator runs the compiler with a `Sym` in place of each parameter, so that
the same size rules that give the checker `256` give it `4 * c`. The checker uses an
opaque `Sym` for a size lost to an earlier error.

A `Sym` can be computed with, but never decided on: `bool(sym)` raises `Undecided`. Code
written for plain numbers therefore gives the right expression or stops, and never
takes a wrong branch.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from enum import IntEnum
from functools import reduce
from itertools import product
from typing import Any, NoReturn

Kind = type | tuple["Kind", ...]
"""The type of a `Sym`: `int`, `float`, `bool`, a class of layer, or a row of kinds."""

_LARGEST_EXPRESSION = 400
_MOST_TERMS = 16


class Binds(IntEnum):
    """Python's precedence, loosest first."""

    CHOICE = 1
    OR = 2
    AND = 3
    NOT = 4
    COMPARISON = 5
    SUM = 6
    PRODUCT = 7
    SIGN = 8
    POWER = 9
    INDEX = 10
    CALL = 11


class Undecided(Exception):
    """The actual value of something that depends on `variables` is needed."""

    def __init__(self, *values: object) -> None:
        super().__init__()
        self.variables = variables_of(values)


def _method(symbol: str, reflected: bool = False) -> Callable[["Sym", Any], Any]:
    if reflected:
        return lambda self, other: _combine(symbol, other, self)
    return lambda self, other: _combine(symbol, self, other)


class Sym:
    """A Python expression: `form` with `operands` in its braces, or opaque without one."""

    __slots__ = (
        "binds",
        "form",
        "key",
        "kind",
        "operands",
        "size",
        "terms",
        "variables",
    )

    def __init__(
        self,
        form: str | None,
        operands: tuple[Any, ...] = (),
        kind: Kind = int,
        binds: Binds = Binds.CALL,
    ) -> None:
        self.size: int = 1 + sum(
            item.size for item in operands if isinstance(item, Sym)
        )
        self.variables = variables_of(operands)
        if form is None or self.size > _LARGEST_EXPRESSION:
            form, operands, self.size = None, (), 1
        self.form, self.operands, self.kind, self.binds = form, operands, kind, binds
        self.key: Hashable = (form, key_of(operands)) if form else object()
        self.terms: dict[Hashable, tuple[Any, int]] | None = None

    __add__, __radd__ = _method("+"), _method("+", reflected=True)
    __sub__, __rsub__ = _method("-"), _method("-", reflected=True)
    __mul__, __rmul__ = _method("*"), _method("*", reflected=True)
    __truediv__, __rtruediv__ = _method("/"), _method("/", reflected=True)
    __floordiv__, __rfloordiv__ = _method("//"), _method("//", reflected=True)
    __mod__, __rmod__ = _method("%"), _method("%", reflected=True)
    __pow__, __rpow__ = _method("**"), _method("**", reflected=True)
    __lt__, __le__ = _method("<"), _method("<=")
    __gt__, __ge__ = _method(">"), _method(">=")

    def __eq__(self, other: object) -> Any:
        return _combine("==", self, other)

    def __ne__(self, other: object) -> Any:
        return _combine("!=", self, other)

    def __neg__(self) -> Any:
        return self * -1 if self.kind is int else Sym("-{}", (self,), float, Binds.SIGN)

    def __hash__(self) -> int:
        return hash(self.key)

    def __bool__(self) -> NoReturn:
        raise Undecided(self)

    __index__ = __float__ = __iter__ = __len__ = __bool__

    def __format__(self, _: str) -> str:
        return "?"

    def __repr__(self) -> str:
        return "?"


class Variable(Sym):
    """A name in generated code. Fixing its `origin` gives it an actual value."""

    __slots__ = ("is_counter", "name", "origin", "value")

    def __init__(
        self, name: str, kind: Kind = int, origin: Hashable = None, value: Any = None
    ) -> None:
        super().__init__(None, kind=kind)
        self.name, self.origin, self.value = name, origin, value
        self.variables = variables_of(value) | {self}
        self.is_counter = False
        """Whether it counts the rounds of a loop from 0."""


def opaque(*depends_on: object) -> Any:
    """An integer with no expression."""
    return Sym(None, depends_on)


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
    """Equal for values that are written alike; `1`, `1.0` and `true` all differ."""
    if type(value) is int:
        return value
    if isinstance(value, tuple):
        return type(value), *map(key_of, value)
    return getattr(value, "key", None) or (type(value), value)


def same(first: object, second: object) -> bool:
    return key_of(first) == key_of(second)


def kind_of(value: object) -> Kind | None:
    """None for a value that generated code cannot hold in a variable."""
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
    if first is second or bool not in (first, second):
        if {first, second} == {int, float}:
            return float
        return (
            first
            if issubclass(second, first)
            else second
            if issubclass(first, second)
            else None
        )
    return None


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
    if not isinstance(condition, Sym):
        return if_true if condition else if_false
    if_true, if_false = (
        given(if_true, condition, True),
        given(if_false, condition, False),
    )
    if same(if_true, if_false):
        return if_true
    if condition.form in ("{} == {}", "{} != {}"):
        # `t * c if t != 1 else c` is `t * c`.
        special, general = (
            (if_true, if_false) if "==" in condition.form else (if_false, if_true)
        )
        left, right = condition.operands
        if same(_replaced(general, left, right), _replaced(special, left, right)):
            return general
    if if_true is True and if_false is False:
        return condition
    kind = common_kind(kind_of(if_true), kind_of(if_false))
    if kind is None:
        raise Undecided(condition)
    return Sym("{} if {} else {}", (if_true, condition, if_false), kind, Binds.CHOICE)


def given(value: Any, condition: Sym, holds: bool) -> Any:
    """A value where a condition is known to hold, or not to."""
    if (
        isinstance(value, Sym)
        and value.binds is Binds.CHOICE
        and value.form
        and same(value.operands[1], condition)
    ):
        return value.operands[0 if holds else 2]
    return value


def _replaced(value: Any, old: Any, new: Any) -> Any:
    """An integer sum or product with an equal value in place of `old`."""
    if not kind_of(value) is kind_of(old) is kind_of(new) is int or not isinstance(
        value, Sym
    ):
        return value
    if same(value, old):
        return new
    operation = {
        "{} + {}": operator.add,
        "{} - {}": operator.sub,
        "{} * {}": operator.mul,
    }.get(value.form or "")
    return (
        operation(*(_replaced(each, old, new) for each in value.operands))
        if operation
        else value
    )


def element(items: Any, index: Any) -> Any:
    if not isinstance(items, Sym) and not isinstance(index, Sym):
        return items[index]
    row = kind_of(items)
    exact = isinstance(row, tuple) and known(index) and -len(row) <= index < len(row)
    kind = row[index] if exact and isinstance(row, tuple) else element_kind(row)
    if kind is None:
        raise Undecided(items, index)
    return Sym("{}[{}]", (items, index), kind, Binds.INDEX)


def assume(total: Any, term: Sym, value: int) -> Any:
    """A sum, with one of its terms replaced by a number."""
    terms = _terms(total)
    return total + terms[term.key][1] * (value - term) if term.key in terms else total


COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _combine(symbol: str, left: Any, right: Any) -> Any:
    kinds = kind_of(left), kind_of(right)
    if symbol in COMPARISONS:
        if kinds == (int, int) and known(difference := left - right):
            return COMPARISONS[symbol](difference, 0)
        if symbol in ("==", "!=") and (None in kinds or same(left, right)):
            return same(left, right) == (symbol == "==")
        if all(isinstance(kind, tuple) for kind in kinds):
            left, right = _as_tuple(left), _as_tuple(right)
        return Sym(f"{{}} {symbol} {{}}", (left, right), bool, Binds.COMPARISON)
    if not all(kind in (int, float) for kind in kinds):
        raise Undecided(left, right)
    if (
        kinds == (int, int)
        and (simpler := _simplified(symbol, left, right)) is not None
    ):
        return simpler
    whole = kinds == (int, int) and symbol != "/"
    if symbol == "**" and not _is_never_negative(right):
        whole = False
    binds = {"+": Binds.SUM, "-": Binds.SUM, "**": Binds.POWER}.get(
        symbol, Binds.PRODUCT
    )
    return Sym(f"{{}} {symbol} {{}}", (left, right), int if whole else float, binds)


def _as_tuple(items: Any) -> Any:
    """A caller may pass a list, which in Python equals no tuple."""
    if isinstance(items, tuple):
        return tuple(map(_as_tuple, items))
    if not isinstance(items, Sym) or not isinstance(items.kind, tuple):
        return items
    if any(isinstance(kind, tuple) for kind in items.kind):
        raise Undecided(items)
    return Sym("tuple({})", (items,), items.kind)


def _is_never_negative(value: Any) -> bool:
    return all(
        factor >= 0
        and (known(term) or (isinstance(term, Variable) and term.is_counter))
        for term, factor in _terms(value).values()
    )


def _simplified(symbol: str, left: Any, right: Any) -> Any:
    """Keep integers as sums of multiples, so that `(h + 2 - 3) // 1 + 1` is `h` again."""
    if symbol in ("+", "-"):
        terms = _terms(left)
        for key, (term, factor) in _terms(right).items():
            factor *= 1 if symbol == "+" else -1
            terms[key] = term, terms.get(key, (term, 0))[1] + factor
        return _sum(terms)
    if symbol == "*" and (known(left) or known(right)):
        scale, total = (left, right) if known(left) else (right, left)
        return _sum({key: (t, f * scale) for key, (t, f) in _terms(total).items()})
    if symbol == "//" and known(right) and right > 0:
        terms = _terms(left)
        if all(factor % right == 0 for _, factor in terms.values()):
            return _sum({key: (t, f // right) for key, (t, f) in terms.items()})
    return None


def _terms(value: Any) -> dict[Hashable, tuple[Any, int]]:
    """Each term of a sum with its factor. The constant is the term `1`."""
    if not isinstance(value, Sym):
        return {1: (1, value)}
    return dict(value.terms or {value.key: (value, 1)})


def _sum(terms: dict[Hashable, tuple[Any, int]]) -> Any:
    terms = {key: term for key, term in terms.items() if term[1]}
    if all(known(term) for term, _ in terms.values()):
        return sum(factor for _, factor in terms.values())
    if len(terms) > _MOST_TERMS:
        # Each addition writes the sum anew, so a long one would take quadratic time.
        return opaque(*(term for term, _ in terms.values()))
    total, *rest = _summands(terms)
    for sign, summand in zip(rest[::2], rest[1::2]):
        total = Sym(f"{{}} {sign} {{}}", (total, summand), int, Binds.SUM)
    if len(terms) > 1 or total.key not in terms:
        total.terms = terms
    return total


def _summands(terms: dict[Hashable, tuple[Any, int]]) -> Iterator[Any]:
    """The terms with signs between them, in the order that a person would write them."""
    ordered = sorted(terms.values(), key=lambda term: (term[1] < 0, known(term[0])))
    for position, (term, factor) in enumerate(ordered):
        if position:
            yield "-" if factor < 0 else "+"
            factor = abs(factor)
        if known(term) or factor == 1:
            yield factor if known(term) else term
        else:
            yield Sym("{} * {}", (factor, term), int, Binds.PRODUCT)
