"""Matrix products and Einstein sums."""

from collections.abc import Iterator, Sequence
from math import prod
from string import ascii_letters
from typing import Annotated, Any

from archdsl import limits
from archdsl.diagnostics.words import counted
from archdsl.layers.axis_maps import AxisMap, AxisUse, broadcast_to, kept
from archdsl.layers.fields import Validator
from archdsl.layers.functions.base import (
    FloatFunction,
    TensorFunction,
    broadcast,
    lined_up,
)
from archdsl.layers.functions.patterns import (
    ELLIPSIS,
    names_in,
    parse_pattern,
    repeated,
    spare_axes,
    written_out,
)
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import Bounds, Tensor, differ
from archdsl.symbols import known


class SwapLastAxes(TensorFunction):
    name = ".T"
    needs_batch = False
    keeps = "nothing"
    is_view = True

    def check(self, x: Tensor) -> None:
        if len(x.shape) < 2:
            message = f"swaps the last two axes, but gets {x.describe()}"
            raise self.misfit("layout", message, "to make a column, write v[:, none]")

    def output(self, x: Tensor) -> Tensor:
        return x.reshaped((*x.shape[:-2], x.shape[-1], x.shape[-2]))

    def bounds(self, x: Tensor) -> Bounds | None:
        return x.bounds

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        *leading, rows, columns = kept(x)
        return [(*leading, columns, rows)]

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}.mT")


class MatMul(FloatFunction):
    """`a @ b`, as in NumPy."""

    name = "@"
    needs_batch = False

    def check(self, a: Tensor, b: Tensor) -> None:
        if not (a.shape and b.shape):
            raise self.mismatch([a, b], "a scalar has no rows", "to scale, write *")
        columns, rows = a.shape[-1], b.shape[-2:][0]
        if differ(columns, rows):
            fits_swapped = len(b.shape) > 1 and not differ(columns, b.shape[-1])
            raise self.mismatch(
                [a, b],
                f"the {columns} columns of the first must match the {rows} rows of the second",
                "swap the last two axes of the second with .T"
                if fits_swapped
                else f"bring the first to {rows} columns, as with (t → Linear({rows}))",
            )
        if broadcast([a.shape[:-2], b.shape[:-2]]) is None:
            raise self.mismatch(
                [a, b],
                "the axes before the last two must be equal or 1",
                "for every pair of them, add an axis of size 1, as in t[:, none]",
            )

    def output(self, a: Tensor, b: Tensor) -> Tensor:
        leading = broadcast([a.shape[:-2], b.shape[:-2]]) or ()
        return a.reshaped((*leading, *a.shape[-2:-1], *b.shape[1:][-1:]))

    def macs(self, a: Tensor, b: Tensor) -> int:
        return prod(self.output(a, b).shape) * a.shape[-1]

    def axis_maps(self, a: Tensor, b: Tensor) -> list[AxisMap]:
        axes = list(kept(self.output(a, b)))
        columns = [axes.pop()] if b.shape[1:] else []
        rows = [axes.pop()] if a.shape[1:] else []
        return [
            broadcast_to(a.shape, (*axes, *rows, "inner")),
            broadcast_to(b.shape, (*axes, "inner", *columns)),
        ]

    def formula(self, a: Tensor, b: Tensor) -> Formula:
        if not b.is_batched and len(b.shape) <= 2:
            return Formula("{0} @ {1}")
        # PyTorch would take a batch of vectors for a matrix, so each becomes a row or a column.
        is_row, is_column = (x.is_batched and len(x.shape) == 1 for x in (a, b))
        axes = max(len(a.shape), len(b.shape), 2)
        left = lined_up("{0}", a, axes)
        right = lined_up("{1}", b, axes - is_column) + "[..., None]" * is_column
        squeezed = ".squeeze(-2)" * is_row + ".squeeze(-1)" * is_column
        return Formula(f"({left} @ {right}){squeezed}")


def _einsum_pattern(value: Any) -> str:
    if type(value) is not str:
        raise ValueError('a pattern in quotes, such as "t d, t e → d e"')
    inputs, output = parse_pattern(value)
    for side in (*inputs, output):
        if any(len(group) != 1 for group in side) or len(names_in(side)) != len(side):
            raise ValueError("a pattern of names alone, without sizes or groups")
    named = {name for side in inputs for name in names_in(side)}
    if twice := repeated(output):
        raise ValueError(f"a pattern that has `{twice[0]}` once in its result")
    if new := [name for name in names_in(output) if name not in named]:
        hint = (
            "; put spaces between the names"
            if set(new[0]) <= set("".join(named))
            else ""
        )
        raise ValueError(f"a pattern that has `{new[0]}` on its left too{hint}")
    return value


