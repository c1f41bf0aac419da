"""Tensors that are made from nothing, and so have no batch axis."""

from typing import Annotated, Any, ClassVar

from archdsl.layers.arguments import Flag, Init, Integer, any_number, optional, whole
from archdsl.layers.fields import Validator
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import Bounds, DType, Shape, Tensor
from archdsl.symbols import Sym, ValueNeeded, kind_of, known, same

_NOTHING = Tensor((), batch=None)


def _shape(value: Any) -> Shape:
    if isinstance(value, Sym) and isinstance(value.kind, tuple):
        raise ValueNeeded(value)
    try:
        return tuple(map(whole(1), value if isinstance(value, tuple) else [value]))
    except ValueError:
        raise ValueError("a list of sizes of 1 or more, such as [4, 64]") from None


def _start(value: Any) -> Any:
    try:
        return value if isinstance(value, Init) else any_number(value)
    except ValueError:
        raise ValueError("a number, or an initialiser such as normal(0.02)") from None


def _numbers(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Sym):
        raise ValueNeeded(value)
    if not (isinstance(value, tuple) and kind_of(value)):
        raise ValueError("a list of numbers, such as [0.5, 2]")
    return tuple(value)


class Made(TensorFunction):
    operands = ()
    needs_batch = False
    keeps = "nothing"


class Arange(Made):
    """The integers from 0 up to, but without, `start`; or from `start` to `stop`, as in Python's `range`."""

    name = "arange"
    positional = ("start", "stop", "step")

    start: Integer
    stop: Annotated[int | None, optional(whole(None))] = None
    step: Integer = 1

    def _length(self) -> Any:
        start, stop = (0, self.start) if self.stop is None else (self.start, self.stop)
        if self.step < 0:
            return (start - stop - self.step - 1) // -self.step
        return (stop - start + self.step - 1) // self.step

    def check(self) -> None:
        if self.step == 0 or (known(self._length()) and self._length() < 1):
            raise self.misfit("too-small", f"has no values for ({self.arguments()})")

    def output(self) -> Tensor:
        return _NOTHING.reshaped([self._length()])._replace(dtype=DType.INTEGER)

    def bounds(self) -> Bounds | None:
        first = 0 if self.stop is None else self.start
        last = first + (self._length() - 1) * self.step
        return (last, first) if self.step < 0 else (first, last)

    def formula(self) -> Formula:
        bounds = "{start}" if self.stop is None else "{start}, {stop}"
        if not same(self.step, 1):
            bounds = f"{'0, ' * (self.stop is None)}{bounds}, {{step}}"
        return Formula(f"torch.arange({bounds}, device={{device}})", **vars(self))


class ListTensor(Made):
    """A list of numbers, or of such lists, as a tensor. Beside an operator, the list alone will do."""

    name = "tensor"
    positional = ("values",)

    values: Annotated[tuple[Any, ...], Validator(_numbers)]

    def _flattened(self) -> tuple[Shape, list[Any]]:
        shape: list[int] = []
        level: list[Any] = [self.values]
        while any(isinstance(item, tuple) for item in level):
            lengths = {len(item) if isinstance(item, tuple) else 0 for item in level}
            if len(lengths) > 1 or 0 in lengths:
                raise self.misfit("value", "needs rows of one length, and no empty one")
            shape += lengths
            level = [inner for item in level for inner in item]
        return tuple(shape), level

    @property
    def title(self) -> str:
        return "a list that is used as a tensor"

    def check(self) -> None:
        self._flattened()

    def output(self) -> Tensor:
        shape, numbers = self._flattened()
        kinds = set(map(kind_of, numbers))
        dtype = (
            DType.FLOAT32
            if float in kinds
            else DType.INTEGER
            if int in kinds
            else DType.BOOLEAN
        )
        return _NOTHING.reshaped(shape)._replace(dtype=dtype)

    def bounds(self) -> Bounds | None:
        _, numbers = self._flattened()
        return (int(min(numbers)), int(max(numbers))) if known(*numbers) else None

    def formula(self) -> Formula:
        return Formula("torch.tensor({values}, device={device})", values=self.values)


