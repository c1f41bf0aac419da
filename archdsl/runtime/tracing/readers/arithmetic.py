"""Readers of operators, and of the functions that work value by value."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from archdsl.evaluate.operators import OPERATIONS
from archdsl.graph import Value
from archdsl.layers import DType, Layer, activation
from archdsl.layers.functions import elementwise
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.runtime.tracing.constants import limited
from archdsl.runtime.tracing.operands import Broadcast, operand, view_of
from archdsl.runtime.tracing.positions import counts_from_zero
from archdsl.runtime.tracing.readers.table import reads
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.sizes import Measured, follows_input
from archdsl.runtime.tracing.views import View

_ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    **OPERATIONS,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "^": 1}


def _pair(r: Recording, kind: type[Layer], operands: list[Any], **fields: Any) -> Value:
    """Each of the last two operands is a value or a number."""
    for side, each in zip(("left", "right"), operands[-2:]):
        if not isinstance(each, Value):
            fields[side] = _rounded(each)
    return r.apply(
        kind, [each for each in operands if isinstance(each, Value)], **fields
    )


def _rounded(number: Any) -> Any:
    """To the digits that float32 holds."""
    return float(f"{limited(number):.8g}") if type(number) is float else number


@reads("add iadd", "+")
@reads("sub isub subtract", "-")
@reads("mul imul multiply", "*")
@reads("div truediv itruediv idiv true_divide divide", "/")
@reads("floordiv floor_divide", "//")
@reads("mod remainder", "%")
@reads("pow ipow", "^")
@reads("eq", "==")
@reads("ne", "!=")
@reads("lt less", "<")
@reads("le", "<=")
@reads("gt greater", ">")
@reads("ge", ">=")
@reads("logical_and", "and")
@reads("logical_or", "or")
def _operator(
    symbol: str, r: Recording, input: Any, other: Any = None, **options: Any
) -> View:
    other = options.pop("exponent", other)
    rounding = options.pop("rounding_mode", None)
    symbol = "//" if rounding == "floor" else symbol
    if options.pop("alpha", 1) != 1 or rounding == "trunc" or options:
        raise TypeError(options)
    if symbol == "+" and all(
        getattr(x, "dtype", None) is torch.bool for x in (input, other)
    ):
        symbol = "or"
    given = Broadcast(r, [input, other])
    left, right = given.operands
    numbers = [view_of(r, each).base for each in (input, other)]
    if not any(isinstance(each, Value) for each in numbers):
        number = _ON_NUMBERS[symbol](*numbers)
        number = int(number) if isinstance(number, bool) else number
        return replace(given.result(left), base=number, source=())
    if symbol == ">=" and type(right) is int and right <= 0 and counts_from_zero(left):
        return replace(given.result(left), base=1, source=())
    if symbol in ("and", "or") and len(given.tensors) == 1:
        # A flag that is the same everywhere either settles it, or leaves the other's truth.
        (x,), flag = given.tensors, left if right in given.tensors else right
        if bool(flag) != (symbol == "and"):
            return replace(given.result(x), base=int(bool(flag)), source=())
        is_flags = x.tensor.dtype is DType.BOOLEAN
        return given.result(
            x if is_flags else _pair(r, elementwise.Operator, [x, 0], symbol="!=")
        )
    for number, value in ((right, left), (left, right))[: 1 + (symbol in ("+", "*"))]:
        if not isinstance(number, Value | Measured) and number == _NEUTRAL.get(symbol):
            return given.result(value)
    return given.result(_pair(r, elementwise.Operator, given.operands, symbol=symbol))


@reads("radd", "+")
@reads("rsub", "-")
@reads("rmul", "*")
@reads("rdiv rtruediv", "/")
@reads("rpow", "^")
@reads("rfloordiv", "//")
@reads("rmod", "%")
def _reflected(symbol: str, r: Recording, input: Any, other: Any) -> View:
    return _operator(symbol, r, other, input)


@reads("and iand bitwise_and", "and")
@reads("or ior bitwise_or", "or")
@reads("xor logical_xor", "!=")
def _on_booleans(symbol: str, r: Recording, input: Any, other: Any) -> View:
    if any(
        getattr(x, "dtype", type(x)) not in (torch.bool, bool) for x in (input, other)
    ):
        raise TypeError(symbol)
    return _operator(symbol, r, input, other)


@reads("maximum", elementwise.Larger)
@reads("minimum", elementwise.Smaller)
def pairwise(kind: type[Layer], r: Recording, input: Any, other: Any) -> View:
    given = Broadcast(r, [input, other])
    return given.result(_pair(r, kind, given.operands))


@reads("where")
def _where(r: Recording, condition: Any, input: Any, other: Any) -> View:
    if condition.dtype not in (torch.bool, torch.uint8):
        # The method takes its condition second.
        condition, input = input, condition
    given = Broadcast(r, [condition, input, other])
    if not isinstance(first := given.operands[0], Value):
        return _settled_choice(given, first)
    return given.result(_pair(r, elementwise.Where, given.operands))


def _settled_choice(given: Broadcast, holds: Any) -> View:
    """A condition that is the same everywhere."""
    chosen = given.operands[1 if holds else 2]
    if not isinstance(chosen, Value):
        raise TypeError(chosen)
    return given.result(chosen)


@reads("masked_fill")
def _masked_fill(r: Recording, input: Any, mask: Any, value: Any) -> View:
    return _where(r, mask, value, input)


def _unary(kind: type[Layer], r: Recording, input: Any) -> View:
    view = view_of(r, input)
    if kind is elementwise.Not and not isinstance(view.base, Value):
        return replace(view, base=int(not view.base))
    x, batch = operand(r, input)
    return r.view(r.apply(kind, [x]), batch)


for _name in ("log", "sqrt", "rsqrt", "sin", "cos", "erf", "floor", "ceil", "round"):
    reads(_name, FUNCTIONS[_name])(_unary)
reads("neg negative", elementwise.Negative)(_unary)
reads("logical_not", elementwise.Not)(_unary)


@reads("invert bitwise_not")
def _invert(r: Recording, input: Any) -> View:
    if input.dtype is not torch.bool:
        raise TypeError(input.dtype)
    return _unary(elementwise.Not, r, input)


@reads("abs", activation.Abs, FUNCTIONS["abs"])
@reads("exp", activation.Exp, FUNCTIONS["exp"])
def _layer_or_function(
    layer: type[Layer], function: type[Layer], r: Recording, input: Any
) -> View:
    is_values = view_of(r, input).is_batched and input.is_floating_point()
    return _unary(layer if is_values else function, r, input)


@reads("hardtanh", (-1, 1))
@reads("clamp clip clamp_min", (None, None))
def _clamp(
    defaults: tuple[Any, Any], r: Recording, input: Any, *args: Any, **named: Any
) -> View:
    low, high = (*args, *defaults[len(args) :])[:2]
    low = named.get("min", named.get("min_val", low))
    high = named.get("max", named.get("max_val", high))
    if torch.is_tensor(low) or torch.is_tensor(high):
        raise TypeError(low, high)
    x, batch = operand(r, input)
    kind = {(0, 6): activation.ReLU6, (0, None): activation.ReLU}.get((low, high))
    is_activation = x.tensor.is_batched and input.is_floating_point()
    is_activation &= not follows_input((low, high))
    low, high = _rounded(low), _rounded(high)
    if is_activation and kind:
        y = r.apply(kind, [x])
    elif (
        is_activation and None not in (low, high) and -math.inf < low < high < math.inf
    ):
        y = r.apply(activation.Hardtanh, [x], low=low, high=high)
    else:
        y = r.apply(elementwise.Clamp, [x], min=low, max=high)
    return r.view(y, batch)


@reads("clamp_max")
def _clamp_max(r: Recording, input: Any, max: Any) -> View:
    return _clamp((None, None), r, input, max=max)
