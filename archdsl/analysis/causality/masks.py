"""What a tensor of queries by keys holds wherever the key comes after the query."""

import math
import operator
from collections.abc import Callable, Container
from functools import cache
from typing import NamedTuple

from archdsl.evaluate.operators import OPERATIONS
from archdsl.graph import Node, Value
from archdsl.layers import DType
from archdsl.layers.axis_maps import (
    AxisMap,
    AxisUse,
    Cut,
    Normalised,
    Sliding,
    place_of,
)
from archdsl.layers.functions.conversions import Cast, Conversion
from archdsl.layers.functions.elementwise import COMPARISONS, Pairwise
from archdsl.layers.functions.sources import Arange, Full
from archdsl.layers.linear import Affine
from archdsl.layers.merge import Arithmetic
from archdsl.layers.noise import Dropouts
from archdsl.layers.rearrange import Movement

# Added to a score, this leaves a share of exactly 0 in every dtype.
MASKING = -1e4
_MOVES = ("[]", ".T", "Rearrange", "Id", "detach")
_ON_NUMBERS: dict[str, Callable[[float], float | None]] = {
    "not": operator.not_,
    "exp": lambda x: 0 if x <= MASKING else None,
    "log": lambda x: -math.inf if x == 0 else None,
    "int": lambda x: x if x in (0, 1) else None,
    "abs": abs,
    "ReLU": lambda x: max(x, 0),
}


class Ramp(NamedTuple):
    """A mask's entry as a linear function of query `q` and key `k`: `per_query·q + per_key·k + offset`."""

    offset: float
    per_query: float = 0
    per_key: float = 0

    @property
    def number(self) -> float | None:
        return None if self.per_query or self.per_key else self.offset


class Hidden(Ramp):
    """An unknown score plus `offset`, which is low enough to hide it."""

    @classmethod
    def by(cls, offset: float | None) -> "Hidden | None":
        return cls(offset) if offset is not None and offset <= MASKING else None


Known = Ramp | None


def axis_maps(node: Node) -> list[AxisMap]:
    """One for each input, with a use for each of its axes."""
    given = node.ask(node.layer.axis_maps) + [()] * len(node.inputs)
    return [each or (None,) * len(x.shape) for x, each in zip(node.inputs, given)]


def axis_that_becomes(target: object, x: Value, uses: AxisMap) -> int | None:
    """The axis of `x` that becomes the `target` axis of its user.

    None if there is none, or `x` only broadcasts.
    """
    found = (at for at, use in enumerate(uses) if place_of(use) == target)
    return None if target is None else next((a for a in found if x.shape[a] > 1), None)


class Masks:
    def __init__(self, varying: Container[Value]) -> None:
        self._varying = varying
        self._ahead = cache(self._work_out)

    def number(self, node: Node, at: int, rows: object, keys: object) -> float | None:
        """What a node's input holds at all later keys, if that is one number."""
        return _number(self._operand(node, at, rows, keys))

    def _operand(self, node: Node, at: int, rows: object, keys: object) -> Known:
        x = node.inputs[at]
        uses = tuple(None if _shifts(use) else use for use in axis_maps(node)[at])
        query, key = (axis_that_becomes(each, x, uses) for each in (rows, keys))
        if x in self._varying and None in (query, key):
            return None
        return self._ahead(x.producer, query, key) if x.producer else None

    def _work_out(self, node: Node, query: int | None, key: int | None) -> Known:
        layer = node.layer
        if isinstance(layer, Arange) and 0 in (query, key):
            first = 0 if layer.stop is None else layer.start
            return Ramp(first, layer.step * (query == 0), layer.step * (key == 0))
        if isinstance(layer, Full):
            return Ramp(layer.value)
        count = 1 if isinstance(layer, Conversion) else len(node.inputs)
        operands = [self._operand(node, at, query, key) for at in range(count)]
        if isinstance(layer, Pairwise):
            condition = [operands.pop(0)] if node.kind == "if" else []
            left = operands[0] if layer.left is None else Ramp(layer.left)
            right = operands[-1] if layer.right is None else Ramp(layer.right)
            if condition:
                chosen = _number(condition[0])
                return None if chosen is None else left if chosen else right
            return _combined(node.kind, left, right)
        if isinstance(layer, Arithmetic) and len(operands) == 2:
            return _combined(layer.operator, *operands)
        return _mapped(node, operands[0], key) if len(operands) == 1 else None


def _shifts(use: AxisUse) -> bool:
    return isinstance(use, Sliding) or (isinstance(use, Cut) and use.start != 0)


def _mapped(node: Node, x: Known, key: int | None) -> Known:
    layer, number = node.layer, _number(x)
    if isinstance(layer, Cast) and layer.dtype is DType.BOOLEAN:
        return None if number is None else Ramp(number != 0)
    if isinstance(layer, Conversion | Movement | Dropouts) or node.kind in _MOVES:
        return x
    if node.kind == "-":
        return _combined("*", x, Ramp(-1))
    if isinstance(layer, Affine) and not node.ask(layer.module):
        factor, added = (Ramp(vars(layer)[name]) for name in ("mul", "add"))
        return _combined("+", _combined("*", x, factor), added)
    if number is None:
        return None
    if key is not None and isinstance(axis_maps(node)[0][key], Normalised):
        share = 0 if node.kind == "Softmax" else -math.inf
        return Ramp(share) if number <= MASKING else None
    result = _ON_NUMBERS.get(node.kind, lambda _: None)(number)
    return None if result is None else Ramp(result)


def _number(x: Known) -> float | None:
    return x.number if x else None


def _combined(symbol: str, a: Known, b: Known) -> Known:
    numbers = first, second = _number(a), _number(b)
    if symbol == "-":
        return _combined("+", a, _combined("*", b, Ramp(-1)))
    if symbol == "+":
        if not (a and b):
            return Hidden.by(_number(a or b))
        total = Ramp(*map(operator.add, a, b))
        return Hidden.by(total.number) if Hidden in (type(a), type(b)) else total
    if symbol == "/":
        return (
            a if first == 0 else _combined("*", a, Ramp(1 / second) if second else None)
        )
    if symbol in ("*", "and") and 0 in numbers:
        return Ramp(0)
    if symbol == "*":
        ramp, factor = (b, first) if second is None else (a, second)
        if ramp is None or factor is None:
            return None
        scaled = Ramp(*(part and part * factor for part in ramp))
        return Hidden.by(scaled.number) if Hidden in (type(a), type(b)) else scaled
    if symbol == "or":
        return Ramp(1) if any(numbers) else Ramp(0) if numbers == (0, 0) else None
    if symbol == "and":
        return Ramp(1) if all(numbers) else None
    return _compared(symbol, _combined("-", a, b) if a and b else None)


def _compared(symbol: str, difference: Known) -> Known:
    """Known if the difference is a line in the key's distance, which keeps its side of 0."""
    compare = OPERATIONS[symbol] if symbol in COMPARISONS else None
    if not (compare and difference) or difference.per_query + difference.per_key:
        return None
    nearest = difference.offset + difference.per_key
    farthest = difference.per_key * math.inf if difference.per_key else nearest
    answers = {compare(nearest, 0), compare(farthest, 0)}
    crosses = min(nearest, farthest) < 0 < max(nearest, farthest)
    return None if crosses or len(answers) > 1 else Ramp(*answers)
