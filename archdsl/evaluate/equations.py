"""Operators and functions on tensors. Each gives a part of the plan, which wiring gives its sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from archdsl import limits
from archdsl.diagnostics import Fault, Fix, Span
from archdsl.diagnostics.words import counted, listed
from archdsl.evaluate import calls, plan, values
from archdsl.evaluate.calls import Given
from archdsl.evaluate.plan import Argument
from archdsl.layers import Layer
from archdsl.layers.functions import elementwise, indexing, reductions
from archdsl.layers.functions.axes import Several
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.products import MatMul, SwapLastAxes
from archdsl.layers.functions.sources import ListTensor
from archdsl.layers.registry import Entry
from archdsl.symbols import Sym, ValueNeeded, kind_of
from archdsl.syntax import tree

_LONGEST_FOLD = 32
_PAIRWISE = {reductions.Max: elementwise.Larger, reductions.Min: elementwise.Smaller}


def call_of(
    layer: type[Layer], span: Span, name: Span | None = None, **fields: Any
) -> plan.LayerCall:
    """A call that no name in the text stands for, as that of an operator."""
    arguments = {field: Argument(value, span) for field, value in fields.items()}
    return plan.LayerCall(
        span, name or span, arguments, Entry(layer), {}, plan.Legend()
    )


def is_equation(value: Any) -> bool:
    """Whether a tensor starts from `x`, an operator or a function, and not from a label."""
    match value:
        case plan.Chain(parts=(first, *_)) | plan.Labelled(part=first):
            return is_equation(first)
        case plan.Ref(label=label):
            return label.is_input or label.source is not None
        case plan.MergeCall(is_tensor=True):
            return any(map(is_equation, value.branches))
    return isinstance(value, plan.Apply)


def operand(value: Any, user: str, span: Span) -> plan.Part:
    """A tensor, or a list of numbers as one."""
    if isinstance(value, plan.Part) and value.is_tensor:
        return value
    if isinstance(value, Sym) and values.is_list(value):
        raise ValueNeeded(value)
    if values.is_list(value) and value and _holds_numbers(value):
        return plan.Apply(span, call_of(ListTensor, span, values=value), ())
    values.require_decided(value)
    if isinstance(value, plan.Part):
        layers = value.span.brief
        raise Fault(
            "layer-arithmetic",
            f"{user} needs a tensor, but `{layers}` is {values.describe(value)} without an input",
            value.span,
            help=f"say what goes into it, as in (x → {layers})",
        )
    raise values.wrong_type(f"what {user} works on", "a tensor", value, span)


def _holds_numbers(items: tuple[Any, ...]) -> bool:
    return all(
        _holds_numbers(item)
        if isinstance(item, tuple) and values.is_list(item)
        else kind_of(item) in (int, float, bool)
        for item in items
    )


def _pair(
    layer: type[Layer],
    name: Span,
    span: Span,
    pair: Any,
    *first: plan.Part,
    **fields: Any,
) -> plan.Apply:
    """A function of two values, each of which is a tensor or a number."""
    operands = list(first)
    for side, value in zip(("left", "right"), pair):
        if values.is_number(value):
            fields[side] = value
        elif kind_of(value) is bool:
            fields[side] = int(bool(value))
        else:
            operands.append(operand(value, f"`{name.brief}`", span))
    return plan.Apply(span, call_of(layer, span, name, **fields), tuple(operands))


def binary(operator: tree.Word, span: Span, left: Any, right: Any) -> plan.Apply:
    symbol, name = operator
    if symbol == "×":
        message = "`×` makes shapes and repeats layers, so it does not apply to tensors"
        help = "value by value, write *; for a matrix product, @"
        raise Fault("layer-arithmetic", message, name, help=help)
    if symbol == "@":
        operands = tuple(operand(side, "`@`", span) for side in (left, right))
        return plan.Apply(span, call_of(MatMul, span, name), operands)
    return _pair(elementwise.Operator, name, span, (left, right), symbol=symbol)


def comparison(operator: tree.Word, span: Span, left: Any, right: Any) -> Any:
    if operator.text in ("==", "!=") and (left is None or right is None):
        return operator.text == "!="
    return binary(operator, span, left, right)


def unary(node: tree.UnaryExpr, value: plan.Part) -> plan.Apply:
    layer = elementwise.Not if node.operator == "not" else elementwise.Negative
    return plan.Apply(node.span, call_of(layer, node.span), (value,))


def chosen(span: Span, condition: plan.Part, if_true: Any, if_false: Any) -> plan.Apply:
    return _pair(elementwise.Where, span, span, (if_true, if_false), condition)


def transposed(span: Span, value: plan.Part) -> plan.Apply:
    return plan.Apply(span, call_of(SwapLastAxes, span), (value,))


def index(node: tree.IndexExpr, tensor: Any, subscripts: list[Any]) -> plan.Apply:
    operands = [operand(tensor, "an index", node.items.span)]
    items: list[Any] = []
    for item, written in zip(subscripts, node.subscripts):
        if item is None or item is Ellipsis or isinstance(item, indexing.Range):
            items.append(item)
        elif isinstance(item, plan.Part) or values.is_list(item):
            operands.append(operand(item, "an index", written.span))
            items.append(indexing.ARRAY)
        else:
            items.append(values.integer(item, "an index", written.span))
    call = call_of(indexing.Index, node.span, items=tuple(items))
    return plan.Apply(node.span, call, tuple(operands))


def is_for_tensors(given: Given) -> bool:
    """Whether a call of `sum`, `max` or the like is not one on numbers."""
    return not given.positional or any(
        isinstance(each.value, plan.Part) or values.has_tensor(each.value)
        for each in given.positional
    )


def takes_tensors(callee: plan.LayerCall, given: Given) -> bool:
    """Whether a call gives a tensor, rather than a layer for a chain."""
    layer = callee.entry.layer
    if not issubclass(layer, TensorFunction):
        return bool(given.positional) and values.is_tensor(given.positional[0].value)
    if len(layer.operands) != 1 or layer.takes_list:
        return True
    return bool(given.positional) and is_for_tensors(given)


def call_function(callee: plan.LayerCall, given: Given, for_span: Span | None) -> Any:
    """A function of tensors, or a layer without weights that is called on one."""
    layer, name, span = callee.entry.layer, callee.name.brief, given.span
    leading = dict(zip(layer.leading_arguments, given.positional))
    positional = given.positional[len(leading) :]
    if not given.named and (combined := _combined(callee, positional, span)):
        return combined

    names: tuple[str, ...] = getattr(layer, "operands", ("t",))
    if getattr(layer, "takes_list", False):
        rest = [each for each in positional if values.is_number(each.value)]
        tensors = _spread(
            [each for each in positional if not values.is_number(each.value)]
        )
    else:
        tensors, rest = positional[: len(names)], positional[len(names) :]
    if len(tensors) < len(names):
        wanted = f"{counted(len(names), 'tensor')} ({listed(names)})"
        raise Fault("call", f"{name} needs {wanted}, but gets {len(tensors)}", span)
    if "axis" in layer.argument_fields and rest[len(layer.positional) :]:
        extra = rest[len(layer.positional)].span
        help = f"give the axis by name: axis={extra.brief}"
        raise Fault(
            "call", f"{name} gets too many arguments without a name", extra, help=help
        )

    call = calls.call_layer(callee, Given(rest, given.named, span))
    call = replace(call, arguments=leading | call.arguments)
    operands = tuple(operand(each.value, name, each.span) for each in tensors)
    if issubclass(layer, Several):
        return _pieces(layer, call, operands[0], for_span)
    return plan.Apply(span, call, operands)


def _spread(arguments: list[Argument]) -> list[Argument]:
    """The arguments, with the items of a list of tensors in its place."""
    return [
        Argument(item, each.span, named=False)
        for each in arguments
        for item in (
            each.value
            if isinstance(each.value, tuple) and values.has_tensor(each.value)
            else [each.value]
        )
    ]


def _combined(callee: plan.LayerCall, given: list[Argument], span: Span) -> Any:
    """The value of `sum` of a list, or of `max` or `min` of several values; None for any other call."""
    layer, items = callee.entry.layer, [each.value for each in _spread(given)]
    is_list = len(given) == 1 and values.is_list(given[0].value)
    if not any(map(values.is_tensor, items)):
        return None
    # With a tensor first, no step combines two numbers.
    items.sort(key=lambda item: not values.is_tensor(item))
    if layer is reductions.Sum and is_list:
        return _folded(partial(binary, tree.Word("+", callee.name), span), items)
    if layer in _PAIRWISE and (is_list or given[1:]):
        return _folded(
            lambda *pair: _pair(_PAIRWISE[layer], callee.name, span, pair), items
        )
    return None


def _folded(combine: Callable[[Any, Any], Any], items: list[Any]) -> Any:
    """Combines items from left to right, but by halves in a long list of tensors, which would nest too
    deeply.
    """
    middle = len(items) // 2
    if len(items) <= _LONGEST_FOLD or not values.is_tensor(items[middle]):
        return reduce(combine, items)
    return combine(_folded(combine, items[:middle]), _folded(combine, items[middle:]))


def _pieces(
    layer: type[Several], call: plan.LayerCall, tensor: plan.Part, for_span: Span | None
) -> tuple[plan.Ref, ...]:
    span, given = call.span, call.effective()
    count = layer.count({name: each.value for name, each in given.items()})
    count = values.integer(count, f"the number of parts of {call.entry.name}", span)
    if count < 1:
        raise Fault("value", f"{call.entry.name} needs one part or more", span)
    if count > limits.PIECES:
        raise limits.exceeded("this gives too many tensors", limits.PIECES, span)
    each = (
        replace(call, arguments=call.arguments | {"piece": Argument(piece, span)})
        for piece in range(count)
    )
    label = plan.label_for(plan.Pieces(span, tensor, tuple(each)), "", for_span)
    return tuple(plan.Ref(span, label, (str(piece),)) for piece in range(count))


def unbracketed(chain: tree.ChainExpr, position: int) -> Fault | None:
    """The fault of a tensor in a chain, if it is an operator that has no brackets around it."""
    item = chain.items[position]
    item = item.item if isinstance(item, tree.LabelExpr) else item
    match item:
        case (
            tree.BinaryExpr(left=first, right=last)
            | tree.ComparisonExpr(operands=(first, *_, last))
        ):
            pass
        case tree.UnaryExpr(operand=last):
            first = item
        case _:
            return None

    def text(start: int, end: int) -> str:
        return Span(item.span.source, start, end).brief

    (_, start, end), whole = item.span, chain.span
    if position < len(chain.items) - 1:
        before = item.span.source.text[start : last.span.start]
        other = f"{' '.join(before.split())} ({text(last.span.start, whole.end)})"
    else:
        other = f"({text(whole.start, first.span.end)}) {text(first.span.end, end)}"
    bracketed = f"({item.span.text})"
    return Fault(
        "ambiguous",
        f"`{item.span.brief}` stands beside an arrow, so it can be read in two ways",
        item.span,
        help=f"add brackets: ({item.span.brief}) as one item, or {other.strip()}",
        fixes=[Fix.replacing(item.span, bracketed, "put it in brackets")],
    )
