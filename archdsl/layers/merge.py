"""Layers that join branches. Their rules take one tensor for each."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from archdsl.diagnostics.words import listed
from archdsl.layers.arguments import Flag
from archdsl.layers.axis_maps import AxisMap, Sliding, feature_position, kept
from archdsl.layers.base import Kept, Layer, Misfit
from archdsl.layers.fields import Validator
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import (
    AXIS_NAMES,
    DType,
    Layout,
    Tensor,
    common_dtype,
    differ,
)
from archdsl.symbols import ValueNeeded, apply, known, opaque, same

Branches = Sequence[Tensor]


class Merge(Layer):
    """A layer whose inputs are the results of its branches."""

    most_branches: ClassVar[int | None] = None
    keeps: ClassVar[Kept] = "nothing"

    def _mismatch(
        self, branches: Branches, result: Tensor | None = None, rule: str = ""
    ) -> Misfit:
        alike = len({branch.layout for branch in branches}) == 1
        shapes = listed(
            branches if alike else [branch.describe() for branch in branches]
        )
        return Misfit(
            "shape-mismatch",
            f"the branches of {self.kind} give {shapes}{rule}",
            result=result,
        )

    def _require_one_layout(self, branches: Branches, aligned: Branches) -> None:
        if len({(branch.layout, len(branch.shape)) for branch in aligned}) > 1:
            raise self._mismatch(branches)


def _agreed(sizes: tuple[int, ...]) -> int:
    """The size that all branches give, in its simplest form; unknown if they disagree."""
    numbers = [size for size in sizes if known(size)]
    return opaque() if len(set(numbers)) > 1 else (numbers or sizes)[0]


def _disagree(sizes: tuple[int, ...]) -> bool:
    return len({size for size in sizes if known(size)}) > 1


class Arithmetic(Merge):
    reads_plain_as = Layout.PLAIN
    operator: ClassVar[str]

    def _broadcasts(self) -> bool:
        return True

    def _aligned(self, branches: Branches) -> Branches:
        """The branches, each vector given the other axes of the widest branch."""
        if not self._broadcasts():
            return branches
        widest = max(branches, key=lambda branch: branch.rank)
        ones = [1] * widest.rank
        return [
            widest.resized(branch.features, ones) if branch.is_vector else branch
            for branch in branches
        ]

    def _axes(self, branches: Branches) -> list[tuple[int, ...]]:
        axes = list(zip(*(branch.shape for branch in self._aligned(branches))))
        if not self._broadcasts():
            return axes
        return [
            tuple(size for size in sizes if not same(size, 1)) or (1,) for sizes in axes
        ]

    def check(self, *branches: Tensor) -> None:
        self._require_one_layout(branches, self._aligned(branches))
        if any(map(_disagree, self._axes(branches))):
            raise self._mismatch(branches, self.output(*branches))

    def output(self, *branches: Tensor) -> Tensor:
        size_of = _broadcast if self._broadcasts() else _agreed
        return self._aligned(branches)[0]._replace(
            shape=tuple(map(size_of, self._axes(branches)))
        )

    def axis_maps(self, *branches: Tensor) -> list[AxisMap]:
        y = self.output(*branches)
        return [(feature_position(y),) if x.is_vector else kept(x) for x in branches]

    def formula(self, *branches: Tensor) -> Formula:
        result = self.output(*branches)
        spread = ", ".join(["None"] * result.rank)
        index = f"[:, :, {spread}]" if result.is_map else f"[:, {spread}]"
        operands = (
            f"{{{number}}}{index if branch.rank < result.rank else ''}"
            for number, branch in enumerate(branches)
        )
        return Formula(f" {self.operator} ".join(operands))


def _broadcast(sizes: tuple[int, ...]) -> Any:
    if any(map(known, sizes)):
        return _agreed(sizes)
    return reduce(lambda a, b: a if same(a, b) else apply(max, a, b), sizes)


class Add(Arithmetic):
    """The sum of its branches, each fed the current tensor.

    Their shapes must be equal unless `broadcast=true`."""

    operator = "+"

    broadcast: Flag = False

    def _broadcasts(self) -> bool:
        return self.broadcast

    def _mismatch(
        self, branches: Branches, result: Tensor | None = None, rule: str = ""
    ) -> Misfit:
        misfit = super()._mismatch(branches, result, rule)
        wider = {branch for branch in branches if not branch.is_vector}
        features = tuple(branch.features for branch in branches)
        if len(wider) == 1 and not (self.broadcast or _disagree(features)):
            misfit.help = "to use the vector at every position, add broadcast=true"
        return misfit


class Sub(Add):
    """The first of two branches minus the second. Their shapes must be equal unless `broadcast=true`."""

    operator = "-"
    most_branches = 2


class Res(Add):
    """A residual connection: the body plus the shortcut.

    If `when` is false it is the body alone. A labelled item may stand for `shortcut=`, and one
    left out by `if` is `Id`.
    """


class Mul(Arithmetic):
    """The product of its branches. Sizes of 1 broadcast, and a vector lines up with the feature axis."""

    operator = "*"
    keeps = "input"


def _concat_axis(value: Any) -> Any:
    if not known(value):
        raise ValueNeeded(value, reason="chooses an axis")
    if type(value) is not int and value not in ("features", *AXIS_NAMES[3], "length"):
        raise ValueError('a number, "features", "height", "width", "depth" or "length"')
    return value


class Concat(Merge):
    """Its branches side by side, along the features unless `axis` gives another axis.

    `axis` is a number, `"height"`, `"width"`, `"depth"` or `"length"`.
    """

    takes_ids = True
    reads_plain_as = Layout.PLAIN
    needs_batch = False

    axis: Annotated[int | str, Validator(_concat_axis)] = "features"

    def input_dtypes(self, tensors: Branches) -> list[DType]:
        return [common_dtype(tensors)] * len(tensors)

    def _position(self, x: Tensor) -> int:
        if isinstance(self.axis, int):
            return self.axis % len(x.shape)
        if self.axis == "features":
            return 0 if x.layout is Layout.FIRST else len(x.shape) - 1
        return AXIS_NAMES[x.rank].index(self.axis) + (x.layout is Layout.FIRST)

    def _check_axis(self, x: Tensor) -> None:
        count = len(x.shape)
        if isinstance(self.axis, int) or not count:
            if not (count and -count <= int(self.axis) < count):
                message = f"Concat has no axis {self.axis} to work on in {x.describe()}"
                raise Misfit("index", message, "to join along a new axis, use stack")
            return
        has_layout = x.layout in (Layout.FIRST, Layout.LAST)
        names = ("features", *(AXIS_NAMES.get(x.rank, ()) if has_layout else ()))
        if self.axis not in names:
            choices = listed((f'"{name}"' for name in names), "or")
            message = f"{x.describe()} has no {self.axis} axis"
            raise Misfit("value", message, f"use {choices}")

    def check(self, *branches: Tensor) -> None:
        x, *others = branches
        # A numbered axis means the same in every layout.
        if isinstance(self.axis, str) or len({len(y.shape) for y in branches}) > 1:
            self._require_one_layout(branches, branches)
        self._check_axis(x)
        position = self._position(x)
        joined = f"axis {self.axis}" if isinstance(self.axis, int) else self.axis
        for other in others:
            if any(
                differ(a, b)
                for axis, (a, b) in enumerate(zip(x.shape, other.shape))
                if axis != position
            ):
                raise self._mismatch(
                    branches,
                    self.output(*branches),
                    f", but only their {joined} may differ",
                )

    def output(self, *branches: Tensor) -> Tensor:
        x = branches[0]
        position = self._position(x)
        axes = enumerate(zip(*(branch.shape for branch in branches)))
        if any(branch.layout is not x.layout for branch in branches):
            x = x.reshaped(x.shape)
        return x._replace(
            shape=tuple(
                sum(sizes) if axis == position else _agreed(sizes)
                for axis, sizes in axes
            )
        )

    def axis_maps(self, *branches: Tensor) -> list[AxisMap]:
        at = self._position(branches[0])
        starts = accumulate((x.shape[at] for x in branches), initial=0)
        return [kept(x, [at], Sliding(at, n)) for x, n in zip(branches, starts)]

    def formula(self, *branches: Tensor) -> Formula:
        x = branches[0]
        operands = ", ".join(f"{{{number}}}" for number in range(len(branches)))
        is_last = self.axis in ("features", -1) and self._position(x) > 0
        dim = -1 if is_last else self._position(x) + x.is_batched
        return Formula.call("torch.cat", f"[{operands}]", dim=dim)


LAYERS: tuple[type[Layer], ...] = (Add, Sub, Mul, Concat, Res)
