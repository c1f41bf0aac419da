"""Functions that work along an axis."""

from collections.abc import Sequence
from typing import Annotated, Any

from archdsl.layers.arguments import Count, Sizes, one_or_several, whole
from archdsl.layers.axis_maps import AxisMap, Running, kept
from archdsl.layers.fields import Validator
from archdsl.layers.functions.base import (
    Axes,
    Axis,
    TensorFunction,
    as_tuple,
    broadcast,
    require_places,
)
from archdsl.layers.functions.factors import quotient
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import Bounds, DType, Shape, Tensor, common_dtype, differ
from archdsl.symbols import Sym, ValueNeeded, known

Shifts = Annotated[int | Shape, Validator(one_or_several(whole(None)))]


class AlongAxis(TensorFunction):
    needs_batch = False

    axis: Axis = None

    def check(self, x: Tensor, *others: Tensor) -> None:
        self.position(x, self.axis)

    def with_size(self, x: Tensor, size: int) -> Tensor:
        at = self.position(x, self.axis)
        return x.reshaped((*x.shape[:at], size, *x.shape[at + 1 :]), x.layout)

    def axis_maps(self, *tensors: Tensor) -> list[AxisMap]:
        return [kept(x, [self.position(x, self.axis)]) for x in tensors]


class CumulativeSum(AlongAxis):
    """The running total."""

    name = "cumsum"
    keeps = "nothing"

    def output(self, x: Tensor) -> Tensor:
        return x if x.dtype.is_float else x._replace(dtype=DType.INTEGER)

    def axis_maps(self, *tensors: Tensor) -> list[AxisMap]:
        at = self.position(tensors[0], self.axis)
        return [kept(tensors[0], [at], Running(at))]

    def formula(self, x: Tensor) -> Formula:
        return Formula.call("{0}.cumsum", "", dim=self.dim(x, self.axis))


class Flip(TensorFunction):
    """The values in reverse order along each axis given."""

    name = "flip"
    keeps = "nothing"
    needs_batch = False

    axis: Axes = None

    def check(self, x: Tensor) -> None:
        self.positions(x, self.axis)

    def bounds(self, x: Tensor) -> Bounds | None:
        return x.bounds

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [kept(x, self.positions(x, self.axis))]

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}.flip({dims})", dims=self.dim(x, self.axis))


class Roll(Flip):
    """The values moved `shift` places on, with those that fall off the end put at the start."""

    name = "roll"
    positional = ("shift",)

    shift: Shifts

    def check(self, x: Tensor) -> None:
        super().check(x)
        axes = as_tuple(self.axis)
        if isinstance(self.shift, tuple) and len(self.shift) != len(axes):
            raise self.misfit(
                "value",
                f"needs an axis for each of its {len(self.shift)} shifts",
                f"write axis={list(range(len(self.shift)))}",
            )

    def formula(self, x: Tensor) -> Formula:
        shift: Any = self.shift
        dims = self.dim(x, self.axis)
        is_list = isinstance(getattr(shift, "kind", shift), tuple)
        if isinstance(dims, tuple) and not is_list:
            shift = (shift,) * len(dims)
        return Formula("{0}.roll({shift}, dims={dims})", shift=shift, dims=dims)


class Stack(AlongAxis):
    """Tensors of one shape, joined along a new axis."""

    name = "stack"
    takes_list = True
    keeps = "nothing"

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        return [common_dtype(tensors)] * len(tensors)

    def _position(self, x: Tensor) -> int:
        return self.position(x._replace(shape=(*x.shape, 1)), self.axis)

    def check(self, *tensors: Tensor) -> None:
        x = tensors[0]
        for other in tensors:
            if len(other.shape) != len(x.shape) or any(
                map(differ, other.shape, x.shape)
            ):
                raise self.mismatch(
                    [x, other],
                    "their shapes must be equal",
                    "to join them along an axis that they have, use concat",
                )
        self._position(x)

    def output(self, *tensors: Tensor) -> Tensor:
        x, at = tensors[0], self._position(tensors[0])
        return x.reshaped((*x.shape[:at], len(tensors), *x.shape[at:]))

    def axis_maps(self, *tensors: Tensor) -> list[AxisMap]:
        new = self._position(tensors[0])
        return [tuple(at + (at >= new) for at in range(len(x.shape))) for x in tensors]

    def formula(self, *tensors: Tensor) -> Formula:
        batched = [number for number, x in enumerate(tensors) if x.is_batched]
        expand = f".expand_as({{{batched[0]}}})" if batched else ""
        operands = ", ".join(
            f"{{{number}}}{'' if x.is_batched else expand}"
            for number, x in enumerate(tensors)
        )
        dim = self._position(tensors[0]) + bool(batched)
        return Formula.call("torch.stack", f"[{operands}]", dim=dim)


