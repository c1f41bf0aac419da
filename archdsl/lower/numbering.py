"""Number the steps of a class. A number may depend on conditions and on the round of a loop."""

from collections.abc import Collection
from typing import Any, NamedTuple

from archdsl.lower.steps import IfStep, LoopStep
from archdsl.symbols import Unknown, substituted, variables_of
from archdsl.wiring.circuit import GroupStep, Instance, ReuseStep, Step
from archdsl.wiring.naming import Counts, Numbering


class Slot(NamedTuple):
    """Where a step's module is kept: in `parent`, or else in the class itself."""

    parent: GroupStep | None
    in_sequence: bool
    number: Any
    """Its place in a `Sequential`, or else its count among its kind."""
    name: str


Slots = dict[Step, Slot]


def slots_of(instance: Instance) -> Slots:
    return slots_in(instance.steps, instance.reserved_names)


def slots_in(steps: list[Step], reserved: Collection[str]) -> Slots:
    slots: Slots = {}
    _Numberer(slots, reserved).number(steps, {})
    return slots


def lineage(step: Step, slots: Slots) -> list[Step]:
    """The groups that hold a step, outermost first, and then itself."""
    parent = slots[step].parent
    return [*lineage(parent, slots), step] if parent else [step]


class _Numberer(NamedTuple):
    """Adds to `slots` the steps of one module."""

    slots: Slots
    reserved: Collection[str]
    parent: GroupStep | None = None

    def number(self, steps: list[Step], counts: Counts) -> Counts:
        """The counts after the steps, given those before."""
        in_sequence = bool(self.parent and self.parent.sequential)
        numbering = Numbering(self.reserved, in_sequence)
        numbering.counts = counts
        for step in steps:
            number = numbering.number(step)
            name = step.named(number, in_sequence)
            self.slots[step] = Slot(self.parent, in_sequence, number, name)
            match step:
                case IfStep():
                    numbering.counts = self._branch(step, numbering.counts)
                case LoopStep():
                    numbering.counts = self._loop(step, numbering.counts)
                case ReuseStep():
                    self._replace(parent=None).number(step.steps, {})
                case GroupStep():
                    self._replace(parent=step).number(step.steps, {})
        return numbering.counts

    def _branch(self, step: IfStep, counts: Counts) -> Counts:
        # Counts after an `if` are sums with this factor, which is 1 if its condition held.
        # It has no expression, so the condition is built in if a name comes to depend on it.
        held = Unknown(step.condition, key=("held", step.condition.key))
        held.reason = "is named after the number of layers before it"
        if_true, if_false = (
            self.number(
                arm.steps,
                {stem: substituted(n, held, value) for stem, n in counts.items()},
            )
            for arm, value in zip(step.arms, (1, 0))
        )
        return {
            stem: if_false.get(stem, 0)
            + held * (if_true.get(stem, 0) - if_false.get(stem, 0))
            for stem in if_true | if_false
        }

    def _loop(self, step: LoopStep, counts: Counts) -> Counts:
        index, start, length = step.counter
        each = self._replace(reserved=()).number(step.steps, {})
        inside, after = dict(counts), dict(counts)
        changing = variables_of(step.target) | {index}
        for stem, added in each.items():
            before = counts.get(stem, 0)
            inside[stem] = before + (index - start) * added
            after[stem] = before + length * added
            if variables_of(added) & changing:
                inside[stem] = after[stem] = Unknown(before, added, index)
        self.number(step.steps, inside)
        return after
