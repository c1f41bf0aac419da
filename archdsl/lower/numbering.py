"""Number the steps of a class, whose counts may depend on conditions and on loops' rounds."""

from collections.abc import Collection

from archdsl.symbols import Sym, assume, opaque, variables_of
from archdsl.wiring.circuit import GroupStep, IfStep, LoopStep, ReuseStep, Step
from archdsl.wiring.naming import Counts, Numbering


class Namer:
    """Sets `number` and `parent` of each step in one module."""

    def __init__(
        self, reserved: Collection[str], parent: GroupStep | None = None
    ) -> None:
        self._reserved, self._parent = reserved, parent

    def name(self, steps: list[Step], counts: Counts) -> Counts:
        """The counts after the steps, given those before."""
        numbering = Numbering(
            self._reserved, bool(self._parent and self._parent.sequential)
        )
        numbering.counts = counts
        for step in steps:
            step.parent, step.number = self._parent, numbering.number(step)
            match step:
                case IfStep():
                    numbering.counts = self._branch(step, numbering.counts)
                case LoopStep():
                    numbering.counts = self._cycle(step, numbering.counts)
                case ReuseStep():
                    Namer(self._reserved).name(step.steps, {})
                case GroupStep():
                    Namer(self._reserved, step).name(step.steps, {})
        return numbering.counts

    def _branch(self, step: IfStep, counts: Counts) -> Counts:
        # Counts after an `if` are sums with this term, which is 1 if its condition held.
        # It has no expression, so a name that depends on it makes the condition be decided.
        held = Sym(None, (step.condition,))
        held.key = "held", step.condition.key
        if_true, if_false = (
            self.name(
                arm.steps,
                {stem: assume(count, held, value) for stem, count in counts.items()},
            )
            for arm, value in zip(step.arms, (1, 0))
        )
        return {
            stem: if_false.get(stem, 0)
            + held * (if_true.get(stem, 0) - if_false.get(stem, 0))
            for stem in if_true | if_false
        }

    def _cycle(self, step: LoopStep, counts: Counts) -> Counts:
        each = Namer(set(), self._parent).name(step.steps, {})
        inside, after = dict(counts), dict(counts)
        changing = variables_of(step.target) | {step.index}
        for stem, added in each.items():
            before = counts.get(stem, 0)
            inside[stem], after[stem] = (
                before + step.index * added,
                before + step.length * added,
            )
            if variables_of(added) & changing:
                inside[stem] = after[stem] = opaque(before, added, step.index)
        self.name(step.steps, inside)
        return after
