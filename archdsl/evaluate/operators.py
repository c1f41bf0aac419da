"""Arithmetic, lists and comparisons. Repeating layers is the evaluator's job."""

import math
import operator
from collections.abc import Callable
from itertools import chain, permutations
from typing import Any

from archdsl import limits
from archdsl.diagnostics import Fault, Fix, Span
from archdsl.evaluate import plan, values
from archdsl.evaluate.values import (
    Crossed,
    ForList,
    describe,
    is_layers,
    is_list,
    is_number,
)
from archdsl.layers.functions.indexing import Range
from archdsl.symbols import (
    Sym,
    Unwritable,
    apply,
    element,
    element_kind,
    kind_of,
    known,
    operands_of,
)
from archdsl.syntax import tree

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "^": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FOR_LAYERS = {
    "+": "to sum two branches write Add(A, B), for a skip Res(A), and to run one after the other A → B",
    "-": "to run one after the other write A → B; to subtract two branches, Sub(A, B)",
    "*": "to repeat write A^n; to scale by a number, A → Affine(n); to multiply branches, Mul(A, B)",
    "×": "to repeat write A^n; to multiply two branches, Mul(A, B)",
    "/": "to scale by a number write A → Affine(1 / n)",
}


def binary(node: tree.BinaryExpr, left: Any, right: Any) -> Any:
    symbol, span = node.operator
    if symbol == "×":
        if values.is_size(left) and values.is_size(right):
            return Crossed((left, right))
        if isinstance(left, Crossed) and values.is_size(right):
            return Crossed((*left, right))
    elif symbol != "@" and is_number(left) and is_number(right):
        return _arithmetic(symbol, left, right, node.span)
    elif symbol == "+" and _is_plain_list(left) and _is_plain_list(right):
        return _joined(left, right, node.span)
    elif symbol == "*" and _is_plain_list(left) and is_number(right):
        return _multiplied(left, right, node.right.span, node.span)
    elif symbol == "*" and _is_plain_list(right) and is_number(left):
        return _multiplied(right, left, node.left.span, node.span)

    if is_layers(left) or is_layers(right):
        values.require_decided(left)
        values.require_decided(right)
        advice = _FOR_LAYERS.get(symbol, "repeat with A^n, and join with A → B")
        between = Span(span.source, node.left.span.end, node.right.span.start)
        arrow = between.text.replace("-", "→") if " " in between.text else " → "
        may_be_arrow = symbol == "-" and is_layers(left) and is_layers(right)
        raise Fault(
            "layer-arithmetic",
            f"`{symbol}` does not apply to layers",
            span,
            help=advice,
            fixes=[Fix.replacing(between, arrow, "write →")] if may_be_arrow else [],
        )
    help = None
    if symbol == "@":
        help = "@ multiplies tensors; write a shape with its channels first, as in 96×55×55"
    elif Crossed in (type(left), type(right)):
        help = "put the arithmetic in parentheses: 3×(2 * h)×w"
    raise Fault(
        "type",
        f"`{symbol}` cannot combine {describe(left)} and {describe(right)}",
        span,
        help=help,
    )


def _is_plain_list(value: Any) -> bool:
    return is_list(value) and not isinstance(value, Crossed) and not is_layers(value)


def _arithmetic(symbol: str, left: Any, right: Any, span: Span) -> Any:
    if not known(left, right):
        if symbol in ("/", "//", "%") and known(right) and right == 0:
            raise Fault("arithmetic", f"`{span.brief}` divides by zero", span)
        return OPERATIONS[symbol](left, right)
    if symbol == "^" and abs(left) not in (0, 1) and right * math.log2(abs(left)) > 64:
        raise _too_large(span)
    try:
        result = OPERATIONS[symbol](left, right)
    except ZeroDivisionError:
        raise Fault("arithmetic", f"`{span.brief}` divides by zero", span) from None
    if isinstance(result, complex):
        raise Fault("arithmetic", f"`{span.brief}` is not a real number", span)
    if math.isnan(result):
        raise Fault("arithmetic", f"`{span.brief}` has no value", span)
    if abs(result) > limits.NUMBER and math.inf not in (abs(left), abs(right)):
        raise _too_large(span)
    return result