class Full(Made):
    """A tensor that has one value everywhere."""

    name = "full"
    positional = ("shape", "value")

    shape: Annotated[Shape, Validator(_shape)]
    value: Annotated[float, Validator(any_number)]

    def output(self) -> Tensor:
        dtype = DType.INTEGER if kind_of(self.value) is int else DType.FLOAT32
        return _NOTHING.reshaped(self.shape)._replace(dtype=dtype)

    def bounds(self) -> Bounds | None:
        return (int(self.value),) * 2 if type(self.value) is int else None

    def formula(self) -> Formula:
        return Formula("torch.full({shape}, {value}, device={device})", **vars(self))


class Stored(Made):
    """A tensor in the `state_dict`. Its own path is its key, so its one entry has the empty name."""

    positional = ("shape", "init")
    is_learned: ClassVar[bool]

    shape: Annotated[Shape, Validator(_shape)]
    init: Annotated[Any, optional(_start)] = None

    def check(self) -> None:
        if (
            isinstance(self.init, Init)
            and self.init.needs_matrix
            and len(self.shape) < 2
        ):
            raise self.misfit(
                "value",
                f"cannot start as {self.init}, which needs two axes or more",
                "use a number or normal(std)",
            )

    def output(self) -> Tensor:
        return _NOTHING.reshaped(self.shape)

    def weights(self) -> dict[str, Shape]:
        return {"": self.shape} if self.is_learned else {}

    def buffers(self) -> dict[str, Shape]:
        return {} if self.is_learned else {"": self.shape}

    def first_value(self) -> Formula:
        """The expression for the tensor that the constructor stores."""
        sizes = {f"size{at}": size for at, size in enumerate(self.shape)}
        listed = ", ".join(f"{{{name}}}" for name in sizes) or "()"
        if isinstance(self.init, Init):
            template = self.init.fill.replace("{0}", f"torch.empty({listed})")
            return Formula(template, std=self.init.std, **sizes)
        for number, function in enumerate(["zeros", "ones"]):
            if known(self.init) and self.init == number:
                return Formula(f"torch.{function}({listed})", **sizes)
        value = "torch.nan" if self.init is None else "{value}"
        if isinstance(self.init, Sym):
            value = "float({value})"
        start = float(self.init) if type(self.init) is int else self.init
        return Formula(f"torch.full({{shape}}, {value})", shape=self.shape, value=start)

    def arguments(self) -> str:
        return str(list(self.shape))


class Param(Stored):
    """A learned tensor. Its key is its `where` name or its label. `init` is a number or an initialiser."""

    name = "Param"
    is_learned = True

    init: Annotated[Any, Validator(_start)]


class Buffer(Stored):
    """A tensor that is stored like a `Param`, but not learned.

    Without `init` it has no values until weights are loaded, and running without them is an error.
    With `integers=true` it holds integers, such as places in a table, which no dtype rounds.
    """

    name = "Buffer"
    is_learned = False

    integers: Flag = False

    def check(self) -> None:
        super().check()
        if self.integers and not (self.init is None or kind_of(self.init) is int):
            raise self.misfit(
                "value", f"holds integers, so cannot start as {self.init}"
            )

    def output(self) -> Tensor:
        dtype = DType.INTEGER if self.integers else DType.FLOAT
        return super().output()._replace(dtype=dtype)

    def first_value(self) -> Formula:
        if not self.integers:
            return super().first_value()
        value = "torch.iinfo(torch.long).min" if self.init is None else "{value}"
        template = f"torch.full({{shape}}, {value})"
        return Formula(template, shape=self.shape, value=self.init)


FUNCTIONS: tuple[type[TensorFunction], ...] = (Arange, Full, ListTensor, Param, Buffer)