class Gather(AlongAxis):
    """The values of `t` at the places that `index` gives along one axis. The other axes broadcast."""

    name = "gather"
    operands = ("t", "index")
    needs_batch = True

    def _shape(self, x: Tensor, index: Tensor) -> Shape | None:
        return broadcast([self.with_size(x, 1).shape, index.shape])

    def check(self, x: Tensor, index: Tensor) -> None:  # type: ignore[override]
        self.require_integers(index)
        if len(x.shape) != len(index.shape):
            help = "add an axis of size 1 with none, as in index[:, none]"
            raise self.mismatch([x, index], "they need as many axes", help)
        if self._shape(x, index) is None:
            help = "to pick whole rows, write t[index]"
            raise self.mismatch([x, index], "their other axes must be equal or 1", help)
        size = x.shape[self.position(x, self.axis)]
        among = f"an axis of {size} in {x}"
        require_places(self.title, index, size, among, from_end=True)

    def output(self, x: Tensor, index: Tensor) -> Tensor:
        return x.reshaped(self._shape(x, index) or (), x.layout)

    def axis_maps(self, *tensors: Tensor) -> list[AxisMap]:
        x, index = tensors
        return [kept(x, [self.position(x, self.axis)]), kept(index)]

    def formula(self, x: Tensor, index: Tensor) -> Formula:
        return Formula.call("gather", "{0}, {1}", dim=self.dim(x, self.axis))


class Several(AlongAxis):
    """A function that gives a list of tensors. There is one layer for each, and `piece` says which."""

    internal_fields = ("piece",)

    piece: int = 0

    @classmethod
    def count(cls, arguments: dict[str, Any]) -> Any:
        """How many tensors a call with these arguments gives."""
        raise NotImplementedError

    def whole_call(self, x: Tensor) -> Formula:
        """The call that gives all of them."""
        raise NotImplementedError

    def formula(self, x: Tensor) -> Formula:
        call = self.whole_call(x)
        return Formula(f"{call.template}[{self.piece}]", **call.values)


class Split(Several):
    """A list of the parts of `t`: as many equal ones as `parts` says, or one of each size in that list."""

    name = "split"
    positional = ("parts",)
    keeps = "nothing"
    is_view = True

    parts: Sizes

    @classmethod
    def count(cls, arguments: dict[str, Any]) -> Any:
        parts = arguments.get("parts")
        if isinstance(parts, Sym):
            raise ValueNeeded(parts, reason="decides how many tensors there are")
        return len(parts) if isinstance(parts, tuple) else parts

    def check(self, x: Tensor) -> None:  # type: ignore[override]
        at = self.position(x, self.axis)
        size = x.shape[at]
        if not isinstance(self.parts, tuple):
            what = f"values along axis {at} of {x}"
            self.require_multiple(size, what, self.parts, "equal parts", x.blurred())
        elif differ(sum(self.parts), size):
            raise self.misfit(
                "shape-mismatch",
                f"has parts that add up to {sum(self.parts)}, but axis {at} of {x} has {size}",
            )

    def output(self, x: Tensor) -> Tensor:
        if isinstance(self.parts, tuple):
            return self.with_size(x, self.parts[self.piece])
        size = x.shape[self.position(x, self.axis)]
        return self.with_size(x, quotient(size, self.parts))

    def whole_call(self, x: Tensor) -> Formula:
        method = "split" if isinstance(self.parts, tuple) else "chunk"
        template = f"{{0}}.{method}({{parts}}, dim={{dim}})"
        return Formula(template, parts=self.parts, dim=self.dim(x, self.axis))


class TopK(Several):
    """A list of two tensors: the `k` largest values, from the largest down, and their places.

    Which of several equal values it picks is not fixed.
    """

    name = "topk"
    positional = ("k",)

    k: Count

    @classmethod
    def count(cls, arguments: dict[str, Any]) -> int:
        return 2

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        return [x.dtype if x.dtype.is_float else DType.INTEGER for x in tensors]

    def check(self, x: Tensor) -> None:  # type: ignore[override]
        at = self.position(x, self.axis)
        if known(self.k, x.shape[at]) and self.k > x.shape[at]:
            message = f"cannot take {self.k} of the {x.shape[at]} values along axis {at} of {x}"
            raise self.misfit("too-small", message)

    def output(self, x: Tensor) -> Tensor:
        y = self.with_size(x, self.k)
        return y._replace(dtype=DType.INTEGER) if self.piece else y

    def whole_call(self, x: Tensor) -> Formula:
        return Formula("{0}.topk({k}, dim={dim})", k=self.k, dim=self.dim(x, self.axis))


class OneHot(TensorFunction):
    """A new last axis of `n` values, with 1 at the place that each integer gives and 0 elsewhere."""

    name = "one_hot"
    positional = ("n",)
    needs_batch = False
    keeps = "nothing"

    n: Count

    def check(self, x: Tensor) -> None:
        self.require_integers(x)
        require_places(self.title, x, self.n, f"its {self.n} values")

    def output(self, x: Tensor) -> Tensor:
        return x.reshaped((*x.shape, self.n))

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [kept(x)]

    def formula(self, x: Tensor) -> Formula:
        return Formula("F.one_hot({0}, {n})", n=self.n)


FUNCTIONS: tuple[type[TensorFunction], ...] = (
    CumulativeSum,
    Flip,
    Roll,
    Stack,
    Gather,
    Split,
    TopK,
    OneHot,
)
