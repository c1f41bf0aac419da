"""Supply an `op`, `p` or `ceil` that was left out, where no other makes a net's sizes agree.

A fault leaves the sizes behind it unknown, and so hides the next. Checking the net again for
each would take quadratic time, so the sizes are worked out here in one pass over its steps.
"""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import replace
from itertools import chain, takewhile
from math import inf
from typing import Any, NamedTuple

from archdsl import limits
from archdsl.advice.editing import Revision
from archdsl.advice.other_input import other_input
from archdsl.advice.proposals import (
    Windowed,
    branch_point,
    last_argument,
    other_windows,
    setting,
)
from archdsl.analysis.checker import Checked, check_file
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.diagnostics import Edit, Fault
from archdsl.evaluate.evaluator import Evaluator
from archdsl.layers import Tensor
from archdsl.memo import Memos
from archdsl.symbols import Undecided
from archdsl.syntax import tree
from archdsl.wiring import applying, claims
from archdsl.wiring.circuit import (
    BlockStep,
    CompoundStep,
    FailedStep,
    Instance,
    LayerStep,
    RepeatStep,
    Step,
    Wire,
    all_steps,
)
from archdsl.wiring.wirer import Wirer

_MOST_STEPS_BACK = 64

Tensors = MutableMapping[Wire, Tensor]


class _Cure(NamedTuple):
    """A value for one argument of `step` that gets the net past the step `fault`."""

    step: LayerStep
    argument: str
    value: Any
    fault: Step
    tensors: Tensors
    """What the steps from `step` to `fault` then give."""

    @property
    def edit(self) -> Edit:
        return setting(self.step.call, self.argument, self.value).edits[0]

    @property
    def suits_any_input(self) -> bool:
        layer = self.step.layer
        assert isinstance(layer, Windowed)
        return self.argument == "p" and layer.window(self.step.x).unstrided


def padding_edits(checked: Checked, target: Target, overrides: Overrides) -> list[Edit]:
    cures = {
        report.name: list(_Pass(report.circuit, report.memos).cures())
        for report in _open_to_edits(checked)
        if report.circuit
    }

    def rechecked(chosen: Iterable[_Cure]) -> tuple[Revision, list[Report]]:
        revision = Revision(target.source, (cure.edit for cure in chosen))
        after = check_file(
            target._replace(source=revision.source), overrides, checked.memos
        )
        return revision, [each for each in after.reports if cures.get(each.name)]

    if not all(cure.suits_any_input for cure in chain(*cures.values())):
        # Where strides round differently, the slip may be the input's size.
        general = (cure for cure in chain(*cures.values()) if cure.suits_any_input)
        for report in rechecked(general)[1]:
            if report.circuit and other_input(report, len(checked.reports)):
                cures[report.name] = list(
                    takewhile(lambda cure: cure.suits_any_input, cures[report.name])
                )
    if not any(cures.values()):
        return []
    # The pass does not see the claims that held, which an edit may have broken.
    revision, reports = rechecked(chain(*cures.values()))
    return [
        cure.edit
        for report in reports
        for cure in cures[report.name]
        if cure.fault.span.end <= _sound_until(report, revision)
    ]


def _sound_until(report: Report, revision: Revision) -> float:
    """Where in the original text the first fault of a revised net stands."""
    if report.circuit is None:
        return 0
    own = report.circuit.defined.node.span
    faults = (each.span for each in report.faults if own.holds(each.span))
    first = next(faults, None)
    return revision.original_span(first).start if first else inf


def _open_to_edits(checked: Checked) -> list[Report]:
    """The nets whose sizes disagree as they are written, and on which no other net is built."""
    faulty = [
        report
        for report in checked.reports
        if not report.overridden
        and any(fault.code in ("shape-mismatch", "claim") for fault in report.faults)
    ]
    if not (faulty and (net := faulty[0].circuit)):
        return []
    used = {
        node.name
        for definition in net.defined.namespace.file.definitions
        for node in definition.walk()
        if isinstance(node, tree.NameExpr)
    }
    return [report for report in faulty if report.name not in used]


