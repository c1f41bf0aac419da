"""The built-in functions and constants. Given a symbolic argument, a function gives a symbolic result."""

import math
from collections.abc import Callable
from typing import Any

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.diagnostics.words import as_call, counted
from archdsl.evaluate import values
from archdsl.layers import Layout, Tensor
from archdsl.layers.arguments import PADDING_RULES, Init
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.layers.rearrange import WILDCARD
from archdsl.layers.registry import Entry
from archdsl.records import record
from archdsl.symbols import (
    Kind,
    Sym,
    Unwritable,
    apply,
    common_kind,
    element_kind,
    kind_of,
    known,
    operands_of,
)

Check = Callable[[Any, str, Span], Any]


def _number(value: Any, what: str, span: Span) -> Any:
    if not values.is_number(value):
        raise values.wrong_type(what, "a number", value, span)
    return value


def _numbers(value: Any, what: str, span: Span) -> Any:
    if not isinstance(values.items(value, what, span), Sym):
        for item in value:
            _number(item, f"each item in {what}", span)
    return value


def _number_or_numbers(value: Any, what: str, span: Span) -> Any:
    return (_numbers if values.is_list(value) else _number)(value, what, span)


def _size(value: Any, what: str, span: Span) -> Any:
    return values.size_in_shape(value, span)


@record
class Function:
    name: str
    compute: Callable[..., Any]
    checks: tuple[Check, ...]
    """One for each argument. The last also serves further ones, up to `most`."""
    least: int = 1
    most: int | None = None
    result: Callable[..., Kind | None] | None = None
    """The kind of the result from those of the arguments; None if `compute` takes a `Sym`."""
    keywords: tuple[str, ...] = ()

    @property
    def lazy(self) -> bool:
        """Whether Python's function gives an iterator."""
        return self.compute in (range, zip, enumerate, reversed)

    def checked(self, arguments: list[tuple[Any, Span]], span: Span) -> list[Any]:
        most = self.most or len(self.checks)
        if not self.least <= len(arguments) <= most:
            wanted = (
                f"{self.least} or more arguments"
                if self.most
                else f"{self.least} to {most} arguments"
                if most > self.least
                else counted(most, "argument")
            )
            raise Fault(
                "call",
                f"{self.name}() takes {wanted}, not {len(arguments)}",
                span,
                help=f"write {as_call(self.name, ', '.join(self.keywords))}"
                if self.keywords
                else None,
            )
        checks = self.checks + self.checks[-1:] * len(arguments)
        return [
            check(value, f"the argument of {self.name}()", at)
            for check, (value, at) in zip(checks, arguments)
        ]

    def __call__(self, arguments: list[tuple[Any, Span]], span: Span) -> Any:
        given = self.checked(arguments, span)
        if self.result and self._needs_code(given):
            call = self.symbolic(given)
            return apply(tuple, call, kind=call.kind) if self.lazy else call
        try:
            result = self.compute(*given)
            if isinstance(result, range) and result[limits.LIST_LENGTH :]:
                raise limits.exceeded("this list is too long", limits.LIST_LENGTH, span)
        except (ArithmeticError, TypeError, ValueError):
            shown = ", ".join(map(values.describe, given))
            raise Fault(
                "arithmetic", f"{self.name}({shown}) has no value", span
            ) from None
        return tuple(result) if self.lazy else result

    def _needs_code(self, given: list[Any]) -> bool:
        only_structure = self.lazy or self.compute in (len, sum)
        return (
            any(isinstance(value, Sym) for value in given)
            if only_structure
            else not known(*given)
        )

    def symbolic(self, given: list[Any]) -> Any:
        """The call as an expression. Even the rounding of an `int` stays: a caller may pass a fraction."""
        kinds = [kind_of(value) for value in given]
        kind = self.result(*kinds) if self.result and None not in kinds else None
        if kind is None or _has_gap(kind):
            raise Unwritable(*given)
        operands = given if self.compute in (len, reversed) else map(iterated, given)
        return apply(self.compute, *operands, kind=kind)


