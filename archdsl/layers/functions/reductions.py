"""Functions that reduce axes to one value."""

from collections.abc import Sequence
from typing import Any, ClassVar

from archdsl.layers.arguments import Flag
from archdsl.layers.axis_maps import AxisMap
from archdsl.layers.functions.base import Axes, TensorFunction
from archdsl.layers.lowering import Formula, unless
from archdsl.layers.tensor import DType, Tensor, common_float
from archdsl.symbols import ValueNeeded, known


class Reduction(TensorFunction):
    needs_batch = False
    template: ClassVar[str]
    """The call, up to its keywords."""
    keeps_integers: ClassVar[bool] = False

    axis: Axes = None
    keep: Flag = False

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        is_whole = self.keeps_integers and not tensors[0].dtype.is_float
        return [DType.INTEGER if is_whole else common_float(tensors)]

    def check(self, x: Tensor) -> None:
        if self.axis is None:
            every = list(range(len(x.shape)))
            help = f"write axis=-1 for the last, or axis={every} for all"
            if self.name == "norm":
                help += "; the layers that normalise are BN, LN, GN(groups) and RMSNorm"
            raise self.misfit(
                "call", f"needs to be told which axis of {x} to reduce", help
            )
        self.positions(x, self.axis)

    def output(self, x: Tensor) -> Tensor:
        if not known(self.keep):
            raise ValueNeeded(self.keep)
        reduced = self.positions(x, self.axis)
        if self.keep:
            sizes = (1 if at in reduced else size for at, size in enumerate(x.shape))
            return x.reshaped(sizes, x.layout)
        return x.reshaped(size for at, size in enumerate(x.shape) if at not in reduced)

    def _options(self) -> dict[str, Any]:
        return {}

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        reduced = self.positions(x, self.axis)
        left = [at for at in range(len(x.shape)) if self.keep or at not in reduced]
        return [
            tuple(
                f"axis {at}" if at in reduced else left.index(at)
                for at in range(len(x.shape))
            )
        ]

    def formula(self, x: Tensor) -> Formula:
        function, _, arguments = self.template.partition("(")
        return Formula.call(
            function,
            arguments,
            dim=self.dim(x, self.axis),
            **self._options(),
            keepdim=unless(False, self.keep),
        )


class Sum(Reduction):
    """The sum. Of a list of tensors, with no `axis`, it adds them."""

    name = "sum"
    template = "{0}.sum("
    keeps = "nothing"
    keeps_integers = True


class Mean(Reduction):
    """The mean."""

    name = "mean"
    template = "{0}.mean("
    keeps = "nothing"


class Max(Reduction):
    """The largest value. Of two tensors or numbers, with no `axis`, the larger at each place."""

    name = "max"
    template = "{0}.amax("
    keeps_integers = True


class Min(Max):
    """The smallest value. Of two tensors or numbers, with no `axis`, the smaller at each place."""

    name = "min"
    template = "{0}.amin("


class Variance(Reduction):
    """The variance, which divides by the number of values."""

    name = "var"
    template = "{0}.var("

    def _options(self) -> dict[str, Any]:
        return {"correction": 0}


class Length(Reduction):
    """The square root of the sum of squares."""

    name = "norm"
    template = "torch.linalg.vector_norm({0}"


class LogSumExp(Reduction):
    """`log(sum(exp(t)))`, computed stably."""

    name = "logsumexp"
    template = "{0}.logsumexp("


class ArgMax(Reduction):
    """The place of the first largest value. With several axes, it counts through them as if they were one."""

    name = "argmax"
    template = "{0}.argmax("
    keeps = "nothing"
    keeps_integers = True

    def output(self, x: Tensor) -> Tensor:
        return super().output(x)._replace(dtype=DType.INTEGER)

    def formula(self, x: Tensor) -> Formula:
        if not isinstance(self.axis, tuple):
            return super().formula(x)
        count = len(self.axis)
        dims = tuple(sorted(at + x.is_batched for at in self.positions(x, self.axis)))
        moved = f"{{0}}.movedim({dims}, {tuple(range(-count, 0))})"
        restored = "".join(f".unsqueeze({dim})" for dim in dims if self.keep)
        return Formula(f"{moved}.flatten({-count}).argmax(-1){restored}")


FUNCTIONS: tuple[type[TensorFunction], ...] = (
    Sum,
    Mean,
    Max,
    Min,
    Variance,
    Length,
    LogSumExp,
    ArgMax,
)
