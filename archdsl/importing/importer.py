"""The steps of one import: run the model, trace it, write its spec, and prove that against the runs."""

import contextlib
from functools import cached_property

import torch
from torch import nn

from archdsl.analysis.checker import check_text
from archdsl.diagnostics import Source
from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Graph
from archdsl.importing import checkpoints, gradients, proving, sizes, training, writing
from archdsl.importing.comparing import ShapeTracer
from archdsl.importing.errors import ImportRefused, explained, refusal, refuse_obstacles
from archdsl.importing.observing import Observation
from archdsl.importing.result import ImportedSpec
from archdsl.importing.standing_in import (
    first_values,
    pass_by_name,
    put_batch_first,
    second_copy,
    stand_in,
)
from archdsl.layers import DType
from archdsl.runtime import examples
from archdsl.runtime.tracing import BATCH, Trace, guards, mistakes, tidy
from archdsl.runtime.tracing.trace import Blame

_UNPROVED = (
    "The model is on the meta device, so only the spec's shapes and counts were checked. It was not "
    "seen to give the model's values, at this size or any other."
)


class _TakesOneSize(ImportRefused):
    """A spec that was meant for any size does not follow the model to another."""


class Importer:
    def __init__(
        self, module: nn.Module, given: Graph, name: str, time_first: bool
    ) -> None:
        training.refuse_hooks(module)
        self._original, self._given, self._name = module, given, name
        self._model, self._starts = stand_in(module), first_values(module)
        if time_first:
            put_batch_first(self._model)
        if given.inputs[1:] or given.inputs[0].name != "input":
            pass_by_name(self._model, [each.name for each in given.inputs])
        self._device = examples.placement(self._model)[0]
        self._is_meta = self._device.type == "meta"
        self._runs: nn.Module = second_copy(self._model)

    def _inputs(self, batch: int) -> tuple[torch.Tensor, ...]:
        return examples.example_inputs(self._given, batch, self._device, torch.float32)

    @cached_property
    def _first(self) -> Observation:
        """What the model computes, at another batch than that of the traces."""
        return Observation(
            self._runs, self._inputs(BATCH + 1), taming=not self._is_meta
        )

    def spec(self) -> ImportedSpec:
        others = self._at_other_sizes()
        if others:
            with contextlib.suppress(_TakesOneSize):
                return self._attempt(others)
        return self._attempt([], only_its_size=bool(others))

    def _at_other_sizes(self) -> list[Observation]:
        try:
            _ = self._first
        except Exception:  # noqa: BLE001
            # The trace of a model that fails says best why.
            return []
        return sizes.at_other_sizes(self._runs, self._given, self._device)

    def _traced(self, any_size: bool) -> Trace:
        tracer = ShapeTracer(
            second_copy(self._model), importing=True, any_size=any_size
        )
        try:
            with torch.no_grad():
                trace = tracer.rerun(self._given.inputs, self._inputs(BATCH))
        except Exception as error:
            gaps = tracer.trace.obstacles()
            if not any(gap.blame <= Blame.MISTAKE for gap in gaps):
                gaps.insert(0, mistakes.failure(tracer.recording, error))
            raise ImportRefused("\n\n".join(explained(gaps))) from error
        if not (trace.graph.outputs or trace.obstacles()):
            raise ImportRefused("the model returns no tensor that comes from its input")
        if not trace.is_broken or any(gap.node for gap in trace.obstacles()):
            refuse_obstacles(trace)
        return trace

    def _attempt(
        self, others: list[Observation], only_its_size: bool = False
    ) -> ImportedSpec:
        """Writes a spec and proves it. With runs at `others`, the spec is for any size."""
        try:
            inference = self._traced(any_size=bool(others))
            if inference.is_broken:
                return self._broken(inference)
            trace = training.with_dropout(inference, self._inputs(BATCH), bool(others))
            return self._proved(inference, trace, others, only_its_size)
        except ImportRefused as refused:
            if others:
                raise _TakesOneSize(str(refused)) from refused
            raise

    def _broken(self, trace: Trace) -> ImportedSpec:
        faults = explained(trace.obstacles())
        tidy(trace, fusing=False)
        text = writing.spec_text(
            trace,
            self._name,
            self._starts,
            ["The model does not run. `archdsl check` on this spec says why."],
        )
        spec = ImportedSpec(text)
        spec.faults = faults
        return spec

    def _proved(
        self,
        inference: Trace,
        trace: Trace,
        others: list[Observation],
        only_its_size: bool,
    ) -> ImportedSpec:
        warnings = explained(
            inference.warnings + mistakes.never_called(inference, trace)
        )
        names = dict(zip(writing.output_names(trace), trace.graph.outputs))
        trace.graph.outputs = dict(zip(names, trace.graph.outputs.values()))
        trace.left_out = inference.left_out
        trace.guards += inference.guards
        tidy(trace)
        sizes.hold_to_sizes(trace, only_its_size)
        text = writing.spec_text(
            trace, self._name, self._starts, [_UNPROVED] * self._is_meta
        )
        report = check_text(Source("<imported>", text))
        if not report.ok:
            raise ImportRefused(f"the recovered spec has a fault:\n{report.errors[0]}")
        state = proving.state_for(report, trace)
        if not self._is_meta:
            built = proving.built_with(report, state)
            self._compare(built, names, others, inference)
            if trace.without_gradient:
                with torch.enable_grad():
                    gradients.prove_gradients(
                        second_copy(self._model),
                        built,
                        state,
                        self._inputs(BATCH),
                        trace.without_gradient[0],
                    )
        spec = ImportedSpec(f"{text}  expect params {report.params:_}\n")
        spec.map = checkpoints.map_for(state, self._model)
        constants = checkpoints.constants_in(state, self._model, self._original)
        spec.constants = {
            key: x.clone() for key, x in constants.items() if not x.is_meta
        }
        if unknown := [key for key, x in constants.items() if x.is_meta]:
            warnings.append(
                f"The constants {listed(abridged(unknown, 3))} have no values, "
                "and the net cannot run without them."
            )
        spec.warnings = warnings + [_UNPROVED] * self._is_meta
        return spec

    def _compare(
        self,
        built: nn.Module,
        names: dict[str, str],
        others: list[Observation],
        inference: Trace,
    ) -> None:
        try:
            runs = [self._first, *self._on_other_masks(inference)]
        except RuntimeError as error:
            raise ImportRefused(
                f"the model takes a batch of {BATCH}, but fails on one of {BATCH + 1}: {error}"
            ) from error
        if layer := self._first.overflow():
            raise ImportRefused(
                f"the model's values overflow at {layer}, so no spec can be proved against it"
            )
        for run in runs:
            try:
                where = run.difference(Observation(built, run.inputs), names)
            except (RuntimeError, IndexError) as error:
                where = f"and fails: {error}"
            if where:
                raise ImportRefused(
                    f"on a batch of {BATCH + 1}, the model computes something else than its spec, {where}.\n"
                    "Its results may depend on the size of the batch, as through len(x)."
                )
        failures = []
        for run in others:
            # A spec may take fewer sizes than the model, since it then raises.
            try:
                ours = Observation(built, run.inputs)
            except (RuntimeError, IndexError, AssertionError) as error:
                failures.append(str(error))
                continue
            if where := run.difference(ours, names):
                raise _TakesOneSize(where)
        if others and len(failures) == len(others):
            raise _TakesOneSize(failures[0])

    def _on_other_masks(self, inference: Trace) -> list[Observation]:
        """Runs in which each test of an integer input, such as `mask.all()`, goes the other way."""
        runs, given = [self._first], self._first.inputs
        places = [
            at
            for at, x in enumerate(self._given.inputs)
            if x.tensor.dtype is DType.INTEGER
        ]
        probes = (
            (at, fill) for fill in (torch.ones_like, torch.zeros_like) for at in places
        )
        for line, place in inference.mask_tests.items():
            while len(set().union(*(run.branches[line] for run in runs))) < 2:
                if not (probe := next(probes, None)):
                    raise refusal(guards.BRANCHES.what, place, guards.BRANCHES.cure)
                at, fill = probe
                runs.append(
                    Observation(
                        self._runs, [*given[:at], fill(given[at]), *given[at + 1 :]]
                    )
                )
        return runs[1:]