def _has_gap(kind: Any) -> bool:
    return kind is None or (isinstance(kind, tuple) and any(map(_has_gap, kind)))


def iterated(value: Any) -> Any:
    """A list as a `for` would take it: `range(n)` rather than `tuple(range(n))`."""
    return (operands_of(value, tuple) or [value])[0]


def _extreme(*kinds: Any) -> Kind | None:
    return element_kind(kinds if len(kinds) > 1 else kinds[0])  # type: ignore[no-any-return]


def _truncated_normal(std: Any) -> Init:
    if known(std) and std <= 0:
        raise ValueError
    return Init("trunc_normal", std)


_ANY = 1_000
_FUNCTIONS = [
    Function("range", range, (values.integer,) * 3, result=lambda *_: (int,)),
    Function("len", len, (values.items,), result=lambda _: int),
    Function(
        "zip",
        zip,
        (values.items,),
        most=_ANY,
        result=lambda *rows: (tuple(map(element_kind, rows)),),
    ),
    Function(
        "enumerate",
        enumerate,
        (values.items, values.integer),
        result=lambda row, *_: ((int, element_kind(row)),),
        keywords=("iterable", "start"),
    ),
    Function("reversed", reversed, (values.items,), result=lambda row: row[::-1]),
    Function(
        "sum", sum, (_numbers,), result=lambda row: common_kind(int, element_kind(row))
    ),
    Function("min", min, (_number_or_numbers,), most=_ANY, result=_extreme),
    Function("max", max, (_number_or_numbers,), most=_ANY, result=_extreme),
    Function("abs", abs, (_number,), result=lambda kind: kind),
    Function("round", round, (_number,), result=lambda _: int),
    Function("floor", math.floor, (_number,), result=lambda _: int),
    Function("ceil", math.ceil, (_number,), result=lambda _: int),
    Function("int", int, (_number,), result=lambda _: int),
    Function("sqrt", math.sqrt, (_number,), result=lambda _: float),
    *(
        Function(name, getattr(math, name), (_number,), result=lambda _: float)
        for name in ("exp", "sin", "cos", "erf")
    ),
    Function("log", math.log, (_number, _number), result=lambda *_: float),
    Function(
        "normal",
        lambda std: Init("normal", _deviation(std)),
        (_number,),
        keywords=("std",),
    ),
    Function("trunc_normal", _truncated_normal, (_number,), keywords=("std",)),
    Function(
        "Seq",
        lambda *sizes: Tensor(sizes, Layout.LAST),
        (_size,),
        least=2,
        most=_ANY,
        keywords=("length", "features"),
    ),
    Function("Map", lambda *sizes: Tensor(sizes), (_size,), most=_ANY),
    Function(
        "Ids",
        Tensor.ids,
        (_size,),
        most=_ANY,
        keywords=("length",),
    ),
]


def _deviation(std: Any) -> Any:
    if known(std) and std < 0:
        raise ValueError
    return std


@record
class Form:
    """A built-in whose call the evaluator reads itself."""

    name: str


BUILT_INS: dict[str, Any] = {
    **{name: Entry(layer) for name, layer in FUNCTIONS.items()},
    "pi": math.pi,
    "inf": math.inf,
    "true": True,
    "false": False,
    "none": None,
    "_": WILDCARD,
    **{rule: rule for rule in PADDING_RULES},
    **{
        name: Init(name)
        for name in ("kaiming", "xavier", "orthogonal", "zeros", "ones")
    },
    **{function.name: function for function in _FUNCTIONS},
    **{name: Form(name) for name in ("Inputs", "Outputs", "Reuse", "Each", "rounds")},
}
# In another letter case, the names of equations are left to layers: a plug-in may be called Mean.
_ONLY_AS_SPELLED = ("exp", "sin", "cos", "erf", "pi", "inf", "Map", "Each", "rounds")
BY_LOWER_NAME = {
    name.lower(): value
    for name, value in BUILT_INS.items()
    if not (isinstance(value, Entry) or name in _ONLY_AS_SPELLED)
}
