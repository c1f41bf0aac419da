"""What is known of a loop without running it: its length, and the sizes in each round."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from archdsl.layers import Tensor
from archdsl.lower.steps import LoopCounter
from archdsl.symbols import (
    Unknown,
    ValueNeeded,
    Variable,
    apply,
    choose,
    operands_of,
    same,
    variables_of,
)
from archdsl.wiring.converting import depth


def form_of(x: Tensor) -> tuple[object, ...]:
    """All that the choice of PyTorch classes depends on."""
    return x.layout, len(x.shape), x.patches, x.dtype, depth(x)


def counter_of(target: Any, items: Any) -> Variable | None:
    """The variable in a `for` that counts its rounds from 0, if there is one."""
    if isinstance(target, tuple):
        index, arguments = target[0], operands_of(items, enumerate)
    else:
        index, arguments = target, operands_of(items, range)
    counts = len(arguments) == 1 and isinstance(index, Variable) and index.name != "_"
    return index if counts else None


def length_of(items: Any) -> Any:
    if isinstance(items, tuple):
        return len(items)
    if len(bounds := operands_of(items, range)) == 1:
        return bounds[0]
    if numbered := operands_of(items, enumerate):
        return length_of(numbered[0])
    return apply(
        len, apply(tuple, items) if operands_of(items, zip, reversed) else items
    )


class Recurrence(NamedTuple):
    """A size that starts as `first`, and that each round changes from `old` to `new`."""

    first: Any
    old: Variable
    new: Any
    counter: LoopCounter
    target: Any
    items: Any


class RecurringSize(Unknown):
    """A size after so many rounds of a loop.

    Generated code has no expression for it, but algebra may find one.
    """

    def __init__(self, recurrence: Recurrence, rounds: Any, *sources: object) -> None:
        super().__init__(*sources)
        self.recurrence, self.rounds = recurrence, rounds


class Rounds:
    """The tensor that each round of a loop gets, and the one after the last.

    `run` gives the result of one round. It is run with a variable for each size that changes.
    """

    def __init__(
        self,
        x: Tensor,
        counter: LoopCounter,
        target: Any,
        items: Any,
        run: Callable[[Tensor], Tensor],
    ) -> None:
        index, start, length = counter
        probes: dict[int, Any] = {}
        while True:
            shape = tuple(probes.get(axis, size) for axis, size in enumerate(x.shape))
            result = run(x._replace(shape=shape))
            if form_of(result) != form_of(x):
                raise ValueNeeded(
                    index, reason="changes the kind of tensor between rounds"
                )
            changed = [
                axis
                for axis, size in enumerate(x.shape)
                if axis not in probes and not same(size, result.shape[axis])
            ]
            if not changed:
                break
            probes |= {axis: Variable("size", origin=index.origin) for axis in changed}

        changing = variables_of(target) | {index, *probes.values()}
        sources = (x.shape, length, *(variables_of(result.shape) - changing))
        inside, after = list(x.shape), list(x.shape)
        for axis, probe in probes.items():
            first, new = x.shape[axis], result.shape[axis]
            if not variables_of(growth := new - probe) & changing:
                inside[axis] = first + (index - start) * growth
                after[axis] = first + length * growth
            elif not variables_of(new) & changing:
                inside[axis] = choose(index == start, first, new)
                after[axis] = choose(length > 0, new, first)
            else:
                recurrence = Recurrence(first, probe, new, counter, target, items)
                inside[axis] = cast(
                    "int", RecurringSize(recurrence, index - start, index)
                )
                after[axis] = cast("int", RecurringSize(recurrence, length, *sources))
        self.inside = x._replace(shape=tuple(inside))
        self.after = x._replace(shape=tuple(after))
        self.features_change = (x.rank if x.feature_axis == -1 else 0) in probes
