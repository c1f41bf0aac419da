"""Values and layer calls as the text of a spec."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from archdsl.diagnostics.words import as_call
from archdsl.evaluate.calls import looks_like_a_width
from archdsl.graph import Node, Value
from archdsl.importing.items import Name, Template
from archdsl.importing.measuring import Measurements
from archdsl.layers import Layer, Layout, Tensor, registry
from archdsl.layers.base import spec_text
from archdsl.layers.functions.indexing import Index, Range
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.layers.rearrange import WILDCARD
from archdsl.layers.tensor import shape_text
from archdsl.runtime.tracing import Trace
from archdsl.runtime.tracing.sizes import Dim, Measured, follows_input, plain
from archdsl.symbols import Operation, Polynomial, Sym

_SYMBOLS: dict[Any, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "^",
}
_FUNCTIONS = (math.ceil, math.floor, round, abs, max, min)


class _Unsaid(Exception):
    """A size has no expression that a spec can hold."""


class Speller:
    """Gives the arguments of nodes, with those that come from sizes as expressions."""

    def __init__(
        self, trace: Trace, measurements: Measurements, starts: Mapping[str, str]
    ) -> None:
        self._trace, self._measurements, self._starts = trace, measurements, starts

    def arguments(self, node: Node, name_of: Callable[[Value], str]) -> dict[str, Any]:
        given = self._trace.arguments.get(node, {})
        order = [*node.layer.positional, *type(node.layer).argument_fields, *given]
        arguments = {}
        for name in sorted(given, key=order.index):
            writer = _Spelling(lambda dim: self._size(node, dim, name_of))
            if isinstance(node.layer, Index):
                text = ", ".join(map(writer.index_item, given[name]))
            elif isinstance(given[name], Tensor):
                text = f"Seq({', '.join(map(writer.value, given[name].shape))})"
            elif follows_input(given[name]):
                text = writer.value(given[name])
            else:
                arguments[name] = plain(given[name])
                continue
            arguments[name] = Template(text, tuple(writer.numbers))
        if node.kind == "Param":
            arguments["init"] = Name(self._starts[self._trace.stored[node][0]])
        return arguments

    def _size(self, node: Node, dim: Dim, name_of: Callable[[Value], str]) -> str:
        """A size as an expression in another tensor's shape; empty if no tensor has it."""
        place = self._measurements.place(node, dim)
        return f"{name_of(place[0])}.shape[{place[1]}]" if place else ""


class _Spelling:
    """Writes text with a `{}` for each number, and collects those."""

    def __init__(self, size: Callable[[Dim], str]) -> None:
        self._size, self.numbers = size, list[Any]()

    def index_item(self, item: Any) -> str:
        if isinstance(item, Range):
            return ":".join(
                "" if each is None else self.value(each) for each in item
            ).removesuffix(":")
        if item is None or item is ...:
            return "none" if item is None else "..."
        if isinstance(item, str):
            # An operand takes this place.
            return "#"
        return self.value(item)

    def value(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, Measured):
            count = len(self.numbers)
            try:
                return self._expression(value.expression)
            except _Unsaid:
                del self.numbers[count:]
        self.numbers.append(plain(value))
        return "{}"

    def _expression(self, form: Any) -> str:
        if isinstance(form, Dim):
            return self._size(form) or self._operand(form.form)
        if isinstance(form, Polynomial):
            return self._sum(form)
        if isinstance(form, int | float):
            return self.value(form)
        if isinstance(form, Operation) and form.function in _SYMBOLS:
            return f" {_SYMBOLS[form.function]} ".join(
                map(self._operand, form.operands)
            )
        if isinstance(form, Operation) and form.function is operator.neg:
            return f"-{self._operand(*form.operands)}"
        if isinstance(form, Operation) and form.function in _FUNCTIONS:
            return f"{form.function.__name__}({', '.join(map(self._expression, form.operands))})"
        raise _Unsaid

    def _operand(self, form: Any) -> str:
        is_whole = (
            isinstance(form, Dim) or getattr(form, "function", None) in _FUNCTIONS
        )
        text = self._expression(form)
        return text if is_whole or not isinstance(form, Sym) else f"({text})"

    def _sum(self, form: Polynomial) -> str:
        text = ""
        for count, factors, _ in sorted(
            form.terms, key=lambda t: (t.coefficient < 0, not t.factors)
        ):
            parts = [abs(count)] * (abs(count) != 1 or not factors) + list(factors)
            sign = (" - " if count < 0 else " + ") if text else "-" * (count < 0)
            text += sign + " * ".join(map(self._operand, parts))
        return text


def node_text(node: Node) -> str:
    is_plain = len(node.inputs) == 1 and node.kind in registry.NAMES
    return (
        layer_text(node.kind, vars(node.layer))
        if is_plain and node.kind != "Rearrange"
        else f"`{node.kind}` {node.layer.arguments()}".strip()
    )


def value_text(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.layout is not Layout.FIRST:
            return f"{'Seq' if value.layout is Layout.LAST else 'Ids'}({', '.join(map(str, value.shape))})"
        is_image = (
            value.rank == 2 and WILDCARD not in value.shape and min(value.spatial) > 4
        )
        return shape_text(value.shape) if is_image else str(list(value.shape))
    if isinstance(value, Template):
        return value.text.format(*map(_bracketed_number, value.numbers))
    if type(value) is tuple:
        return f"[{', '.join(map(value_text, value))}]"
    if (
        isinstance(value, float)
        and 0 < value < 0.01
        and float(short := f"{value:.0e}") == value
    ):
        return short.replace("e-0", "e-")
    return str(value) if isinstance(value, Name) else spec_text(value)


def _bracketed_number(number: Any) -> str:
    text = value_text(number)
    return f"({text})" if " " in text else text


def layer_named(kind: str) -> type[Layer]:
    entry = None if kind in FUNCTIONS else registry.find(kind)
    layer: type[Layer] = entry.layer if entry else FUNCTIONS[kind]
    return layer


def arguments_text(
    kind: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> list[str]:
    """The arguments that differ from the layer's defaults and from the file's."""
    layer = layer_named(kind)
    fields = layer.argument_fields
    texts: list[str] = []
    for name, value in arguments.items():
        if name not in fields:
            texts.append(f"{name}={value_text(value)}")
        elif value != (defaults or {}).get(name, fields[name].default):
            first = layer.positional[len(texts) : len(texts) + 1] == (name,)
            out = arguments.get("out")
            is_large = (
                name == "k"
                and isinstance(value, int)
                and looks_like_a_width(value, out if isinstance(out, int) else 0)
            )
            is_plain = fields[name].is_required or not texts or kind in _ALL_BY_POSITION
            by_position = first and is_plain and not is_large
            texts.append(
                value_text(value)
                if by_position and all("=" not in text for text in texts)
                else f"{name}={value_text(value)}"
            )
    return texts


_ALL_BY_POSITION = ("Slice", "arange", "Within", "clamp", "Buffer")


def layer_text(
    kind: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> str:
    return as_call(kind, ", ".join(arguments_text(kind, arguments, defaults)))
