"""Equations as text, with no more brackets than they need."""

from collections.abc import Callable
from typing import NamedTuple

from archdsl.importing.items import Item
from archdsl.importing.spelling import arguments_text, value_text

CHAIN, _CHOICE, _NOT, _COMPARISON, _SIGN, OPERAND = 0, 1, 4, 5, 8, 10
_BINDING = {"or": 2, "and": 3, "+": 6, "-": 6, "^": 9} | dict.fromkeys(
    ["*", "/", "//", "%", "@"], 7
)


class Verbatim(NamedTuple):
    text: str
    binding: int
    """How tightly its outermost operator binds."""

    def at_least(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def _number(value: object) -> Verbatim:
    text = value_text(value)
    return Verbatim(
        text, CHAIN if " " in text else _SIGN if text.startswith("-") else OPERAND
    )


def equation_text(item: Item, chain: Callable[[list[Item]], Verbatim]) -> Verbatim:
    kind, arguments = item.kind, dict(item.arguments)
    operands = list(map(chain, item.chains))
    if (left := arguments.pop("left", None)) is not None:
        operands.insert(kind == "if", _number(left))
    if (right := arguments.pop("right", None)) is not None:
        operands.append(_number(right))
    if arguments.pop("symbol", None) or kind == "@":
        return _infix(kind, *operands)
    match kind:
        case "if":
            condition, a, b = (each.at_least(_CHOICE + 1) for each in operands)
            return Verbatim(f"{a} if {condition} else {b}", _CHOICE)
        case "-":
            return Verbatim(f"-{operands[0].at_least(_SIGN + 1)}", _SIGN)
        case "not":
            return Verbatim(f"not {operands[0].at_least(_COMPARISON + 1)}", _NOT)
        case ".T":
            return Verbatim(f"{operands[0].at_least(OPERAND)}.T", OPERAND)
        case "[]":
            first, *rest = value_text(arguments["items"]).split("#")
            index = first + "".join(
                x.at_least(_CHOICE) + after for x, after in zip(operands[1:], rest)
            )
            return Verbatim(f"{operands[0].at_least(OPERAND)}[{index}]", OPERAND)
    pattern = [value_text(arguments.pop("pattern"))] if kind == "einsum" else []
    piece = f"[{arguments.pop('piece')}]" if kind == "topk" else ""
    texts = [
        *pattern,
        *(each.text for each in operands),
        *arguments_text(kind, arguments),
    ]
    texts += (f"{name}={ref}" for name, ref in item.tensors.items())
    return Verbatim(f"{kind}({', '.join(texts)}){piece}", OPERAND)


def _infix(symbol: str, left: Verbatim, right: Verbatim) -> Verbatim:
    binding = _BINDING.get(symbol, _COMPARISON)
    if symbol == "^":
        return Verbatim(f"{left.at_least(OPERAND)}^{right.at_least(_SIGN)}", binding)
    first = left.at_least(binding + (binding == _COMPARISON))
    return Verbatim(f"{first} {symbol} {right.at_least(binding + 1)}", binding)
