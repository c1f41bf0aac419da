"""Lay out the steps of one definition, part by part."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import forms, plan
from archdsl.evaluate.files import Defined
from archdsl.evaluate.names import duplicate
from archdsl.evaluate.plan import Path
from archdsl.evaluate.scope import Scope
from archdsl.layers import Layout, Tensor
from archdsl.symbols import EarlierFault, Undecided, ValueNeeded, known
from archdsl.syntax import tree
from archdsl.wiring import (
    applying,
    batching,
    calls,
    claims,
    converting,
    labels,
    naming,
    sharing,
    validation,
)
from archdsl.wiring.circuit import (
    Binding,
    BlockStep,
    FailedStep,
    GroupStep,
    Instance,
    LayerStep,
    RepeatStep,
    ReuseStep,
    Step,
    Wire,
    all_steps,
)
from archdsl.wiring.converting import Converter, is_ordinary
from archdsl.wiring.tensors import Tensors

if TYPE_CHECKING:
    from archdsl.wiring.wirer import Input, Wirer

_STEPS_A_LAYER = 3


class Builder:
    """Each `place` method takes a part and the current tensor, adds steps, and returns the new tensor."""

    def __init__(
        self,
        wirer: "Wirer",
        inputs: list["Input"],
        cuts: dict[plan.Label, frozenset[Path]],
        scope: Scope,
    ) -> None:
        self.wirer = wirer
        self.steps: list[Step] = []
        self.in_sequence = False
        self._inputs = [wire for _, wire in inputs]
        self._cuts = cuts
        self._root = self._holder = Binding(self._inputs[0])
        self.bindings = {label: Binding(wire) for label, wire in inputs if label}
        if scope.input:
            self.bindings[scope.input] = Binding(self._inputs[0])
        self.tensors = Tensors(self, scope.measured)
        self.batch_of = max(
            self._inputs, key=lambda wire: converting.depth(wire.tensor)
        )
        """A tensor with the batch axis that layers have here."""
        self._reads_sizes = scope.reads_sizes
        self._has_claims = False
        self._top = self.steps
        self.tapped: dict[plan.Label, set[Path]] = {}
        self._names: dict[str, Span] = {}
        self.size = 0
        self.failed = False
        for label, wire in inputs:
            wire.name = label.name if label else None

    def run(
        self, body: plan.Part, is_net: bool, takes_outputs: bool
    ) -> dict[str, Wire]:
        """A net that is used as a block gives its first output. The others are labels inside it."""
        *parts, last = labels.flattened(body) or [plan.Nothing(body.span)]
        self.tensors.compute_measured()
        if not (takes_outputs and isinstance(last, plan.Outputs)):
            outputs = {"": self.place(body, self._inputs[0])}
        else:
            x = self.place(plan.Chain(body.span, tuple(parts)), self._inputs[0])
            outputs = {
                name: self.place(branch, x)
                for name, branch in zip(last.names, last.branches)
            }
        self.tensors.compute_measured(at_end=True)
        for name, wire in outputs.items():
            if is_net and not wire.tensor.is_batched:
                wire = outputs[name] = Converter(self, wire.span).expanded(
                    wire, self.batch_of
                )
            if name and not is_net:
                self._root.inner[name] = Binding(wire)
            wire.used = True
        return outputs if is_net else {"": next(iter(outputs.values()))}

    def place(self, part: plan.Part, x: Wire, label: plan.Label | None = None) -> Wire:
        """Wires a part behind `x`. `label` names the step that the part becomes."""
        try:
            match part:
                case plan.LayerCall():
                    return calls.layer(self, part, [x], label)
                case plan.Series() if label or (part.stem and not self.in_sequence):
                    return self._group(part, x, label)
                case plan.Series():
                    return self._series(part, x)
                case plan.BlockCall():
                    return calls.block(self, part, x, label)
                case plan.MergeCall() if label or self.in_sequence:
                    return self._group(part, x, label)
                case plan.MergeCall():
                    return self.merge(part, x)
                case plan.Labelled() if label:
                    return self.place(plan.Chain(part.span, (part,)), x, label)
                case plan.Labelled():
                    return self._labelled(part, x)
                case plan.Ref():
                    return self.tensor(part)
                case plan.Reuse():
                    return self._reuse(part, x)
                case plan.Claim():
                    return self.claim(part, self._told(part, x))
                case plan.Apply():
                    return self.tensors.apply(part, x, label)
                case plan.Each():
                    return batching.each(self, part, x, label)
                case plan.Mixture():
                    return batching.mixture(self, part, x, label)
                case plan.Choice():
                    return self.choice(part, x, label)
                case plan.Nothing():
                    return x
                case plan.Broken():
                    raise part.fault or EarlierFault()
            where = "start" if isinstance(part, plan.Inputs) else "end"
            raise Fault(
                "input", f"{type(part).__name__} can only {where} a net", part.span
            )
        except (Fault, Undecided) as error:
            call = part if isinstance(part, plan.LayerCall) else None
            return self.fail(
                error,
                FailedStep(part.span, [x], Wire(Tensor.unknown(), part.span), call),
            )

    def fail(self, error: Fault | Undecided, step: Step) -> Wire:
        """Record a fault at a step and carry on. `Undecided` comes from an earlier fault, so it adds none."""
        if isinstance(error, Fault):
            if error.diagnostic.code == "limit":
                raise error
            step.problem = error.diagnostic
        self.failed = True
        return self.add(step)

    def add(self, step: Step) -> Wire:
        for wire in step.consumed():
            wire.used = True
        step.equation = self.tensors.equation
        self.steps.append(step)
        self.wirer.evaluator.spend(_STEPS_A_LAYER, step.span)
        self.grow(
            max(step.instance.size, 1) if isinstance(step, BlockStep) else 1, step.span
        )
        return step.output

    def grow(self, layers: int, span: Span) -> None:
        self.size += layers
        if self.size > limits.LAYERS:
            raise limits.exceeded(
                "the net expands to too many layers", limits.LAYERS, span
            )

    @contextmanager
    def collecting(self, sequential: bool | None = None) -> Iterator[list[Step]]:
        """Gather the steps added meanwhile; with `sequential`, as those of a new module."""
        outer = self.steps, self.in_sequence, self._names
        self.steps = []
        self.in_sequence = self.in_sequence if sequential is None else sequential
        self._names = dict(self._names) if sequential is None else {}
        try:
            yield self.steps
        finally:
            self.steps, self.in_sequence, self._names = outer

    @contextmanager
    def at_top(self) -> Iterator[Wire]:
        """Labels that are placed meanwhile belong to the definition itself. Gives its input."""
        outer, self._holder = self._holder, self._root
        try:
            yield self._inputs[0]
        finally:
            self._holder = outer

    def prepare(self, part: plan.Part) -> None:
        if part.uses_labels:
            self.tensors.prepare(part)

    def _series(self, part: plan.Series, x: Wire) -> Wire:
        if isinstance(part, plan.Chain) and not part.listed:
            return self.series(part, x)
        self.prepare(part)
        self.tensors.open_loops.append(getattr(part, "for_span", part.span))
        try:
            return self.series(part, x)
        finally:
            self.tensors.open_loops.pop()

    def series(self, part: plan.Series, x: Wire) -> Wire:
        if isinstance(part, plan.Repeat):
            self.wirer.evaluator.spend(int(part.count), part.span)
            return self.repeat(part, x)
        for item in part.children():
            x = self.place(item, x)
            if self.tensors.has_unmeasured and self.steps is self._top:
                self.tensors.compute_measured()
        return x

    def _rounds(self, part: plan.Series, x: Wire) -> Wire:
        """Place a repeat round by round, each as a label inside the item that holds them."""
        for number, item in enumerate(forms.rounds_of(part) or ()):
            start = len(self.steps)
            x = self.place(item, x)
            blocks = [
                step
                for step in all_steps(self.steps[start:])
                if isinstance(step, BlockStep)
            ]
            self._holder.inner[str(number)] = Binding(x, blocks=blocks)
        x.used = True
        return x

    def repeat(self, part: plan.Repeat, x: Wire) -> Wire:
        """Wires a repeat.

        Once a round keeps the shape, all later ones are the same, so they are not checked again.
        """
        for left in range(part.count, 0, -1):
            start, size, labels = len(self.steps), self.size, len(self.bindings)
            y = self.place(part.part, x)
            has_labels = part.uses_labels or len(self.bindings) != labels
            keeps_shape = known(x.tensor, y.tensor) and y.tensor == x.tensor
            if left > 1 and keeps_shape and not (has_labels or self.failed):
                steps = self.steps[start:]
                self.steps[start:] = [RepeatStep(part.span, [x], y, steps, left)]
                self.grow((left - 1) * (self.size - size), part.span)
                work = _STEPS_A_LAYER * sum(1 for _ in all_steps(steps))
                self.wirer.evaluator.spend((left - 1) * work, part.span)
                return y
            x = y
        return x

    def choice(self, part: plan.Choice, x: Wire, label: plan.Label | None) -> Wire:
        raise ValueNeeded(part.condition)

    def _told(self, claim: plan.Claim, x: Wire) -> Wire:
        """`x` in the layout that a claim gives it.

        `Seq(…)` and `Map(…)` say where the features of a plain tensor are.
        """
        if x.tensor.layout is Layout.PLAIN and claim.layout:
            return Converter(self, claim.span).read_as(x, claim.layout)
        return x

    def claim(self, part: plan.Claim, x: Wire) -> Wire:
        self._has_claims = True
        try:
            claims.check_claim(part, x)
            if not known(x.tensor):
                raise EarlierFault
        except (Fault, EarlierFault) as error:
            y = claims.settled(part, x.tensor, holds=isinstance(error, EarlierFault))
            step = FailedStep(part.span, [x], Wire(y, x.span), claim=part)
            return self.fail(error, step)
        return x

    def _group(
        self, part: plan.Series | plan.MergeCall, x: Wire, label: plan.Label | None
    ) -> Wire:
        """Place a part as a module of its own."""
        sequential = isinstance(part, plan.Series)
        self.prepare(part)
        with self.collecting(sequential) as steps:
            if isinstance(part, plan.Series):
                place = self._rounds if label and label.by_rounds else self._series
                y, stem = place(part, x), naming.block_stem(part.stem or "")
            else:
                y, stem = self.merge(part, x), naming.layer_stem(part.call.entry.layer)
        self.steps.append(
            GroupStep(part.span, [x], y, steps, sequential, stem=stem, label=label)
        )
        return y

    def apply(self, step: LayerStep) -> Wire:
        try:
            applying.infer(step, self.wirer.memos)
        except (Fault, Undecided) as error:
            return self.fail(error, step)
        return self.add(step)

    def merge(self, part: plan.MergeCall, x: Wire) -> Wire:
        first = self.place(part.branches[0], x)
        return self.join(part, x, first) if part.when else first

    def join(self, part: plan.MergeCall, x: Wire, first: Wire) -> Wire:
        others = [self.place(branch, x) for branch in part.branches[1:]]
        layer = validation.validated(part.call, self.wirer.memos)
        converter, inputs = Converter(self, part.call.span), [first, *others]
        if not all(is_ordinary(wire.tensor) for wire in inputs):
            inputs = converter.inputs(layer, inputs, ())
        step = applying.step_of(layer, part.call, inputs)
        step.fork = part, x
        return converter.restored(self.apply(step))

    def take_name(self, label: plan.Label) -> None:
        naming.check_label(label, self.in_sequence)
        if label.name in self._names:
            raise duplicate(tree.Word(label.name, label.span), self._names[label.name])
        self._names[label.name] = label.span

    def _labelled(self, part: plan.Labelled, x: Wire) -> Wire:
        label, item = part.label, part.part
        binding = self.bindings[label] = Binding(
            Wire(Tensor.unknown(), part.span), label, item, parent=self._holder
        )
        self.take_name(label)
        if label in self._cuts:
            item = labels.truncated(item, self._cuts[label])
        outer, self._holder, start = self._holder, binding, len(self.steps)
        try:
            binding.wire = self.place(item, x, label)
        finally:
            self._holder = outer
        binding.step = next(
            (step for step in self.steps[start:] if step.label is label), None
        )
        outer.inner[label.name] = binding
        return binding.wire

    def binding(self, ref: plan.Ref) -> Binding:
        owner = ref.label if ref.label.source else ref.label.owner
        if owner and ref.label not in self.bindings and owner not in self.bindings:
            self.tensors.compute(owner)
        if ref.label not in self.bindings:
            if self.failed:
                raise EarlierFault
            message = f"the layers labelled `{ref.label.name}` have not run here"
            help = (
                "a label can be used only further right, in the chain where it stands"
            )
            raise Fault(
                "label",
                message,
                ref.span,
                related=[(ref.label.span, "the label")],
                help=help,
            )
        return self.bindings[ref.label]

    def tensor(self, ref: plan.Ref) -> Wire:
        binding = self.binding(ref)
        if ref.path and binding.wire.tensor.layout is Layout.UNKNOWN:
            raise EarlierFault
        if ref.path and binding.part is None and not ref.label.source:
            message = f"`{ref.span.brief}` looks inside a tensor that was passed in"
            raise Fault(
                "label",
                message,
                ref.span,
                help="pass the inner label itself, as in Head(body.layer2)",
            )
        wire = labels.tensor_at(binding, ref.path, ref.span)
        name = (ref.path or (ref.label.name,))[-1]
        if name.isidentifier() and not ref.label.is_input:
            wire.name = wire.name or name
        if wire.tensor.batch:
            labels.require_same_batch(wire.tensor, self.batch_of.tensor, ref.span)
        for label, path in labels.opened_by(binding, ref):
            self.tapped.setdefault(label, set()).add(path)
        return wire

    def _reuse(self, part: plan.Reuse, x: Wire) -> Wire:
        route, binding = labels.route_to(
            self.binding(part.ref), part.ref.path, part.ref.span
        )
        if self.failed and not binding.step:
            raise EarlierFault
        item, original = sharing.reusable(route, binding, part.ref.span)
        binding.reused = part.span
        bindings, holder = dict(self.bindings), self._holder
        self._holder = Binding(x)
        # What was computed inside the labelled layers is computed again.
        inside = {step.output for step in all_steps([original])}
        self.bindings = {
            label: each
            for label, each in bindings.items()
            if not (label.source and each.wire in inside)
        }
        with self.collecting(sequential=False) as steps:
            y = self.place(item, x, original.label)
        self.bindings, self._holder = bindings, holder
        twin = next((step for step in steps if step.label is original.label), steps[-1])
        step = ReuseStep(part.span, [x], y, steps, original, twin)
        sharing.check_same_weights(step)
        self.steps.append(step)
        return y

    def needless_ends(self) -> dict[plan.Label, frozenset[Path]]:
        """The labelled items of which only inner labels are used, each with the paths to those."""
        return {
            label: frozenset(paths)
            for label, paths in self.tapped.items()
            if not self.bindings[label].wire.used
            and label not in self._cuts
            and not self.failed
        }

    def finish(
        self,
        defined: Defined,
        arguments: dict[str, Any],
        outputs: dict[str, Wire],
        *,
        alias: bool,
        whole: bool,
        is_net: bool,
    ) -> Instance:
        if self.failed:
            self._merge_missing_sizes()
        else:
            faults = sharing.opened_and_reused(self.bindings.values())
            if whole:
                faults += self.unused(self._inputs if is_net else [])
            for fault in faults:
                span = fault.diagnostic.span
                self.fail(fault, FailedStep(span, [], Wire(Tensor.unknown(), span)))
        if (
            alias
            and len(self.steps) == 1
            and isinstance(use := self.steps[0], BlockStep)
        ):
            use.stem, self._root.step = None, use
        return Instance(
            defined,
            arguments,
            self._inputs,
            self.steps,
            outputs,
            self._root,
            self.size,
            self.failed,
            self._reads_sizes,
            self._has_claims,
        )

    def unused(self, inputs: list[Wire]) -> list[Fault]:
        shortened = [self.bindings[label].step for label in self._cuts]
        spared = set(all_steps([step for step in shortened if step]))
        return labels.unused(inputs, self.steps, spared)

    def _merge_missing_sizes(self) -> None:
        """Give all the layers that lack a size one error to share."""
        steps = [
            step
            for step in all_steps(self.steps)
            if isinstance(step, FailedStep)
            and step.problem
            and step.problem.code == "missing-size"
        ]
        if unsized := [step.call for step in steps if step.call]:
            merged = validation.missing_sizes(unsized)
            for step in steps:
                step.problem = merged
