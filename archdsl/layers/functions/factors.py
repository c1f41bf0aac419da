"""Products and exact quotients of sizes, cancelled so that `heads * (cin // heads)` is `cin` again."""

import operator
from collections.abc import Iterable
from math import gcd, prod
from typing import Any

from archdsl.symbols import Operation, Polynomial, Sym, known, same


class Quotient(Operation):
    """`a // b`, where the net cannot run unless `b` divides `a`."""

    def __init__(self, dividend: Any, divisor: Any) -> None:
        super().__init__(operator.floordiv, (dividend, divisor), int)


def product(sizes: Iterable[Any]) -> Any:
    return quotient(prod(sizes), 1)


def quotient(dividend: Any, divisor: Any) -> Any:
    if known(dividend, divisor):
        return dividend // divisor
    (top, under_top), (bottom, under_bottom) = map(_fraction, (dividend, divisor))
    above, below = top + under_bottom, bottom + under_top
    whole_above, whole_below = (prod(filter(known, each)) for each in (above, below))
    above, below = ([f for f in each if not known(f)] for each in (above, below))
    for factor in list(below):
        if any(same(factor, other) for other in above):
            above, below = _without(above, factor), _without(below, factor)
    common = gcd(whole_above, whole_below)
    dividend = prod(above, start=whole_above // common)
    divisor = prod(below, start=whole_below // common)
    return dividend if same(divisor, 1) else Quotient(dividend, divisor).bounded()


def _fraction(value: Any) -> tuple[list[Any], list[Any]]:
    """The factors above and below the line."""
    if isinstance(value, Quotient):
        (top, under_top), (bottom, under_bottom) = map(_fraction, value.operands)
        return top + under_bottom, bottom + under_top
    if not (isinstance(value, Polynomial) and len(value.terms) == 1):
        return [value], []
    above, below = [value.terms[0].coefficient], []
    for top, bottom in map(_fraction, value.terms[0].factors):
        above += top
        below += bottom
    return above, below


def _without(factors: list[Sym], factor: Sym) -> list[Sym]:
    first = next(at for at, other in enumerate(factors) if same(factor, other))
    return factors[:first] + factors[first + 1 :]