class _Pass:
    def __init__(self, net: Instance, memos: Memos) -> None:
        self._definition = net.defined.node
        self._steps = [
            step for step in all_steps(net.steps) if not isinstance(step, CompoundStep)
        ]
        self._wirer = Wirer(Evaluator(), memos)
        self._tensors: Tensors = {wire: wire.tensor for wire in net.inputs}
        repeats = [
            step for step in all_steps(net.steps) if isinstance(step, RepeatStep)
        ]
        self._uses = Counter(
            last_argument(step.call)
            for step in (*self._steps, *all_steps([*repeats]))
            if isinstance(step, LayerStep) and not step.implied
        )
        self._cured_layers: dict[Step, dict[str, Any]] = {}

    def cures(self) -> Iterator[_Cure]:
        """The cure of each fault, up to one that has none or leaves a choice."""
        for index, step in enumerate(self._steps):
            if self._run(step, self._tensors):
                continue
            match list(self._candidates(index)):
                case [cure] if self._is_only_reading(cure):
                    self._cured_layers[cure.step] = {cure.argument: cure.value}
                    self._tensors.update(cure.tensors)
                    yield cure
                case _:
                    return

    def _candidates(self, index: int) -> Iterator[_Cure]:
        """Each change of one window, on the way to the step at `index`, that gets past that step."""
        fault = self._steps[index]
        fork = branch_point(fault)
        needed = set(fault.inputs) - {fork}
        for start in reversed(range(max(index - _MOST_STEPS_BACK, 0), index)):
            step = self._steps[start]
            if step.output not in needed:
                continue
            needed |= set(step.inputs) - {fork}
            if not (isinstance(step, LayerStep) and isinstance(step.layer, Windowed)):
                continue
            for argument, value in other_windows(self._resized(step, self._tensors)):
                changed: Tensors = {}
                tensors = ChainMap(changed, self._tensors)
                if self._run(step, tensors, **{argument: value}) and all(
                    self._run(later, tensors)
                    for later in self._steps[start + 1 : index + 1]
                ):
                    yield _Cure(step, argument, value, fault, changed)

    def _is_only_reading(self, cure: _Cure) -> bool:
        """Whether a cure only fills in an argument of one layer, in the net's own text."""
        call = cure.step.call
        written = last_argument(call)
        # A failed claim may itself be the slip, so for one only a missing `op` counts as certain.
        is_apt = cure.argument == "op" or branch_point(cure.fault) is not None
        return (
            is_apt
            and cure.argument not in call.effective()
            and cure.step not in self._cured_layers
            and self._uses[written] == 1
            and self._definition.span.holds(written)
        )

    @limits.deep
    def _run(self, step: Step, tensors: Tensors, **arguments: Any) -> bool:
        """Work out a step's output from `tensors` and add it to them; false if it has a fault."""
        if not all(wire in tensors for wire in step.inputs):
            return False
        inputs = [tensors[wire] for wire in step.inputs]
        try:
            match step:
                case LayerStep():
                    again = self._resized(step, tensors, **arguments)
                    applying.infer(again, self._wirer.memos)
                    tensors[step.output] = again.output.tensor
                case BlockStep():
                    self._wirer.evaluator.steps = 0
                    passed = list(zip(step.passed, inputs[1:]))
                    instance = self._wirer.block(step.call, inputs[0], passed)
                    if instance.failed:
                        return False
                    tensors[step.output] = instance.output.tensor
                case FailedStep() if step.claim:
                    claims.check_claim(step.claim, Wire(inputs[0], step.span))
                    tensors[step.output] = inputs[0]
                case _:
                    return False
        except (Fault, Undecided):
            return False
        return True

    def _resized(
        self, step: LayerStep, tensors: Tensors, **arguments: Any
    ) -> LayerStep:
        """A copy of a step that takes its inputs from `tensors`."""
        update = self._cured_layers.get(step, {}) | arguments
        return replace(
            step,
            layer=step.layer.with_arguments(**update) if update else step.layer,
            inputs=[Wire(tensors[wire], step.span) for wire in step.inputs],
            output=Wire(Tensor.unknown(), step.span),
        )
