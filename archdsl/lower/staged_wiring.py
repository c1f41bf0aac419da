"""The wirer for symbolic values: it keeps each `if` as a branch and each repeat as a loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.evaluate.plan import Path
from archdsl.evaluate.scope import Scope
from archdsl.layers import Tensor
from archdsl.layers.base import Pointwise
from archdsl.lower.rounds import Rounds, counter_of, form_of, length_of
from archdsl.lower.run_time import MeasuredSize, run_time_arguments, run_time_variables
from archdsl.lower.staged_evaluator import GivenActivation, StagedEvaluator
from archdsl.lower.staging import LoopOrigin, located
from archdsl.lower.steps import Accumulator, Arm, IfStep, LoopCounter, LoopStep
from archdsl.memo import Memos
from archdsl.symbols import (
    Sym,
    Undecided,
    Unknown,
    Unwritable,
    ValueNeeded,
    Variable,
    choose,
    known,
    opaque,
    variables_of,
)
from archdsl.wiring import claims
from archdsl.wiring.builder import Builder
from archdsl.wiring.circuit import (
    Binding,
    Instance,
    LayerStep,
    Step,
    Wire,
    all_steps,
)
from archdsl.wiring.measuring import Start
from archdsl.wiring.wirer import Input, Wirer

# Up to this many layers read better written out than as a loop. Outside a Sequential
# the bar is higher, because a loop has to compute its layers' names.
_UNROLL_IN_SEQUENCE = 6
_UNROLL_BY_NAME = 16
# A size after an `if` repeats every earlier condition that it depends on.
_MOST_FLAGS_IN_A_SIZE = 16


class StagedBuilder(Builder):
    """Lays out one definition, with an `IfStep` or a `LoopStep` wherever a variable decides."""

    wirer: "StagedWirer"

    def __init__(
        self,
        wirer: Wirer,
        inputs: list[Input],
        cuts: dict[plan.Label, frozenset[Path]],
        scope: Scope,
    ) -> None:
        super().__init__(wirer, inputs, cuts, scope)
        self._evaluator = self.wirer.evaluator
        self._guards_outside = len(self._evaluator.guards)
        self._accumulator: Any = None
        self._used_only_if: dict[plan.Label | None, Sym] = {}

    def _guard(self) -> Any:
        """The innermost symbolic condition within this definition, or None."""
        own = self._evaluator.guards[self._guards_outside :]
        return own[-1] if own else None

    def fail(self, error: Fault | Undecided, step: Step) -> Wire:
        with located(step.span):
            raise error

    def claim(self, part: plan.Claim, x: Wire) -> Wire:
        # The checker has verified it, and its expressions are simpler than derived ones.
        if (
            self.steps
            and self.steps[-1].output is x
            and len(part.shape) == len(x.tensor.shape)
        ):
            x.tensor = claims.settled(part, x.tensor, holds=True)
        return x

    def unused(self, inputs: list[Wire]) -> list[Fault]:
        return []

    def add(self, step: Step) -> Wire:
        if isinstance(step, LayerStep):
            if step.tie and self._guard() is not None:
                raise ValueNeeded(
                    self._guard(), reason="ties a weight under an `if` or in a loop"
                )
            # Id takes no place in a Sequential, so it cannot be passed as an activation there.
            if (
                isinstance(step.layer, GivenActivation)
                and self.in_sequence
                and step.layer.factory.kind is Pointwise
            ):
                raise ValueNeeded(step.layer.factory)
        step.sizes = self._sizes_read_by(step)
        return super().add(step)

    def _sizes_read_by(self, step: Step) -> dict[Any, Wire]:
        sizes = {}
        for size in run_time_arguments(step):
            if not isinstance(size, MeasuredSize):
                continue
            if size.ref.label in self.bindings:
                sizes[size] = self.tensor(size.ref)
                sizes[size].used = True
            elif not self.wirer.inline:
                raise ValueNeeded(size)
        return sizes

    def prepare(self, part: plan.Part) -> None:
        # Where a tensor is placed decides its keys, so that must not depend on a variable.
        for inner in part.walk() if part.uses_labels else ():
            if isinstance(inner, plan.Choice) and any(
                (label.source or label.owner)
                and label not in self.bindings
                and label.for_span in (None, *self.tensors.open_loops)
                for label in inner.free_labels
            ):
                raise ValueNeeded(
                    inner.condition, reason="decides whether a tensor is computed"
                )
        super().prepare(part)

    def tensor(self, ref: plan.Ref) -> Wire:
        binding = self.bindings.get(ref.label)
        while binding and self._guard() is not None:
            self._used_only_if[binding.label] = self._guard()
            binding = binding.parent
        return super().tensor(ref)

    def needless_ends(self) -> dict[plan.Label, frozenset[Path]]:
        # How much of a backbone is built must not depend on a variable.
        if doubts := [
            self._used_only_if[label]
            for label in self.tapped
            if label in self._used_only_if
        ]:
            raise ValueNeeded(*doubts, reason="decides how much of a block is built")
        return super().needless_ends()

    def choice(self, part: plan.Choice, x: Wire, label: plan.Label | None) -> Wire:
        arms = (
            lambda: self.place(part.if_true, x, label),
            lambda: self.place(part.if_false, x, label),
        )
        return self._branch(part.condition, part.span, x, *arms)

    def merge(self, part: plan.MergeCall, x: Wire) -> Wire:
        # The other branches still need the value that a loop's variable has now.
        accumulator, self._accumulator = self._accumulator, None
        try:
            if known(part.when):
                return super().merge(part, x)
            first = self.place(part.branches[0], x)
            return self._branch(
                part.when,
                part.span,
                first,
                lambda: self.join(part, x, first),
                lambda: first,
            )
        finally:
            self._accumulator = accumulator

    def _branch(
        self, condition: Sym, span: Span, x: Wire, *fills: Callable[[], Wire]
    ) -> Wire:
        _require_no_sizes(condition)
        first = self._arm(condition, x, fills[0])
        # The second arm computes for itself the named tensors that only the first has.
        of_first = {
            label: self.bindings.pop(label)
            for label, binding in list(self.bindings.items())
            if binding.only_if is condition and (label.source or label.owner)
        }
        second = self._arm(condition, x, fills[1])
        self.bindings |= of_first
        if form_of(first.output.tensor) != form_of(second.output.tensor):
            raise ValueNeeded(condition, reason="chooses between kinds of tensor")
        if first.output is x and second.output is x:
            return x
        sizes = zip(first.output.tensor.shape, second.output.tensor.shape)
        y = first.output.tensor._replace(
            shape=tuple(choose(condition, a, b) for a, b in sizes)
        )
        flags = [each for each in variables_of(y.shape) if each.kind is bool]
        if len(flags) > _MOST_FLAGS_IN_A_SIZE:
            raise Unwritable(*flags, reason="has a size that depends on too many flags")
        accumulator: Any = (
            self._accumulator
            if self.in_sequence and self._accumulator is x.tensor.features
            else None
        )
        y = y if accumulator is None else y.resized(accumulator)
        # A variable that only one arm sets cannot be read after the branch.
        started = {
            step.accumulator.variable
            for step in all_steps([*first.steps, *second.steps])
            if isinstance(step, LoopStep) and step.accumulator
        } - {self._accumulator}
        if started & variables_of(y.shape):
            raise Unwritable(condition)
        return self.add(
            IfStep(span, [x], Wire(y, span), condition, (first, second), accumulator)
        )

    def _arm(self, condition: Any, x: Wire, fill: Callable[[], Wire]) -> Arm:
        before, used, x.used = set(self.bindings), x.used, False
        with self._evaluator.assuming(condition), self.collecting() as steps:
            y = fill()
        y.used = True
        if not x.used:
            raise ValueNeeded(condition)
        x.used = used
        for label in self.bindings.keys() - before:
            self.bindings[label].only_if = condition
        return Arm(steps, y)

    def series(self, part: plan.Series, x: Wire) -> Wire:
        origin, decisions = LoopOrigin(part.span), self._evaluator.decisions
        if isinstance(part, plan.Loop):
            return self._loop(part, x)
        if isinstance(part, plan.Repeat) and decisions.is_fixed(origin):
            decisions.require_known(origin, part.count)
        elif isinstance(part, plan.Repeat):
            if not known(part.count):
                return self._loop(part, x)
            if self._worth_a_loop(part.count, part.part):
                if form_of(self._dry(part.part, x.tensor)) != form_of(x.tensor):
                    return self.series(
                        replace(part, count=part.count - 1), self.place(part.part, x)
                    )
                return self._loop(
                    part, x, plan.Chain(part.span, (part.part,) * part.count)
                )
        if (
            isinstance(part, plan.Chain)
            and part.loop
            and self._worth_a_loop(len(part.parts), part.loop.part)
        ):
            return self._loop(part.loop, x, replace(part, loop=None, stem=None))
        return super().series(part, x)

    def repeat(self, part: plan.Repeat, x: Wire) -> Wire:
        return super().series(plan.Chain(part.span, (part.part,) * part.count), x)

    def _worth_a_loop(self, count: int, body: plan.Part) -> bool:
        if count < 3 or self.wirer.inline:
            return False
        if not self.in_sequence:
            return count * body.size > _UNROLL_BY_NAME
        has_classes = any(
            isinstance(inner, plan.BlockCall | plan.MergeCall) for inner in body.walk()
        )
        return has_classes or count * body.size > _UNROLL_IN_SEQUENCE

    def _dry(self, part: plan.Part, x: Tensor) -> Tensor:
        """What a part makes of a tensor, without adding its steps."""
        size, accumulator, self._accumulator = self.size, self._accumulator, None
        bindings = dict(self.bindings)
        try:
            with self.wirer.trying(), self.collecting():
                return self.place(part, Wire(x, part.span)).tensor
        finally:
            self.size, self._accumulator = size, accumulator
            self.bindings = bindings

    def _loop(
        self, part: plan.Repeat | plan.Loop, x: Wire, unrolled: plan.Chain | None = None
    ) -> Wire:
        """Wires a loop.

        `unrolled` is the same loop written out, if its length is known. It gives exact sizes.
        """
        if isinstance(part, plan.Repeat):
            target, items, length = None, None, part.count
        else:
            target, items = part.target, part.items
            length = len(unrolled.parts) if unrolled else length_of(items)
        _require_no_sizes((length, items))
        start, index = 0, counter_of(target, items)
        if index is None:
            # Outside a Sequential it numbers the layers, and those count from 1.
            start = 0 if self.in_sequence else 1
            index = Variable(
                "i" if target is None else "index", origin=LoopOrigin(part.span)
            )
        counter = LoopCounter(index, start, length)
        with self._evaluator.assuming(index):
            rounds = Rounds(
                x.tensor, counter, target, items, partial(self._dry, part.part)
            )
        inside = rounds.inside
        after = self._dry(unrolled, x.tensor) if unrolled else rounds.after

        shared = self.in_sequence and self._accumulator is x.tensor.features
        has_formula = not isinstance(inside.features, Unknown)
        variable: Any = None
        if (
            not self.wirer.inline
            and rounds.features_change
            and (shared or not has_formula)
        ):
            variable = (
                self._accumulator
                if shared
                else Variable("channels", origin=index.origin)
            )
            inside = inside.resized(variable)
            after = after.resized(variable) if shared or not unrolled else after

        carried = Wire(inside, part.span)
        outer, self._accumulator = self._accumulator, variable
        steps, result = self._arm(
            index, carried, lambda: self.place(part.part, carried)
        )
        self._accumulator = outer
        y = Wire(after, part.span)
        step = LoopStep(
            part.span, [x], y, steps, target, items, counter, carried, result
        )
        if variable is not None:
            step.accumulator = Accumulator(
                variable, x.tensor.features, result.tensor.features
            )
        return self.add(step)


def _require_no_sizes(value: Any) -> None:
    """Which layers there are is settled in the constructor."""
    if sizes := run_time_variables(value):
        raise ValueNeeded(*sizes)


class StagedWirer(Wirer):
    """Opens each block call with the caller's own expressions, only to learn its output's size.

    Meanwhile `inline` is above 0. The block's class is written from a run of its own.
    """

    builder = StagedBuilder
    evaluator: StagedEvaluator

    def __init__(self, evaluator: StagedEvaluator) -> None:
        super().__init__(evaluator, Memos())
        self.inline = 0
        self._open: dict[Defined, int] = {}
        self._assumed: set[Defined] = set()
        self._guards_outside = 0

    def _plan_of(self, defined: Defined, scope: Scope, start: Start) -> plan.Part:
        outer, self._guards_outside = self._guards_outside, len(self.evaluator.guards)
        try:
            return super()._plan_of(defined, scope, start)
        finally:
            self._guards_outside = outer

    def measuring(self, ref: plan.Ref) -> None:
        if guards := self.evaluator.guards[self._guards_outside :]:
            raise ValueNeeded(*guards, reason="decides whether a tensor is computed")

    @contextmanager
    def trying(self) -> Iterator[None]:
        self.inline += 1
        try:
            yield
        finally:
            self.inline -= 1

    def block(
        self, call: plan.BlockCall, x: Tensor, passed: list[tuple[plan.Label, Tensor]]
    ) -> Instance:
        defined, guards = call.block, self.evaluator.guards
        if self._open.get(defined, len(guards)) < len(guards):
            return self._endless(call, x, passed, guards[self._open[defined] :])
        outer = dict(self._open)
        self._open[defined] = len(guards)
        try:
            with self.trying():
                instance = super().block(call, x, passed)
        finally:
            self._open = outer
        if defined in self._assumed and form_of(instance.output.tensor) != form_of(x):
            raise ValueNeeded(
                *(argument.value for argument in call.arguments.values()), x.shape
            )
        return instance

    def _endless(
        self,
        call: plan.BlockCall,
        x: Tensor,
        passed: list[tuple[plan.Label, Tensor]],
        guards: list[Any],
    ) -> Instance:
        """Stands for a block that calls itself under a symbolic condition. It is taken to keep the layout."""
        self._assumed.add(call.block)
        inputs = [
            Wire(tensor, call.span, used=True)
            for tensor in (x, *(tensor for _, tensor in passed))
        ]
        sources = (
            *guards,
            *(wire.tensor.shape for wire in inputs),
            *(each.value for each in call.arguments.values()),
        )
        y = Wire(x._replace(shape=tuple(opaque(*sources) for _ in x.shape)), call.span)
        return Instance(
            call.block, {}, inputs, [], {"": y}, Binding(y), size=1, failed=False
        )
