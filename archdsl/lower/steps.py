"""The steps that only generated code has: an `if` and a `for` on values that are not known."""

from typing import Any, NamedTuple

from archdsl.records import record
from archdsl.symbols import Sym, Variable
from archdsl.wiring.circuit import CompoundStep, Step, Wire


class Arm(NamedTuple):
    steps: list[Step]
    output: Wire


@record
class IfStep(Step):
    condition: Sym
    arms: tuple[Arm, Arm]
    accumulator: Variable | None
    """The variable of an enclosing loop that each arm leaves its number of features in."""

    def nested(self) -> list[Step]:
        return [*self.arms[0].steps, *self.arms[1].steps]


class LoopCounter(NamedTuple):
    """`variable` counts the `length` rounds of a loop, starting at `start`."""

    variable: Variable
    start: int
    length: Any


class Accumulator(NamedTuple):
    """A variable that holds the number of features, with its values before the loop and after a round."""

    variable: Variable
    first: Any
    next: Any


@record
class LoopStep(CompoundStep):
    """Each round takes `carried` and gives `result`."""

    target: Any
    """A `Variable` or tuples of them, which run over `items`; None for a repeat."""
    items: Any
    counter: LoopCounter
    carried: Wire
    result: Wire
    accumulator: Accumulator | None = None


def variables_in(target: Any) -> list[Variable]:
    """The variables that the target of a `for` sets."""
    if isinstance(target, tuple):
        return [variable for inner in target for variable in variables_in(inner)]
    return [] if target is None else [target]
