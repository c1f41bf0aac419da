"""What is known of a loop without running it: its length, and the sizes in each round."""

from collections.abc import Callable
from typing import Any

from archdsl.layers import Tensor
from archdsl.symbols import (
    Sym,
    Undecided,
    Variable,
    choose,
    opaque,
    same,
    variables_of,
)


def form_of(x: Tensor) -> tuple[object, ...]:
    """All that the choice of PyTorch classes depends on."""
    return x.layout, x.rank, x.patches


def counter_of(target: Any, items: Any) -> Variable | None:
    """The variable in a `for` that counts its rounds from 0, if there is one."""
    form = getattr(items, "form", None)
    index = (
        target[0] if form == "enumerate({})" and isinstance(target, tuple) else target
    )
    counts = (
        form in ("enumerate({})", "range({})")
        and isinstance(index, Variable)
        and index.kind is int
    )
    return index if counts and index.name != "_" else None


def length_of(items: Any) -> Any:
    if isinstance(items, tuple):
        return len(items)
    if items.form == "range({})":
        return items.operands[0]
    if items.form in ("enumerate({})", "enumerate({}, {})"):
        return length_of(items.operands[0])
    is_iterator = (items.form or "").startswith(("zip(", "reversed("))
    return Sym("len(tuple({}))" if is_iterator else "len({})", (items,))


class Rounds:
    """The tensor that each round of a loop gets, and the one after the last."""

    def __init__(
        self,
        x: Tensor,
        index: Variable,
        length: Any,
        targets: frozenset[Variable],
        run: Callable[[Tensor], Tensor],
    ) -> None:
        self._index, self._length = index, length
        probes: dict[int, Any] = {}
        while True:
            given = x._replace(
                shape=tuple(probes.get(axis, size) for axis, size in enumerate(x.shape))
            )
            result = run(given)
            if form_of(result) != form_of(x):
                raise Undecided(index)
            changed = [
                axis
                for axis, size in enumerate(x.shape)
                if axis not in probes and not same(size, result.shape[axis])
            ]
            if not changed:
                break
            probes |= {axis: Variable("size", origin=index.origin) for axis in changed}
        self._changing = targets | {index, *probes.values()}
        self._sources = (
            x.shape,
            length,
            *(variables_of(result.shape) - self._changing),
        )

        formulas = {
            axis: self._formulas(x.shape[axis], probe, result.shape[axis])
            for axis, probe in probes.items()
        }
        features = x.rank if x.feature_axis == -1 else 0
        self.features_change = features in probes
        self.features_have_formula = formulas.get(features) is not None
        sizes = [
            (formulas[axis] or (opaque(index), opaque(*self._sources)))
            if axis in probes
            else (size, size)
            for axis, size in enumerate(x.shape)
        ]
        self.inside, self.after = (x._replace(shape=shape) for shape in zip(*sizes))

    def _formulas(self, first: Any, given: Any, result: Any) -> tuple[Any, Any] | None:
        growth = result - given
        if not variables_of(growth) & self._changing:
            return first + self._index * growth, first + self._length * growth
        if not variables_of(result) & self._changing:
            return choose(self._index == 0, first, result), choose(
                self._length > 0, result, first
            )
        return None
