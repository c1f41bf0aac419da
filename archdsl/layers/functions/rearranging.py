"""`Rearrange`: an einops pattern, written as PyTorch's own views."""

from itertools import count
from math import prod
from typing import Annotated, Any, NamedTuple

from archdsl.diagnostics.words import counted, listed
from archdsl.layers.arguments import whole
from archdsl.layers.axis_maps import AxisMap
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.fields import BadArgument, Validator
from archdsl.layers.functions.base import permutation
from archdsl.layers.functions.factors import product, quotient
from archdsl.layers.functions.patterns import (
    ELLIPSIS,
    Group,
    Side,
    names_in,
    parse_pattern,
    repeated,
    spare_axes,
    written_out,
)
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import Bounds, Layout, Tensor, differ
from archdsl.symbols import known


def _pattern(value: Any) -> str:
    if type(value) is not str:
        raise ValueError('a pattern in quotes, such as "t (h d) → h t d"')
    (before, *others), after = parse_pattern(value)
    if others:
        raise ValueError("a pattern for one tensor, without a comma")
    if twice := repeated(before) + repeated(after):
        raise ValueError(f"a pattern that has `{twice[0]}` once on each side")
    axes = [axis for group in before for axis in group]
    if lost := [axis for axis in axes if axis not in names_in(after)]:
        raise ValueError(
            f"a pattern that names each axis of its left on its right too, but `{lost[0]}` is not there"
        )
    if ELLIPSIS in names_in(after) and (ELLIPSIS,) not in before:
        raise ValueError("a pattern that has ... on its left too, outside brackets")
    return value


class _Sides(NamedTuple):
    before: Side
    after: Side


class Rearrange(Layer):
    """Moves, splits and joins axes by an einops pattern that leaves out the batch axis.

    `Rearrange("c (h p) (w q) → (h w) (p q c)", p=16, q=16)` cuts an image into patches. Give the
    sizes that cannot be worked out by name. A new axis repeats the values. The result is plain.
    """

    positional = ("pattern",)
    internal_fields = ("sizes",)
    takes_any_name = True
    takes_ids = True
    reads_plain_as = Layout.PLAIN
    needs_batch = False
    keeps = "nothing"

    pattern: Annotated[str, Validator(_pattern)]
    sizes: Annotated[tuple[tuple[str, int], ...], Validator(tuple)] = ()

    def __init__(self, /, **given: Any) -> None:
        """Every argument but `pattern` is the size of an axis."""
        own = {"pattern": given.pop("pattern")} if "pattern" in given else {}
        sizes = []
        for name, value in given.items():
            try:
                sizes.append((name, whole(1)(value)))
            except ValueError as error:
                raise BadArgument("", f"the size `{name}` must be {error}") from None
        super().__init__(**own, sizes=sizes)

    def _misfit(self, code: str, message: str, help: str | None = None) -> Misfit:
        return Misfit(code, f'Rearrange("{self.pattern}") {message}', help)

    def _sides(self, x: Tensor) -> _Sides:
        (before,), after = parse_pattern(self.pattern)
        spare = spare_axes(before, len(x.shape))
        if spare is None:
            has_batch = len(before) == len(x.shape) + 1
            raise self._misfit(
                "shape-mismatch",
                f"is for {counted(len(before), 'axis', 'axes')}, but gets {x}",
                "leave out the batch axis" if has_batch else None,
            )
        return _Sides(written_out(before, spare), written_out(after, spare))

    def check(self, x: Tensor) -> None:
        before, after = self._sides(x)
        given: dict[Any, int] = dict(self.sizes)
        if idle := given.keys() - set(names_in(after)):
            raise self._misfit("call", f"has no axis `{min(idle)}`")
        new = [name for name in names_in(after) if name not in names_in(before)]
        if missing := [name for name in new if name not in given]:
            help = f"to repeat the values along it, add {missing[0]}=…"
            raise self._misfit(
                "call", f"has no size for the new axis `{missing[0]}`", help
            )
        for group, size in zip(before, x.shape):
            self._check_group(group, size, given, x)

    def _check_group(
        self, group: Group, size: int, given: dict[Any, int], x: Tensor
    ) -> None:
        free = [f"`{name}`" for name in group if name not in given]
        fixed = prod(given.get(name, 1) for name in group)
        text = f"({' '.join(map(str, group))})" if group else "1"
        if free[1:]:
            help = "give all but one of them by name"
            raise self._misfit("call", f"cannot work out both {listed(free)}", help)
        if not free and differ(size, fixed):
            message = f"needs {fixed} for {text}, but that axis of {x} is {size}"
            raise self._misfit("shape-mismatch", message)
        if known(size, fixed) and size % fixed:
            below = size - size % fixed
            nearest = listed(filter(None, [below, below + fixed]), "or")
            misfit = self._misfit(
                "not-divisible",
                f"cannot split the {size} of {x} into {text}",
                f"that size must be a multiple of {fixed}, such as {nearest}",
            )
            misfit.division = size, fixed
            raise misfit

    def output(self, x: Tensor) -> Tensor:
        before, after = self._sides(x)
        sizes: dict[Any, Any] = dict(self.sizes)
        for group, size in zip(before, x.shape):
            rest = quotient(size, prod(sizes.get(name, 1) for name in group))
            sizes = dict.fromkeys(group, rest) | sizes
        return x.reshaped(
            product(sizes.get(axis, axis) for axis in group) for group in after
        )

    def bounds(self, x: Tensor) -> Bounds | None:
        return x.bounds

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        before, after = self._sides(x)
        return [
            tuple(
                after.index(g) if len(g) == 1 and g in after else None for g in before
            )
        ]

    def footprint(self, x: Tensor) -> None:
        return None

    def formula(self, x: Tensor) -> Formula:
        (before, after), first = self._sides(x), int(x.is_batched)
        given: dict[Any, Any] = dict(self.sizes)
        values: dict[str, Any] = {}
        numbers = count()

        def slot(value: Any) -> str:
            values[name := f"sizes{next(numbers)}"] = value
            return f"{{{name}}}"

        text = "{0}"
        for at, group in reversed(list(enumerate(before, first))):
            if group[1:]:
                sizes = tuple(given.get(name, -1) for name in group)
                text += f".unflatten({at}, {slot(sizes)})"
            elif not group:
                text += f".squeeze({at})"

        old = names_in(before)
        axes = [axis for group in after for axis in group or (1,)]
        order = [first + old.index(str(axis)) for axis in axes if axis in old]
        text += permutation([0] * first + order)
        for at, axis in enumerate(axes, first):
            text += f".unsqueeze({at})" * (axis not in old)
        if any(axis not in (1, *old) for axis in axes):
            sizes = tuple(-1 if axis in old else given.get(axis, axis) for axis in axes)
            text += f".expand({slot((-1,) * first + sizes)})"

        for at, group in enumerate(after, first):
            if group[1:]:
                is_last = at - first == len(after) - 1
                text += f".flatten({at}{'' if is_last else f', {at + len(group) - 1}'})"
        return Formula(text, **values)

    def arguments(self) -> str:
        sizes = (f"{name}={size}" for name, size in self.sizes)
        return ", ".join([f'"{self.pattern}"', *sizes])


LAYERS: tuple[type[Layer], ...] = (Rearrange,)
