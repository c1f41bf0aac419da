"""Operators and functions that work value by value."""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Annotated, Any, ClassVar

from archdsl import limits
from archdsl.diagnostics.words import listed
from archdsl.layers.arguments import any_number, optional
from archdsl.layers.axis_maps import AxisMap, broadcast_to
from archdsl.layers.base import Footprint, Kept, Misfit
from archdsl.layers.functions.base import TensorFunction, broadcast
from archdsl.layers.lowering import Formula, unless
from archdsl.layers.tensor import Bounds, DType, Layout, Shape, Tensor, common_float
from archdsl.symbols import is_never_negative, kind_of, known, same

Scalar = Annotated[float | None, optional(any_number)]
"""An operand that is a number; None where it is a tensor."""

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_LOGICAL = {"and": "&", "or": "|"}


class Elementwise(TensorFunction):
    """An operation on each value alone.

    Its tensors broadcast as in NumPy, except that a vector lines up with the features of a map.
    """

    needs_batch = False

    def _shapes(self, tensors: Sequence[Tensor]) -> list[Shape]:
        ones = (1,) * _map_rank(tensors)
        return [x.shape + ones if len(x.shape) == 1 else x.shape for x in tensors]

    def check(self, *tensors: Tensor) -> None:
        vectors = [x for x in tensors if len(x.shape) == 1]
        if broadcast(self._shapes(tensors)) is None:
            if vectors and _map_rank(tensors):
                rule = "a vector lines up with the channels of a map"
                help = "to line it up with the last axis, write v[none, :]"
            else:
                rule = "sizes must be equal or 1, counting from the last axis"
                help = (
                    "add an axis of size 1, as in t[:, none], or reduce with keep=true"
                )
            raise self.mismatch(tensors, rule, help)
        for vector in vectors:
            if known(vector.shape) and vector.features > 1:
                self._refuse_column(vector, tensors)

    def _refuse_column(self, vector: Tensor, tensors: Sequence[Tensor]) -> None:
        size = vector.features
        if any(same(x.shape, (size, 1)) and not x.is_map for x in tensors):
            raise self.misfit(
                "ambiguous",
                f"gets {listed(tensors)}: a column with a vector would give {size}×{size}",
                "for one value a row, write v[:, none]; for every pair, v[none, :]",
            )

    def result_dtype(self, tensors: Sequence[Tensor]) -> DType:
        return tensors[0].dtype

    def output(self, *tensors: Tensor) -> Tensor:
        shape = broadcast(self._shapes(tensors)) or ()
        owners = [
            x
            for x in tensors
            if len(x.shape) == len(shape) and x.layout in (Layout.FIRST, Layout.LAST)
        ]
        if len({x.layout for x in owners}) == 1:
            result = owners[0]._replace(shape=shape)
        else:
            result = tensors[0].reshaped(shape)
        return result._replace(dtype=self.result_dtype(tensors))

    def axis_maps(self, *tensors: Tensor) -> list[AxisMap]:
        axes = range(len(self.output(*tensors).shape))
        return [
            broadcast_to(shape, axes)[: len(x.shape)]
            for x, shape in zip(tensors, self._shapes(tensors))
        ]

    def footprint(self, *tensors: Tensor) -> Footprint:
        return [(1, 1)] * self.output(*tensors).rank

    def slots(self, tensors: Sequence[Tensor]) -> list[str]:
        """The expression for each tensor, with the axes that make it broadcast in PyTorch."""
        shapes = self._shapes(tensors)
        axes = max(map(len, shapes))
        slots = []
        for number, (x, shape) in enumerate(zip(tensors, shapes)):
            index = [":", *["None"] * (axes - len(shape))] if x.is_batched else []
            if after := len(shape) - len(x.shape):
                index += [":", *["None"] * after]
            spread = f"[{', '.join(index)}]" if "None" in index else ""
            slots.append(f"{{{number}}}{spread}")
        return slots


def _map_rank(tensors: Sequence[Tensor]) -> int:
    return max((x.rank for x in tensors if x.is_map), default=0)


