"""Tell whether an equation may make NaN or infinity from moderate numbers, as `log` does from -1."""

from collections.abc import Mapping
from enum import IntEnum
from math import isfinite

from torch import Tensor

from archdsl.graph import Graph, Node, Value
from archdsl.layers.functions.conversions import Cast, Conversion
from archdsl.layers.functions.elementwise import Clamp, Pairwise


class _Sign(IntEnum):
    """What is certain of all of a tensor's values. Each says more than the one before."""

    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2

    @classmethod
    def of(cls, least: float) -> "_Sign":
        return cls((least >= 0) + (least > 0))


_NEVER_NEGATIVE = ("abs", "norm", "var", "ReLU", "Sigmoid", "Softmax", "Softplus")
_KEEP_THE_SIGN = ("sum", "mean", "max", "min", "sqrt", "[]", ".T", "Rearrange")
_NEEDS = {"log": _Sign.POSITIVE, "rsqrt": _Sign.POSITIVE, "sqrt": _Sign.NOT_NEGATIVE}
# These can make moderate numbers overflow.
_UNBOUNDED = ("exp", "scan", "matrix_scan")


def may_leave_a_domain(graph: Graph, constants: Mapping[Value, Tensor]) -> bool:
    """Whether a root, a logarithm or a division may get a value for which it is not finite.

    It errs towards yes. `x / (norm(x) + eps)` is safe, and `x / norm(x)` is not.
    """
    signs = {value: _Sign.of(float(x.min())) for value, x in constants.items()}
    for node in graph:
        if not node.inputs:
            continue
        operands = [signs.get(value, _Sign.ANY) for value in node.inputs]
        if isinstance(node.layer, Pairwise):
            left, right = (
                [] if number is None else [number]
                for number in (node.layer.left, node.layer.right)
            )
            if not all(map(isfinite, left + right)):
                return True
            operands = [*map(_Sign.of, left), *operands, *map(_Sign.of, right)]
        if not _is_defined(node, operands) or (
            node.expert and may_leave_a_domain(node.expert, {})
        ):
            return True
        signs[node.output] = _sign_of(node, operands)
    return False


def _is_defined(node: Node, operands: list[_Sign]) -> bool:
    number = node.layer.right if isinstance(node.layer, Pairwise) else None
    if node.kind in ("/", "//", "%"):
        return number is not None or operands[1] is _Sign.POSITIVE
    if node.kind == "^":
        if number is None:
            return False
        if number < 0:
            return operands[0] is _Sign.POSITIVE
        return number % 1 == 0 or operands[0] >= _Sign.NOT_NEGATIVE
    needed = _NEEDS.get(node.kind, _Sign.ANY)
    return node.kind not in _UNBOUNDED and operands[0] >= needed


def _sign_of(node: Node, operands: list[_Sign]) -> _Sign:
    layer, weakest = node.layer, min(operands)
    if isinstance(layer, Pairwise):
        if node.kind == "max" or (node.kind == "+" and weakest):
            return max(operands)
        is_square = (node.kind == "^" and layer.right == 2) or (
            node.kind == "*" and node.inputs[1:] == node.inputs[:1]
        )
        # A product of small numbers may round to 0.
        is_product = node.kind in ("*", "/") and weakest
        return _Sign.NOT_NEGATIVE if is_square or is_product else _Sign.ANY
    if isinstance(layer, Clamp) and layer.min is not None:
        return _Sign.of(layer.min)
    if isinstance(layer, Cast) and not layer.dtype.is_float:
        return min(operands[0], _Sign.NOT_NEGATIVE)
    if isinstance(layer, Conversion) or node.kind in _KEEP_THE_SIGN:
        return operands[0]
    return _Sign.NOT_NEGATIVE if node.kind in _NEVER_NEGATIVE else _Sign.ANY
