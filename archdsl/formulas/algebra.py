"""Turn the compiler's symbolic values into SymPy polynomials.

What is no polynomial, such as a floor or a condition, becomes an `Atom`. SymPy collects terms around
it and never looks inside, so it keeps the exact meaning that Python gives it.
"""

import builtins
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import sympy
from sympy import Expr

from archdsl.lower.rounds import Recurrence, RecurringSize
from archdsl.lower.steps import LoopStep
from archdsl.symbols import (
    Conditional,
    Operation,
    Polynomial,
    Sym,
    Unwritable,
    Variable,
    operands_of,
)

Bound = Mapping[Variable, Expr]
"""What the variables of the loops around a value stand for."""

CHOICE, NUMBER = "choice", "number"
_RELATIONS = {
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
    operator.lt: sympy.Lt,
    operator.le: sympy.Le,
    operator.gt: sympy.Gt,
    operator.ge: sympy.Ge,
}
_LOGIC = operator.and_, operator.or_, operator.not_
_ROUNDINGS = round, int, math.floor, math.ceil
_OTHERS = (
    *(
        operator.add,
        operator.sub,
        operator.mul,
        operator.truediv,
        operator.mod,
        operator.neg,
    ),
    *(operator.floordiv, operator.pow, min, max, abs, math.sqrt, math.log, math.exp),
)


class Atom(sympy.Dummy):  # type: ignore[misc]
    """What SymPy is not to look into: `function(*operands) + offset`.

    A condition is 1 where it holds, or else 0.
    """

    function: Any
    operands: tuple[Any, ...]
    offset: int
    variables: frozenset[Expr]


def variables_of(value: Any) -> frozenset[Expr]:
    symbols = getattr(value, "free_symbols", ())
    return frozenset().union(
        *(x.variables if isinstance(x, Atom) else {x} for x in symbols)
    )