class Pairwise(Elementwise):
    """A function of two operands, of which one may be a number."""

    internal_fields: ClassVar[tuple[str, ...]] = ("left", "right")

    left: Scalar = None
    right: Scalar = None

    def _has_fraction(self) -> bool:
        return float in (kind_of(self.left), kind_of(self.right))

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        has_float = any(x.dtype.is_float for x in tensors)
        return [
            common_float(tensors)
            if x.dtype.is_float or (self._has_fraction() and not has_float)
            else DType.INTEGER
            for x in tensors
        ]

    def result_dtype(self, tensors: Sequence[Tensor]) -> DType:
        has_float = any(x.dtype.is_float for x in tensors) or self._has_fraction()
        return common_float(tensors) if has_float else DType.INTEGER

    def monotonic(self) -> Callable[[int, int], int] | None:
        """The function on numbers, if each operand only ever raises it or only lowers it."""
        return None

    def bounds(self, *tensors: Tensor) -> Bounds | None:
        function, ends = self.monotonic(), [x.bounds or () for x in tensors]
        shapes = self._shapes(tensors)
        if not (function and all(ends) and known(self.left, self.right, *shapes)):
            return None
        # The extremes of two tensors are sure to meet only if every pair of values does.
        if prod(map(prod, shapes)) != prod(self.output(*tensors).shape):
            return None
        lefts = ends[0] if self.left is None else (int(self.left),)
        rights = ends[-1] if self.right is None else (int(self.right),)
        corners = [function(a, b) for a in lefts for b in rights]
        overflows = max(map(abs, corners)) > limits.NUMBER
        return None if overflows else (min(corners), max(corners))

    def sides(self, slots: list[str]) -> tuple[str, str]:
        """The expressions for both operands, given those for the tensors among them."""
        return (
            slots[0] if self.left is None else "{left}",
            slots[-1] if self.right is None else "{right}",
        )

    def written(self, template: str) -> Formula:
        return Formula(template, left=self.left, right=self.right)

    def arguments(self) -> str:
        return ", ".join(str(n) for n in (self.left, self.right) if n is not None)


class Operator(Pairwise):
    """Arithmetic, a comparison, `and` or `or`."""

    internal_fields = ("symbol", *Pairwise.internal_fields)

    symbol: str

    @property
    def kind(self) -> str:
        return self.symbol

    @property
    def keeps(self) -> Kept:  # type: ignore[override]
        is_scaling = self.symbol in ("*", "/") and self.right is not None
        return (
            "input" if self.symbol in ("*", "/", "^") and not is_scaling else "nothing"
        )

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        if self.symbol in _LOGICAL:
            return [DType.BOOLEAN] * len(tensors)
        if self.symbol == "^" and not self._has_whole_power(tensors[0]):
            return [common_float(tensors)] * len(tensors)
        # PyTorch promotes the rest itself, except that it has no arithmetic on booleans.
        takes_booleans = self.symbol in COMPARISONS or (
            self.symbol == "*" and any(x.dtype.is_float for x in tensors)
        )
        return [
            common_float(tensors)
            if x.dtype.is_float
            else x.dtype
            if takes_booleans
            else DType.INTEGER
            for x in tensors
        ]

    def _has_whole_power(self, x: Tensor) -> bool:
        """Whether integers stay integers. With a negative power, PyTorch would give them 0."""
        power: Any = self.right
        if x.dtype.is_float or kind_of(power) is not int:
            return False
        return is_never_negative(power) or bool(power >= 0)

    def check(self, *tensors: Tensor) -> None:
        if self.symbol in ("/", "//", "%") and known(self.right) and self.right == 0:
            raise Misfit("arithmetic", f"{self.title} divides by zero")
        super().check(*tensors)

    def result_dtype(self, tensors: Sequence[Tensor]) -> DType:
        if self.symbol in COMPARISONS or self.symbol in _LOGICAL:
            return DType.BOOLEAN
        if self.symbol == "/":
            return common_float(tensors)
        return super().result_dtype(tensors)

    def monotonic(self) -> Callable[[int, int], int] | None:
        if self.symbol == "//" and self.right is not None:
            return operator.floordiv
        return {"+": operator.add, "-": operator.sub, "*": operator.mul}.get(
            self.symbol
        )

    def formula(self, *tensors: Tensor) -> Formula:
        left, right = self.sides(self.slots(tensors))
        symbol = {"^": "**", **_LOGICAL}.get(self.symbol, self.symbol)
        if self.symbol in _LOGICAL and len(tensors) == 1:
            flag = self.right if self.left is None else self.left
            return Formula(f"{{0}} {symbol} {bool(flag)}")
        return self.written(f"{left} {symbol} {right}")


