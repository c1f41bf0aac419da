"""What the operators and functions of equations have in common."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from archdsl.diagnostics.words import counted, listed
from archdsl.layers.arguments import one_or_several, whole
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.fields import Validator
from archdsl.layers.tensor import DType, Layout, Shape, Tensor, common_float
from archdsl.symbols import ValueNeeded, apply, key_of, known, operands_of, same


def _axis(value: Any) -> Any:
    # Which sizes a result has depends on its axes, so generated code cannot leave them open.
    if not known(value):
        raise ValueNeeded(value, reason="chooses an axis")
    return whole(None)(value)


def _axes(value: Any) -> Any:
    if not known(value):
        raise ValueNeeded(value, reason="chooses an axis")
    return one_or_several(_axis)(value)


Axis = Annotated[int | None, Validator(_axis)]
"""None, which a spec cannot give, stands for the feature axis."""
Axes = Annotated[int | Shape | None, Validator(_axes)]


class TensorFunction(Layer):
    """A function of tensors. It has no weights, and generated code writes it as an expression.

    Its rules get tensors of any layout. Unless it says `needs_batch = False`, they all have the
    same batch axis. Its result has a batch axis if any of its inputs has.
    """

    name: ClassVar[str]
    """What a spec calls it."""
    operands: ClassVar[tuple[str, ...]] = ("t",)
    """The tensors that a call gives first, before the arguments in `positional`."""
    takes_list: ClassVar[bool] = False
    """Whether it takes any number of tensors, or one list of them."""
    takes_ids = True
    reads_plain_as = Layout.PLAIN

    @classmethod
    def spelling(cls) -> str:
        return getattr(cls, "name", cls.__name__)

    @property
    def kind(self) -> str:
        return self.name

    @property
    def title(self) -> str:
        """What a message calls it."""
        return self.kind if self.kind.isidentifier() else f"`{self.kind}`"

    def footprint(self, *inputs: Any, **named: Any) -> Any:
        return None

    def misfit(self, code: str, predicate: str, help: str | None = None) -> Misfit:
        return Misfit(code, f"{self.title} {predicate}", help)

    def require_integers(self, x: Tensor) -> None:
        if x.dtype is DType.BOOLEAN:
            help = "a size cannot depend on values: write t * mask, or t if mask else 0"
            raise self.misfit(
                "type", f"needs integers, but {x.describe()} holds booleans", help
            )
        if x.dtype is not DType.INTEGER:
            help = "round them with int(t)"
            raise self.misfit(
                "type", f"needs integers, but {x.describe()} holds floats", help
            )

    def position(self, x: Tensor, axis: int | None) -> int:
        return axis_position(self.title, x, axis)

    def positions(self, x: Tensor, axes: int | Shape | None) -> list[int]:
        found = [self.position(x, axis) for axis in as_tuple(axes)]
        if len(set(found)) < len(found):
            raise Misfit("value", f"{self.kind} is given the same axis twice")
        return found

    def dim(self, x: Tensor, axes: int | Shape | None) -> Any:
        """Axes as PyTorch counts them, with the batch axis if there is one."""
        if isinstance(axes, tuple):
            return tuple(self.dim(x, axis) for axis in axes)
        if axes is None:
            return int(x.is_batched) if x.is_map else -1
        return axes if axes < 0 else axes + x.is_batched

    def mismatch(
        self, tensors: Sequence[Tensor], rule: str, help: str | None = None
    ) -> Misfit:
        return self.misfit(
            "shape-mismatch", f"gets {listed(tensors)}, but {rule}", help
        )


class FloatFunction(TensorFunction):
    """A function that is computed in floats, whatever it gets."""

    def input_dtypes(self, tensors: Sequence[Tensor]) -> list[DType]:
        return [common_float(tensors)] * len(tensors)


def axis_position(user: str, x: Tensor, axis: int | None) -> int:
    """An axis of `x`, counted from 0. None stands for the feature axis."""
    count = len(x.shape)
    if axis is None:
        axis = 0 if x.layout is Layout.FIRST else -1
    if not -count <= axis < count:
        raise Misfit(
            "index",
            f"{user} has no axis {axis} to work on: {x} has {counted(count, 'axis', 'axes')}",
            "axes count from 0, without the batch axis",
        )
    return axis % count


def require_places(
    user: str, index: Tensor, size: int, among: str, from_end: bool = False
) -> None:
    """Refuse integers that are certain to fall outside an axis. With `from_end`, negative ones count back."""
    if not (index.bounds and known(size)):
        return
    low, high = index.bounds
    if high >= size or low < -size * from_end:
        raise Misfit(
            "index",
            f"{user} gets the places {low} to {high}, which do not all lie in {among}",
            f"bring them into range, as with clamp(t, 0, {size - 1}) or t % {size}",
        )


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that these broadcast to by NumPy's rule; None if they do not."""
    count = max(map(len, shapes), default=0)
    result = []
    for sizes in zip(*((1,) * (count - len(shape)) + shape for shape in shapes)):
        others = [size for size in sizes if not same(size, 1)] or [1]
        numbers = {size for size in others if known(size)}
        if len(numbers) > 1:
            return None
        result.append(numbers.pop() if numbers else _largest(others))
    return tuple(result)


def _largest(sizes: list[Any]) -> Any:
    parts = (part for size in sizes for part in operands_of(size, max) or [size])
    first, *others = {key_of(part): part for part in parts}.values()
    return apply(max, first, *others) if others else first


def fits_into(shape: Shape, whole_shape: Shape) -> bool:
    """Whether a shape may broadcast to another without enlarging it."""
    return len(shape) <= len(whole_shape) and not any(
        known(size, full) and size not in (1, full)
        for size, full in zip(shape[::-1], whole_shape[::-1])
    )


def lined_up(slot: str, x: Tensor, axes: int) -> str:
    """The expression for an operand that is to broadcast with a tensor of `axes` axes and a batch axis."""
    missing = axes - len(x.shape)
    return f"{slot}[:{', None' * missing}]" if missing and x.is_batched else slot


def permutation(order: list[int]) -> str:
    """The plainest call that puts a tensor's axes in this order; empty if they are in it."""
    moved = [at for at, axis in enumerate(order) if at != axis]
    if len(moved) == 2:
        return f".transpose({moved[0]}, {moved[1]})"
    return f".permute({', '.join(map(str, order))})" if moved else ""
