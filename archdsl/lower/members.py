"""What `__init__` and `forward` must agree on: which steps are attributes, and how each is reached."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from archdsl.lower import dataflow
from archdsl.lower.drafts import Call, Library
from archdsl.lower.expressions import Printer, unique, variables_in
from archdsl.symbols import Undecided, Variable, known, same
from archdsl.wiring.circuit import (
    BlockStep,
    GroupStep,
    IfStep,
    Instance,
    LayerStep,
    LoopStep,
    ReuseStep,
    Step,
    Wire,
    all_steps,
)
from archdsl.wiring.naming import MODULE_ATTRIBUTES


class Members:
    """The steps of one class. `root` is the step that the class stands for, unless it is a block's."""

    def __init__(
        self,
        library: Library,
        name: str,
        steps: list[Step],
        outputs: list[Wire],
        root: Step | None = None,
        example: Instance | None = None,
    ) -> None:
        self.library, self.name, self.steps, self.root, self.example = (
            library,
            name,
            steps,
            root,
            example,
        )
        self.printer = Printer(library.function)
        self.stored: dict[Variable, str] = {}
        self.flags: dict[IfStep, str] = {}
        self.borrowed: dict[Step, str] = {}
        """The names that `forward` has for modules that belong to another class."""
        self._calls: dict[Step, Call] = {}
        self._live: dict[Step, Collection[Wire]] = {}
        self._note_live(steps, outputs)

        every = list(all_steps(steps))
        self._twins = {
            step.twin: step.original for step in every if isinstance(step, ReuseStep)
        }
        self._names = Counter((step.parent, step.name) for step in every)
        self._stems = {step.stem for step in every if step.stem}
        self._taken = {*MODULE_ATTRIBUTES, *(step.name for step in every)}
        self.set_by_loops = {
            variable
            for step in every
            if isinstance(step, LoopStep)
            for variable in (
                step.index,
                *variables_in(step.target),
                *(step.running or ())[:1],
            )
        }

    def _note_live(self, steps: list[Step], at_end: Collection[Wire]) -> None:
        for step, live in zip(steps, dataflow.live_after(steps, at_end)):
            self._live[step] = live
            # The result of an arm or a round becomes the step's output, and may take its variable.
            others = live - {step.output}
            if isinstance(step, IfStep):
                for arm in step.arms:
                    self._note_live(arm.steps, {*others, arm.output})
            elif isinstance(step, LoopStep):
                needed_again = [
                    wire for inner in step.steps for wire in dataflow.reads(inner)
                ]
                outside = set(needed_again).difference(dataflow.writes(step))
                self._note_live(step.steps, {*others, *outside, step.result})
            elif step.nested():
                self._note_live(step.nested(), {*live, step.output})

    def live(self, step: Step) -> Collection[Wire]:
        """The wires that are needed after a step."""
        return self._live[step]

    def is_inline(self, step: Step) -> bool:
        """Whether a step is only an expression in `forward`."""
        if not isinstance(step, LayerStep):
            return False
        if step is self.root or dataflow.is_unnamed_flatten(step):
            return True
        return (
            not (step.label or step.in_sequence)
            and step.ask(step.layer.formula) is not None
        )

    def call(self, step: Step) -> Call | None:
        """The generated class behind a step; None if PyTorch or a helper has one."""
        if (
            isinstance(step, LayerStep)
            and step.ask(step.layer.module)
            or isinstance(step, GroupStep)
            and step.sequential
        ):
            return None
        if step not in self._calls:
            live = self.live(step)
            if isinstance(step, BlockStep):
                example = (
                    self.example.alias.instance
                    if self.example and self.example.alias
                    else None
                )
                wanted = step.output in live or not step.taps
                self._calls[step] = self.library.block(step, wanted, example)
            else:
                extra = [
                    wire
                    for wire in dataflow.writes(step)
                    if wire in live and wire is not step.output
                ]
                self._calls[step] = self.library.anonymous(
                    step, [step.output, *extra], self.name
                )
        return self._calls[step]

    def path(self, step: Step, show: Callable[[Any], str]) -> str:
        """The expression for a step's module. `show` prints the numbers in it."""
        step = self._twins.get(step, step)
        if step in self.borrowed:
            return self.borrowed[step]
        if isinstance(step, BlockStep) and not step.name:
            return "self"
        return member(self.holder(step, show), step, show)

    def holder(self, step: Step, show: Callable[[Any], str]) -> str:
        return (
            "self"
            if step.parent is None or step.parent is self.root
            else self.path(step.parent, show)
        )

    def one_module(self, step: IfStep) -> Step | None:
        """If an `if` only chooses what one attribute is, a step that has that attribute's name."""
        steps = step.nested()
        if (
            step.in_sequence
            or not steps
            or any(len(arm.steps) > 1 for arm in step.arms)
        ):
            return None
        first, last = steps[0], steps[-1]
        simple = all(
            isinstance(each, LayerStep | BlockStep | GroupStep)
            and not self.is_inline(each)
            and dataflow.is_plain_call(each, self.live(each))
            for each in steps
        )
        flattens = any(
            isinstance(each, GroupStep) and dataflow.leading_flatten(each)
            for each in steps
        )
        alone = first.name == last.name and self._names[
            first.parent, first.name
        ] == len(steps)
        fits = (
            simple
            and alone
            and not flattens
            and known(first.number)
            and same(first.number, last.number)
        )
        return first if fits and dataflow.is_plain_call(step, self.live(step)) else None

    def attribute(self, wanted: str) -> str:
        """A name for a plain value on `self` that no layer has, nor can get."""

        def taken(name: str) -> bool:
            numbered = re.fullmatch(r"(.*?)\d+", name)
            return name in self._taken or bool(numbered and numbered[1] in self._stems)

        name = unique(f"{wanted}_" if taken(wanted) else wanted, taken)
        self._taken.add(name)
        return name

    def stored_variable(self, variable: Variable) -> str:
        """Keep a constructor's variable on `self`, for `forward`."""
        if variable in self.set_by_loops:
            raise Undecided(variable)
        if variable not in self.stored:
            self.stored[variable] = self.attribute(self.printer.variable(variable))
        return f"self.{self.stored[variable]}"


def member(holder: str, step: Step, show: Callable[[Any], str]) -> str:
    if step.in_sequence and not step.label:
        return f"{holder}[{show(step.number)}]"
    if step.label or known(step.number):
        return f"{holder}.{step.name}"
    return f"getattr({holder}, {computed_name(step, show)})"


def computed_name(step: Step, show: Callable[[Any], str]) -> str:
    return f'f"{step.stem}{{{show(step.number)}}}"'