class Larger(Pairwise):
    """The larger of two, value by value."""

    name = "max"
    bound: ClassVar[str] = "min"

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        return [self.result_dtype(tensors)] * len(tensors)

    def monotonic(self) -> Callable[[int, int], int]:
        return max if self.name == "max" else min

    def formula(self, *tensors: Tensor) -> Formula:
        if len(tensors) == 2:
            return Formula(f"torch.{self.name}imum({', '.join(self.slots(tensors))})")
        number = "{right}" if self.left is None else "{left}"
        return self.written(f"{{0}}.clamp({self.bound}={number})")


class Smaller(Larger):
    name = "min"
    bound = "max"


class Where(Pairwise):
    """`a if c else b`, for a tensor `c`, which is its first input."""

    name = "if"

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        return [DType.BOOLEAN] + [self._chosen(tensors)] * (len(tensors) - 1)

    def _chosen(self, tensors: Sequence[Tensor]) -> DType:
        if [x.dtype for x in tensors[1:]] == [DType.BOOLEAN] * 2:
            return DType.BOOLEAN
        return super().result_dtype(tensors[1:])

    def result_dtype(self, tensors: Sequence[Tensor]) -> DType:
        return self._chosen(tensors)

    def formula(self, *tensors: Tensor) -> Formula:
        condition, *arms = self.slots(tensors)
        return self.written(f"torch.where({condition}, {', '.join(self.sides(arms))})")


class Unary(Elementwise):
    """A method of PyTorch's tensors, of the same name."""

    keeps_integers: ClassVar[bool] = False

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        is_whole = self.keeps_integers and not tensors[0].dtype.is_float
        return [DType.INTEGER if is_whole else common_float(tensors)]

    def formula(self, x: Tensor) -> Formula:
        return Formula(f"{{0}}.{self.name}()")


class Negative(Unary):
    name = "-"
    keeps = "nothing"
    keeps_integers = True

    def bounds(self, x: Tensor) -> Bounds | None:
        return (-x.bounds[1], -x.bounds[0]) if x.bounds else None

    def formula(self, x: Tensor) -> Formula:
        return Formula("-{0}")


class Not(Unary):
    name = "not"
    keeps = "nothing"

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        return [DType.BOOLEAN]

    def formula(self, x: Tensor) -> Formula:
        return Formula("~{0}")


class Truncate(Unary):
    """Integers, rounded towards zero."""

    name = "int"
    keeps = "nothing"

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        return [tensors[0].dtype]

    def result_dtype(self, tensors: Sequence[Tensor]) -> DType:
        return DType.INTEGER

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}.long()")


class Clamp(Unary):
    """Each value, raised to `min` and lowered to `max`. Either may be `none`."""

    name = "clamp"
    positional = ("min", "max")

    min: Scalar = None
    max: Scalar = None

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        kinds = kind_of(self.min), kind_of(self.max)
        is_whole = not tensors[0].dtype.is_float and float not in kinds
        return [DType.INTEGER if is_whole else common_float(tensors)]

    def check(self, *tensors: Tensor) -> None:
        if self.min is None and self.max is None:
            raise self.misfit("call", "needs `min`, `max` or both")
        if self.min is None or self.max is None or not known(self.min, self.max):
            return
        if self.min > self.max:
            raise self.misfit("value", f"has min={self.min} above max={self.max}")

    def bounds(self, x: Tensor) -> Bounds | None:
        if not (x.bounds and known(self.min, self.max)):
            return None
        low, high = x.bounds
        if self.min is not None:
            low, high = max(low, int(self.min)), max(high, int(self.min))
        if self.max is not None:
            low, high = min(low, int(self.max)), min(high, int(self.max))
        return low, high

    def formula(self, x: Tensor) -> Formula:
        bounds = {"min": unless(None, self.min), "max": unless(None, self.max)}
        return Formula.call("torch.clamp", **bounds)
