"""Write a polynomial as Python, as plain text or as LaTeX."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from keyword import iskeyword
from typing import Any, NamedTuple

import sympy
from sympy import Expr

from archdsl.analysis.formats import latex_text
from archdsl.formulas.algebra import CHOICE, NUMBER, Atom, variables_of

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.and_: "and",
    operator.or_: "or",
}
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class Notation(NamedTuple):
    times: str
    power: Callable[[str, str], str]
    number: Callable[[int], str]
    name: Callable[[str], str]
    fraction: str = "({}) // {}"
    choice: str = "{1} if {0} else {2}"
    spellings: Mapping[Any, str] = {}
    """Templates for the functions that it writes in its own way."""

    def write(self, value: Expr) -> str:
        """A formula as text, with the terms of the highest degree first."""
        if isinstance(value, Atom):
            return self._atom(value)
        terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(value)]
        divisor = math.lcm(*(int(coefficient.q) for coefficient, _ in terms))
        written = sorted(
            (-_degree(factors), self._product(factors), int(coefficient * divisor))
            for coefficient, factors in terms
        )
        text = ""
        for _, product, coefficient in written:
            parts = [self.number(abs(coefficient))] * (
                abs(coefficient) != 1 or not product
            )
            text += (" - " if coefficient < 0 else " + ") + self.times.join(
                [*parts, *filter(None, [product])]
            )
        text = text.removeprefix(" + ") if text[1] == "+" else f"-{text[3:]}"
        return text if divisor == 1 else self.fraction.format(text, divisor)

    def _product(self, factors: Expr) -> str:
        written = []
        for factor in sympy.Mul.make_args(factors) if factors != 1 else ():
            base, exponent = factor.as_base_exp()
            text = self._operand(base)
            written.append(
                text if exponent == 1 else self.power(text, self._operand(exponent))
            )
        return self.times.join(sorted(written, key=lambda each: (each[0] == "(", each)))

    def _operand(self, value: Expr) -> str:
        if isinstance(value, Atom):
            template = self.spellings.get(value.function)
            is_call = value.function not in (
                *_INFIX,
                CHOICE,
                operator.not_,
                operator.neg,
            )
            is_closed = is_call or (template and template.endswith(("rfloor", "}")))
            text = self._atom(value)
            return (
                text
                if is_closed and not value.offset and text[0] != "-"
                else f"({text})"
            )
        if value.is_Symbol:
            return self.name(value.name)
        return (
            self.number(int(value))
            if value.is_Integer and value >= 0
            else f"({self.write(value)})"
        )

    def _atom(self, atom: Atom) -> str:
        function = atom.function
        if function == NUMBER:
            return repr(atom.operands[0])
        bare = [self.write(each) for each in atom.operands]
        closed = [self._operand(each) for each in atom.operands]
        if function == CHOICE:
            text = self.choice.format(*closed)
        elif function in self.spellings:
            text = self.spellings[function].format(*closed, bare=bare)
        elif function in _INFIX:
            text = f" {_INFIX[function]} ".join(closed)
        elif function in (operator.not_, operator.neg):
            text = ("not " if function is operator.not_ else "-") + closed[0]
        else:
            text = f"{self.name(function.__name__)}({', '.join(bare)})"
        return (
            f"{text} {'+' if atom.offset > 0 else '-'} {abs(atom.offset)}"
            if atom.offset
            else text
        )


def _degree(factors: Expr) -> int:
    powers = (each.as_base_exp() for each in sympy.Mul.make_args(factors))
    return sum(
        int(exponent) * len(variables_of(base)) if exponent.is_Integer else 100
        for base, exponent in powers
    )


def _raised(base: str, exponent: str) -> str:
    return (
        base + exponent.translate(_SUPERSCRIPTS)
        if exponent.isdigit()
        else f"{base}^{exponent}"
    )


PYTHON = Notation("*", "{}**{}".format, str, lambda name: name + "_" * iskeyword(name))
TEXT = Notation(
    "·", _raised, "{:,}".format, str, "({}) / {}", spellings={operator.mul: "{}·{}"}
)
LATEX = Notation(
    r" \cdot ",
    "{}^{{{}}}".format,
    lambda number: f"{number:,}".replace(",", "{,}"),
    lambda name: (
        name if re.fullmatch("[A-Za-z]", name) else rf"\textit{{{latex_text(name)}}}"
    ),
    r"\frac{{{}}}{{{}}}",
    r"{1} \textrm{{ if }} {0} \textrm{{ else }} {2}",
    {
        operator.floordiv: r"\left\lfloor \frac{{{bare[0]}}}{{{bare[1]}}} \right\rfloor",
        operator.truediv: r"\frac{{{bare[0]}}}{{{bare[1]}}}",
        operator.mul: r"{} \cdot {}",
        operator.mod: r"{} \bmod {}",
        operator.pow: "{}^{{{bare[1]}}}",
        operator.eq: "{} = {}",
        operator.ne: r"{} \ne {}",
        operator.le: r"{} \le {}",
        operator.ge: r"{} \ge {}",
        operator.and_: r"{} \land {}",
        operator.or_: r"{} \lor {}",
        operator.not_: r"\lnot {}",
        math.floor: r"\lfloor {bare[0]} \rfloor",
        math.ceil: r"\lceil {bare[0]} \rceil",
    },
)