def _too_large(span: Span) -> Fault:
    return limits.exceeded(f"`{span.brief}` is too large", limits.NUMBER, span)


def check_length(length: int, span: Span) -> None:
    if length > limits.LIST_LENGTH:
        raise limits.exceeded("this list is too long", limits.LIST_LENGTH, span)


def _any_length(*lists: Any) -> tuple[Any]:
    """The kind of a list made from the items of these."""
    rows: list[Any] = [kind_of(items) for items in lists]
    kind = None if None in rows else element_kind(tuple(chain.from_iterable(rows)))
    if kind is None:
        raise Unwritable(lists, reason="makes a list of mixed types")
    return (kind,)


def _joined(left: Any, right: Any, span: Span) -> Any:
    if isinstance(left, Sym) or isinstance(right, Sym):
        return apply(operator.add, left, right, kind=_any_length(left, right))
    check_length(len(left) + len(right), span)
    return left + right


def _multiplied(items: Any, count: Any, count_span: Span, span: Span) -> Any:
    count = values.integer(count, "the count", count_span)
    if isinstance(items, Sym) or isinstance(count, Sym):
        return apply(operator.mul, items, count, kind=_any_length(items))
    check_length(len(items) * count, span)
    return items * count


def compare(symbol: tree.Word, left: Any, right: Any) -> Any:
    if symbol.text in ("==", "!="):
        values.require_decided(left)
        values.require_decided(right)
        if left is None or right is None:
            return (left is right) == (symbol.text == "==")
        if not _has_layers(left) and not _has_layers(right):
            return OPERATIONS[symbol.text](left, right)
    elif is_number(left) and is_number(right):
        return OPERATIONS[symbol.text](left, right)
    help = (
        "to run one after the other write A → B"
        if is_layers(left) and symbol.text == ">"
        else None
    )
    message = f"`{symbol.text}` cannot compare {describe(left)} and {describe(right)}"
    raise Fault("type", message, symbol.span, help=help)


def _has_layers(value: Any) -> bool:
    return (
        any(map(_has_layers, value)) if isinstance(value, tuple) else is_layers(value)
    )


def logical(symbol: str, left: Any, right: Any) -> Any:
    """`and` or `or`, when the left side alone has not settled it."""
    if not isinstance(left, Sym):
        return right
    if not isinstance(right, Sym):
        return left if right == (symbol == "and") else right
    function = operator.and_ if symbol == "and" else operator.or_
    return apply(function, left, right, kind=bool)


def negated(condition: Any) -> Any:
    if not isinstance(condition, Sym):
        return not condition
    if negation := operands_of(condition, operator.not_):
        return negation[0]
    for one, other in permutations((operator.eq, operator.ne)):
        if sides := operands_of(condition, one):
            return apply(other, *sides, kind=bool)
    return apply(operator.not_, condition, kind=bool)


def index(node: tree.IndexExpr, items: Any, position: Any) -> Any:
    """An item or a slice of a list."""
    if isinstance(items, plan.Call):
        help = "arguments go in round brackets, and a shape needs a → before it"
        raise values.wrong_type(
            "what is indexed", "a list", items, node.items.span, help
        )
    values.items(items, "what is indexed", node.items.span)
    first, *others = node.subscripts
    if others or position is Ellipsis:
        message = f"`{node.items.span.brief}` is a list, which takes one index"
        raise Fault("index", message, node.span, help="for nested lists write xs[i][j]")
    if isinstance(position, Range):
        return _sliced(items, position, first.span)
    position = values.integer(position, "an index", first.span)
    if (
        isinstance(items, tuple)
        and known(position)
        and not -len(items) <= position < len(items)
    ):
        message = f"index {position} is outside `{node.items.span.brief}`, which has {len(items)} items"
        raise Fault("index", message, first.span, help="indices count from 0")
    return element(items, position)


def _sliced(items: Any, bounds: Range, span: Span) -> Any:
    if known(bounds.step) and bounds.step == 0:
        raise Fault("index", "the step of a slice cannot be 0", span)
    if isinstance(items, tuple) and known(bounds):
        return (ForList if isinstance(items, ForList) else tuple)(items[slice(*bounds)])
    part = apply(slice, *bounds, kind=slice)
    return apply(operator.getitem, items, part, kind=_any_length(items))
