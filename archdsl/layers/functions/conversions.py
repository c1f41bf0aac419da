"""The steps that wiring adds so that a layer gets its inputs as it takes them. No spec writes these."""

from typing import Any, ClassVar

from archdsl.layers.axis_maps import AxisMap, kept
from archdsl.layers.base import Kept
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import Bounds, DType, Layout, Tensor


class Conversion(TensorFunction):
    """The same values in another form. Its own rule gives the batch axis of its result."""

    keeps: ClassVar[Kept] = "nothing"
    is_view = True

    def bounds(self, x: Tensor, *like: Tensor) -> Bounds | None:
        return x.bounds

    def axis_maps(self, x: Tensor, *like: Tensor) -> list[AxisMap]:
        return [kept(x)]

    def footprint(self, x: Tensor, *like: Tensor) -> Any:
        return [(1, 1)] * x.rank if self.output(x, *like).spatial == x.spatial else None


class ReadAs(Conversion):
    """Says where the features of a plain tensor are. It computes nothing."""

    name = "read_as"

    layout: Layout

    def output(self, x: Tensor) -> Tensor:
        return x.reshaped(x.shape, self.layout)

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}")

    def arguments(self) -> str:
        return self.layout.value


class Cast(Conversion):
    """Another dtype. The model's own float is that of `like`, or else that of the weights."""

    name = "cast"
    is_view = False

    dtype: DType

    def output(self, x: Tensor, *like: Tensor) -> Tensor:
        values = x.reshaped(x.shape) if x.layout is Layout.IDS else x
        return values._replace(dtype=self.dtype)

    def formula(self, x: Tensor, *like: Tensor) -> Formula:
        if self.dtype is DType.FLOAT:
            return Formula("{0}.to({1}.dtype)" if like else "{0}.to({dtype})")
        method = {DType.FLOAT32: "float", DType.INTEGER: "long", DType.BOOLEAN: "bool"}
        return Formula(f"{{0}}.{method[self.dtype]}()")

    def arguments(self) -> str:
        return self.dtype.value


class Expand(Conversion):
    """One copy for each item in the batch of `like`."""

    name = "expand"

    def output(self, x: Tensor, like: Tensor) -> Tensor:
        return x._replace(batch=like.batch)

    def formula(self, x: Tensor, like: Tensor) -> Formula:
        if x.is_batched:
            return Formula("{0}.repeat_interleave({1}.size(0) // {0}.size(0), dim=0)")
        return Formula(f"{{0}}.expand({{1}}.size(0){', -1' * len(x.shape)})")


class AddBatch(Conversion):
    """A batch of one, for a layer that needs a batch axis."""

    name = "add_batch"

    def output(self, x: Tensor) -> Tensor:
        return x._replace(batch=())

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}[None]")


class DropBatch(Conversion):
    name = "drop_batch"

    def output(self, x: Tensor) -> Tensor:
        return x._replace(batch=None)

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}[0]")


class FoldIntoBatch(Conversion):
    """The start of `Each`: the items along the first axis become samples."""

    name = "fold"

    def check(self, x: Tensor) -> None:
        if len(x.shape) < 2:
            raise self.misfit(
                "layout",
                f"runs over the first of two axes or more, but gets {x.describe()}",
            )

    @property
    def title(self) -> str:
        return "Each"

    def output(self, x: Tensor) -> Tensor:
        count, *item = x.shape
        return x.reshaped(item, x.layout)._replace(batch=(*(x.batch or ()), count))

    def axis_maps(self, x: Tensor, *like: Tensor) -> list[AxisMap]:
        return [(-1 - len(x.batch or ()), *range(len(x.shape) - 1))]

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}.flatten(0, 1)")


class UnfoldBatch(Conversion):
    """The end of `Each`: the results are stacked as the items of `like` were."""

    name = "unfold"

    def output(self, x: Tensor, like: Tensor) -> Tensor:
        layout = Layout.LAST if x.is_vector else x.layout
        if layout is Layout.FIRST and like.layout is not Layout.FIRST:
            layout = Layout.PLAIN
        stacked = x.reshaped((like.shape[0], *x.shape), layout)
        return stacked._replace(batch=like.batch)

    def axis_maps(self, x: Tensor, *like: Tensor) -> list[AxisMap]:
        return [tuple(range(1, len(x.shape) + 1))]

    def formula(self, x: Tensor, like: Tensor) -> Formula:
        return Formula("{0}.unflatten(0, {1}.shape[:2])")