class Einsum(FloatFunction):
    """The product of its tensors, summed over each axis that the result leaves out.

    Axis names are words, with spaces between them. Axes of one name must be equal or 1.
    """

    name = "einsum"
    leading_arguments = ("pattern",)
    takes_list = True
    needs_batch = False

    pattern: Annotated[str, Validator(_einsum_pattern)]

    def _names(self, tensors: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
        """The name of each axis of each tensor, and those of the result."""
        inputs, output = parse_pattern(self.pattern)
        if len(inputs) != len(tensors):
            message = f"has a pattern for {counted(len(inputs), 'tensor')}, but gets {len(tensors)}"
            raise self.misfit("call", message)
        spares = []
        for side, x in zip(inputs, tensors):
            spare = spare_axes(side, len(x.shape))
            if spare is None:
                names = " ".join(names_in(side))
                raise self.mismatch(
                    tensors,
                    f'"{names}" does not name the {counted(len(x.shape), "axis", "axes")} of {x}',
                    "put spaces between the names, and leave out the batch axis",
                )
            spares.append(spare)
        return (
            [names_in(written_out(*each)) for each in zip(inputs, spares)],
            names_in(written_out(output, max(spares))),
        )

    def _sizes(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for names, x in zip(self._names(tensors)[0], tensors):
            own = dict(zip(names, x.shape))
            for name, size in zip(names, x.shape):
                # Only the axes of different tensors broadcast.
                is_uneven = differ(own[name], size)
                other = own[name] if is_uneven else sizes.get(name, size)
                both = broadcast([(other,), (size,)])
                if is_uneven or both is None:
                    shown = ELLIPSIS if name.startswith(ELLIPSIS) else name
                    rule = f'`{shown}` in "{self.pattern}" cannot be both {other} and {size}'
                    help = "give axes of different sizes different names"
                    raise self.mismatch(tensors, rule, help)
                sizes[name] = both[0]
        return sizes

    def check(self, *tensors: Tensor) -> None:
        if len(self._sizes(tensors)) >= len(ascii_letters):
            message = f"has too many axes: the limit is {len(ascii_letters) - 1}"
            raise self.misfit("limit", message)
        if any(x.is_batched for x in tensors):
            return
        for size, _ in self._products(tensors):
            if known(size) and size > limits.CONSTANT_VALUES:
                message = "depends on no input and holds too many values on its way"
                limit = f"the limit is {limits.CONSTANT_VALUES:,}"
                raise self.misfit("limit", f"{message}: {limit}")

    def output(self, *tensors: Tensor) -> Tensor:
        sizes = self._sizes(tensors)
        return tensors[0].reshaped(sizes[name] for name in self._names(tensors)[1])

    def _products(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
        """The size and the MACs of each product, from left to right as PyTorch works."""
        sizes, (inputs, output) = self._sizes(tensors), self._names(tensors)
        held = set(inputs[0])
        for at in range(1, len(inputs)):
            new, later = set(inputs[at]), set(output).union(*inputs[at + 1 :])
            summed, held = (held & new) - later, (held | new) & later
            size = prod(sizes[name] for name in held)
            yield size, size * prod(sizes[name] for name in summed) if summed else 0

    def macs(self, *tensors: Tensor) -> int:
        """A product that sums nothing is not counted."""
        return sum(macs for _, macs in self._products(tensors))

    def axis_maps(self, *tensors: Tensor) -> list[AxisMap]:
        inputs, output = self._names(tensors)
        uses: dict[str, AxisUse] = {name: at for at, name in enumerate(output)}
        # A diagonal takes its cells from two axes at once.
        uses |= {x: None for names in inputs for x in names if names.count(x) > 1}
        return [tuple(uses.get(name, name) for name in names) for names in inputs]

    def formula(self, *tensors: Tensor) -> Formula:
        inputs, output = self._names(tensors)
        letters: dict[str, str] = {}
        for name in (*self._sizes(tensors), ""):
            wishes = (*(name or "b"), *ascii_letters)
            letters[name] = next(
                each
                for each in wishes
                if each in ascii_letters and each not in letters.values()
            )

        def spelled(names: list[str], is_batched: bool) -> str:
            return "".join(letters[name] for name in [""] * is_batched + names)

        left = ",".join(
            spelled(names, x.is_batched) for names, x in zip(inputs, tensors)
        )
        right = spelled(output, any(x.is_batched for x in tensors))
        operands = ", ".join(f"{{{number}}}" for number in range(len(tensors)))
        return Formula(f'torch.einsum("{left}->{right}", {operands})')

    def arguments(self) -> str:
        return f'"{self.pattern}"'


FUNCTIONS: tuple[type[TensorFunction], ...] = (Einsum,)