class Algebra:
    """Every variable is taken to be above 0."""

    def __init__(self) -> None:
        self._atoms: dict[Hashable, Atom] = {}
        self._known: dict[Hashable, Expr] = {}

    def of(self, value: Any, bound: Bound) -> Expr:
        """A staged value as a SymPy expression. Raises `Unwritable` if the value has no formula."""
        if isinstance(value, int):
            return sympy.Integer(int(value))
        if isinstance(value, float):
            return self._atom(NUMBER, value, is_whole=False, positive=value > 0 or None)
        if not isinstance(value, Sym):
            raise Unwritable(
                value, reason="depends on a list in a way that has no formula"
            )
        key = value.key, *bound.items()
        if key not in self._known:
            self._known[key] = self._converted(value, bound)
        return self._known[key]

    def _converted(self, value: Sym, bound: Bound) -> Expr:
        match value:
            case Variable() if value in bound:
                return bound[value]
            case Variable(origin=sympy.Symbol() as symbol):
                return symbol
            case RecurringSize():
                return self._recurring(
                    value.recurrence, self.of(value.rounds, bound), bound
                )
            case Operation(function=builtins.len, operands=(items,)) if (
                len(ends := operands_of(items, range)) == 2
            ):
                return self._applied(
                    max, [self.of(ends[1] - ends[0], bound), sympy.Integer(0)], True
                )
            case Polynomial():
                terms = (
                    sympy.Mul(
                        term.coefficient, *(self.of(x, bound) for x in term.factors)
                    )
                    for term in value.terms
                )
                return self._as_size(sympy.expand(sympy.Add(*terms)))
            case Conditional():
                then, otherwise = (
                    partial(self.of, each, bound) for each in value.operands[1:]
                )
                return self._chosen(
                    self.of(value.condition, bound),
                    then,
                    otherwise,
                    value.kind is not float,
                )
            case Operation() if value.function in (
                *_RELATIONS,
                *_LOGIC,
                *_ROUNDINGS,
                *_OTHERS,
            ):
                operands = [self.of(each, bound) for each in value.operands]
                return self._applied(value.function, operands, value.kind is not float)
        raise Unwritable(value, reason="changes its sizes in a way that has no formula")

    def _chosen(
        self,
        holds: Expr,
        if_true: Callable[[], Expr],
        if_false: Callable[[], Expr],
        is_whole: bool = True,
    ) -> Expr:
        if holds.is_Integer:
            return if_true() if holds else if_false()
        first, second = if_true(), if_false()
        if first == second:
            return first
        is_positive = first.is_positive and second.is_positive
        return self._atom(
            CHOICE,
            holds,
            first,
            second,
            is_whole=is_whole,
            positive=is_positive or None,
        )

    def in_round(
        self, loop: Recurrence | LoopStep, number: Expr, bound: Bound
    ) -> Bound:
        """`bound`, with the variables of a loop as they are in the round of this number, from 0."""
        inner = {**bound, loop.counter.variable: number + loop.counter.start}
        if loop.items is None:
            return inner
        if len(ends := operands_of(loop.items, range)) not in (1, 2):
            raise Unwritable(loop.items, reason="runs over a list that has no formula")
        return inner | {
            loop.target: number + (self.of(ends[0], bound) if ends[1:] else 0)
        }

    def _recurring(self, size: Recurrence, rounds: Expr, bound: Bound) -> Expr:
        """The closed form of a size that changes from round to round.

        It knows a size that each round sets, scales or adds to, or that only the first changes.
        """
        first, old = (
            self.of(size.first, bound),
            sympy.Dummy(integer=True, positive=True),
        )

        def after(number: Expr, before: Expr = old) -> Expr:
            return self.of(
                size.new, {**self.in_round(size, number, bound), size.old: before}
            )

        number = sympy.Dummy(integer=True, nonnegative=True)
        new, is_first = (
            after(number),
            self._applied(operator.eq, [rounds, sympy.Integer(0)], True),
        )
        if old not in variables_of(new):
            return self._chosen(is_first, lambda: first, lambda: after(rounds - 1))
        if after(number + 1) == old:
            return self._chosen(
                is_first, lambda: first, lambda: after(sympy.Integer(0), first)
            )
        factor = new.coeff(old)
        added = variables_of(rest := sympy.expand(new - factor * old))
        if factor == 1 and old not in added:
            return first + self.total(
                lambda each: sympy.expand(after(each) - old), rounds
            )
        if factor.is_Integer and factor > 1 and not added & {old, number}:
            return sympy.expand(
                factor**rounds * first + rest * (factor**rounds - 1) / (factor - 1)
            )
        raise Unwritable(
            reason="changes its sizes from round to round in a way that has no formula"
        )

    def _applied(self, function: Any, operands: list[Expr], is_whole: bool) -> Expr:
        are_whole = all(x.is_integer for x in operands)
        if (
            are_whole
            and is_whole
            and all(x.is_Integer for x in operands)
            and 0 not in operands[1:]
        ):
            return sympy.Integer(int(function(*map(int, operands))))
        if function in _RELATIONS:
            holds = _RELATIONS[function](sympy.expand(operands[0] - operands[1]), 0)
            if holds in (sympy.true, sympy.false):
                return sympy.Integer(bool(holds))
        elif function in _ROUNDINGS and are_whole:
            return operands[0]
        elif function is operator.floordiv and are_whole:
            return self._quotient(*operands)
        elif function is operator.pow and are_whole and operands[1].is_nonnegative:
            if operands[0].is_Integer or (operands[1].is_Integer and operands[1] <= 8):
                return sympy.expand(operands[0] ** operands[1])
        elif function in (min, max) and are_whole and len(operands) == 2:
            gap = sympy.expand(operands[0] - operands[1])
            if gap.is_nonnegative or gap.is_nonpositive:
                return operands[bool(gap.is_nonnegative) == (function is min)]
        stays_positive = function in (
            math.ceil,
            operator.mul,
            operator.truediv,
            min,
            max,
        )
        is_positive = stays_positive and all(x.is_positive for x in operands)
        return self._atom(
            function, *operands, is_whole=is_whole, positive=is_positive or None
        )

    def _quotient(self, top: Expr, bottom: Expr) -> Expr:
        exact = sympy.expand(top / bottom)
        if exact.is_integer:
            return exact
        rest, inner = top.as_coeff_Add()
        if _is_quotient(inner) and bottom.is_Integer and bottom > 0:
            # (a // m + c) // n is (a + c·m) // (m·n).
            first, divisor = inner.operands
            top, bottom = first + (inner.offset + rest) * divisor, divisor * bottom
        return self._atom(operator.floordiv, top, bottom)

    def _as_size(self, value: Expr) -> Expr:
        """A value as the formula of a size.

        `a // 4 + 1` is kept whole, so that its square is not multiplied out.
        """
        times, size = value.primitive()
        offset, atom = size.as_coeff_Add()
        if not (offset and _is_quotient(atom)):
            return value
        return times * self._atom(
            operator.floordiv, *atom.operands, offset=int(atom.offset + offset)
        )

    def _atom(
        self,
        function: Any,
        *operands: Any,
        offset: int = 0,
        is_whole: bool = True,
        positive: bool | None = None,
    ) -> Atom:
        key: Hashable = function, operands
        if function is operator.floordiv:
            key = (
                function,
                sympy.expand(operands[0] + offset * operands[1]),
                operands[1],
            )
        if key not in self._atoms:
            atom = self._atoms[key] = Atom(
                integer=is_whole or None, real=True, positive=positive
            )
            atom.function, atom.operands, atom.offset = function, operands, offset
            atom.variables = frozenset().union(*map(variables_of, operands))
        return self._atoms[key]

    def total(self, cost_of_round: Callable[[Expr], Expr], rounds: Expr) -> Expr:
        """The sum of a function's values from 0 to `rounds` - 1. The first may follow its own rule."""
        number = sympy.Dummy(integer=True, nonnegative=True)
        if (whole := _closed(cost_of_round(number), number, rounds)) is not None:
            return whole
        later = _closed(cost_of_round(number + 1), number, rounds - 1)
        if later is None:
            raise Unwritable(reason="has rounds whose costs do not add up to a formula")
        whole = cost_of_round(sympy.Integer(0)) + later
        return sympy.expand(
            whole * self._applied(operator.gt, [rounds, sympy.Integer(0)], True)
        )


def _is_quotient(value: Expr) -> bool:
    is_division = isinstance(value, Atom) and value.function is operator.floordiv
    return bool(
        is_division
        and value.operands[0].is_integer
        and value.operands[1].is_Integer
        and value.operands[1] > 0
    )


def _closed(term: Expr, number: Expr, rounds: Expr) -> Expr | None:
    if any(number in x.variables for x in term.atoms(Atom)):
        return None
    count, parts = sympy.Dummy(integer=True, positive=True), []
    for factor, rest in sympy.collect(
        sympy.expand(term), number, evaluate=False
    ).items():
        for each in (
            sympy.Add.make_args(rest * factor) if rest.has(number) else [rest * factor]
        ):
            fixed, varying = each.as_independent(number, as_Add=False)
            closed = (
                count
                if varying == 1
                else sympy.summation(varying, (number, 0, count - 1))
            )
            if closed.has(sympy.Sum, sympy.Piecewise):
                return None
            parts.append(fixed * closed.xreplace({count: rounds}))
    return sympy.expand(sympy.Add(*parts))
