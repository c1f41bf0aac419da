"""What `__init__` and `forward` must agree on: which steps are attributes, and how each is reached."""

import ast
from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property
from string import digits
from typing import TYPE_CHECKING, Any, NamedTuple

from archdsl.graph import Graph
from archdsl.lower import dataflow, python
from archdsl.lower.constants import Constants
from archdsl.lower.declarations import Declaration
from archdsl.lower.naming import identifier
from archdsl.lower.numbering import Slot, Slots, slots_in
from archdsl.lower.run_time import formula_of, module_of
from archdsl.lower.steps import IfStep, LoopStep, variables_in
from archdsl.lower.translator import StoredFlag, Translator
from archdsl.symbols import Unwritable, Variable, known, same
from archdsl.wiring.circuit import (
    BlockStep,
    GroupStep,
    LayerStep,
    MixtureStep,
    ReuseStep,
    Step,
    Wire,
    all_steps,
)
from archdsl.wiring.naming import MODULE_ATTRIBUTES

if TYPE_CHECKING:
    from archdsl.lower.generator import Generator


class Submodule(NamedTuple):
    """How to make and run the generated class behind one step."""

    declaration: Declaration
    construct: Callable[[Translator], ast.Call]
    inputs: list[Wire]
    outputs: list[Wire]
    reused: Collection[Step] = ()
    """The modules from outside that its `forward` takes after the tensors."""
    numbers: Collection[Any] = ()
    """What its `forward` takes last: values that come from the sizes of tensors."""


class Members:
    """The steps of one class.

    `root` is the step that the class stands for, unless it is a block's. `graph` is the checked
    net, if this is its class or a base of that.
    """

    def __init__(
        self,
        generator: "Generator",
        declaration: Declaration,
        steps: list[Step],
        slots: Slots,
        outputs: list[Wire],
        root: Step | None = None,
        graph: Graph | None = None,
    ) -> None:
        self.generator, self.declaration = generator, declaration
        self.steps, self.slots, self.outputs = steps, slots, outputs
        self.root, self.graph = root, graph
        self.translate = Translator(generator.function)
        """Translates the values in `__init__`."""
        self.stored: dict[Variable, str] = {}
        self.flags: dict[IfStep, StoredFlag] = {}
        self.local: dict[Step, ast.expr] = {}
        """The modules that `forward` has in variables."""
        self.live = dataflow.liveness(steps, outputs)
        self._submodules: dict[Step, Submodule | None] = {}

        every = list(all_steps(steps))
        self._twins = {
            step.twin: step.original for step in every if isinstance(step, ReuseStep)
        }
        self._names = Counter((slots[step].parent, slots[step].name) for step in every)
        self._stems = {step.stem.rstrip(digits) for step in every if step.stem}
        self._taken = {*MODULE_ATTRIBUTES, *(name for _, name in self._names)}
        self.set_by_loops = {
            variable
            for step in every
            if isinstance(step, LoopStep)
            for variable in (
                step.counter.variable,
                *variables_in(step.target),
                *(step.accumulator or ())[:1],
            )
        }

    @cached_property
    def constants(self) -> Constants:
        return Constants(self)

    def of_expert(self, step: MixtureStep) -> "Members":
        """The steps of a mixture's expert, which this class's constructor makes."""
        slots = slots_in(step.expert, ())
        outputs = [step.expert[0].output]
        inner = Members(self.generator, self.declaration, step.expert, slots, outputs)
        inner.translate = self.translate
        return inner

    def is_inline(self, step: Step) -> bool:
        """Whether a step is only an expression in `forward`."""
        if not isinstance(step, LayerStep) or dataflow.is_stored(step):
            return False
        if step is self.root or dataflow.is_unnamed(step):
            return True
        needs_module = step.label or self.slots[step].in_sequence
        return not needs_module and formula_of(step) is not None

    def submodule(self, step: Step) -> Submodule | None:
        """The generated class behind a step; None if PyTorch or a helper has one."""
        if step not in self._submodules:
            if dataflow.is_sequential(step) or (
                isinstance(step, LayerStep) and module_of(step)
            ):
                self._submodules[step] = None
            elif isinstance(step, BlockStep):
                self._submodules[step] = self.generator.block(step, self)
            else:
                self._submodules[step] = self.generator.anonymous(step, self)
        return self._submodules[step]

    def path(self, step: Step, translate: Translator) -> ast.expr:
        """The expression for a step's module."""
        step = self._twins.get(step, step)
        if step in self.local:
            return self.local[step]
        return member(self.holder(step, translate), step, self.slots[step], translate)

    def holder(self, step: Step, translate: Translator) -> ast.expr:
        parent = self.slots[step].parent
        if parent is None or parent is self.root:
            return python.SELF
        return self.path(parent, translate)

    def one_module(self, step: IfStep) -> Step | None:
        """If an `if` only chooses what one attribute is, a step that has that attribute's name."""
        steps = step.nested()
        if not steps or any(len(arm.steps) > 1 for arm in step.arms):
            return None
        first, last = self.slots[steps[0]], self.slots[steps[-1]]
        has_one_name = (
            not first.in_sequence
            and first.name == last.name
            and self._names[first.parent, first.name] == len(steps)
            and known(first.number)
            and same(first.number, last.number)
        )
        are_modules = all(
            isinstance(each, LayerStep | BlockStep | GroupStep)
            and not (self.is_inline(each) or dataflow.is_stored(each))
            and not dataflow.leading_flatten(each, in_sequence=False)
            for each in steps
        )
        is_plain = dataflow.is_plain_call(step, self.live[step])
        return steps[0] if has_one_name and are_modules and is_plain else None

    def attribute(self, wanted: str) -> str:
        """A name for a plain value on `self` that no layer has, nor can get."""

        def taken(name: str) -> bool:
            stem = name.rstrip(digits)
            return name in self._taken or (stem != name and stem in self._stems)

        name = identifier(f"{wanted}_" if taken(wanted) else wanted, taken)
        self._taken.add(name)
        return name

    def stored_variable(self, variable: Variable) -> ast.expr:
        """Keep a constructor's variable on `self`, for `forward`."""
        if variable in self.set_by_loops:
            raise Unwritable(variable, reason="needs a loop's variable in `forward`")
        if variable not in self.stored:
            self.translate(variable)
            self.stored[variable] = self.attribute(self.translate.names[variable])
        return ast.Attribute(python.SELF, self.stored[variable])


def member(holder: ast.expr, step: Step, slot: Slot, translate: Translator) -> ast.expr:
    """The expression for a step's module, given that for the module which holds it."""
    if not slot.name:
        return holder
    if slot.in_sequence and not step.label:
        return ast.Subscript(holder, translate(slot.number))
    if step.label or known(slot.number):
        return ast.Attribute(holder, slot.name)
    return python.call("getattr", holder, name_of(step, slot, translate))


def name_of(step: Step, slot: Slot, translate: Translator) -> ast.expr:
    if step.label:
        return ast.Constant(slot.name)
    number = ast.FormattedValue(translate(slot.number), -1)
    return ast.JoinedStr([ast.Constant(step.stem), number])
