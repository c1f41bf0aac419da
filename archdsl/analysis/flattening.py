"""Flatten a circuit into a graph: open each block, unroll each repeat, and name each layer."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import field, replace
from typing import NamedTuple

from archdsl.diagnostics import Diagnostic
from archdsl.evaluate import plan
from archdsl.evaluate.values import block_arguments
from archdsl.graph import Equation, Graph, Node, Region, Value
from archdsl.layers import Layer, Shape
from archdsl.records import record
from archdsl.symbols import known
from archdsl.syntax import tree
from archdsl.wiring.circuit import (
    BlockStep,
    FailedStep,
    GroupStep,
    Instance,
    LayerStep,
    MixtureStep,
    RepeatStep,
    ReuseStep,
    Step,
    Wire,
)
from archdsl.wiring.naming import Numbering


class Unchecked(Layer):
    """Stands in the graph for an item that is faulty, or that a fault kept from being checked."""


class Place(NamedTuple):
    """Where a faulty step stands in the net."""

    step: Step
    within: str
    """The block instance that holds it, such as `layer2.0`; empty in the net itself."""
    instance: Instance
    after: Value | None


Places = dict[Diagnostic, Place]


def flatten(net: Instance) -> tuple[Graph, Places]:
    """The graph of a net, and where each of its faults first occurs."""
    values = {
        wire: Value(wire.tensor, None, wire.name or "input") for wire in net.inputs
    }
    flattener = _Flattener(Graph(values.values()))
    flattener.add(net.steps, _Holder(net, "", values, Numbering(net.reserved_names)))
    flattener.graph.reads_sizes |= net.reads_sizes
    flattener.graph.outputs = {
        name: values[wire] for name, wire in net.outputs.items() if wire in values
    }
    return flattener.graph, flattener.places


@record
class _Holder:
    """The module whose steps are being added."""

    instance: Instance
    within: str
    """The path of `instance`."""
    values: dict[Wire, Value]
    numbering: Numbering
    region: Region | None = None
    path: str = ""
    is_reused: bool = False
    twins: dict[Step, str] = field(default_factory=dict)
    """Under a `Reuse`, the path of the module that a step runs again."""


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _name_of(equation: plan.Label, instance: Instance) -> str:
    """What an equation's result is called: its own name, or all those that its list is unpacked into."""
    for entry in instance.defined.node.where:
        targets = entry.names() if isinstance(entry, tree.LocalName) else ()
        names = [name.text for name in targets]
        if names[:1] == [equation.name]:
            return f"{names[0]}, …, {names[-1]}" if names[3:] else ", ".join(names)
    return equation.name


class _Flattener:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.places: Places = {}
        self._runs: Counter[str] = Counter()
        self._paths: dict[tuple[str, Step], str] = {}
        """The path of each labelled step and each block, by the path of the instance that holds it."""
        self._numbers: dict[Hashable, int] = {}
        self._arguments: dict[Step, str] = {}
        self._equations: dict[Hashable, Equation] = {}
        self._experts: dict[Step, tuple[Graph, dict[str, Shape]]] = {}

    def add(self, steps: list[Step], holder: _Holder) -> None:
        for step in steps:
            name = holder.numbering.name(step)
            path = holder.twins.get(step, _joined(holder.path, name))
            if step.label or isinstance(step, BlockStep):
                self._paths[holder.within, step] = path
            if step.problem and step.problem not in self.places:
                after = holder.values.get(step.inputs[0]) if step.inputs else None
                self.places[step.problem] = Place(
                    step, holder.within, holder.instance, after
                )
            match step:
                case LayerStep():
                    self._layer(step, holder, name, path)
                case BlockStep():
                    self._block(step, holder, name, path)
                case GroupStep():
                    title = (step.stem or "").capitalize()
                    region = Region(
                        "sequence" if step.sequential else "merge",
                        holder.region,
                        name,
                        path,
                        title,
                        span=step.span,
                    )
                    self._group(step, holder, region)
                case ReuseStep():
                    original = self._paths[holder.within, step.original]
                    path = _joined(holder.path, "reuse")
                    region = Region(
                        "reuse", holder.region, name, path, "Reuse", span=step.span
                    )
                    region.arguments = original.rpartition(".")[2]
                    inner = replace(holder, is_reused=True, twins={step.twin: original})
                    self._group(step, inner, region)
                case RepeatStep():
                    self._repeat(step, holder)
                case FailedStep() if step.inputs:
                    source = holder.values[step.inputs[0]]
                    node = Node(
                        Unchecked(), [source], name=source.name, region=holder.region
                    )
                    self._append(node, step, holder)

    def _append(self, node: Node, step: Step, holder: _Holder) -> None:
        node.span, node.problem = step.span, step.problem
        holder.values[step.output] = self.graph.add(node, step.output.tensor).output

    def _layer(self, step: LayerStep, holder: _Holder, name: str, path: str) -> None:
        if not name:
            # No label has brackets, so these paths are nobody else's.
            is_flatten = step.implied and step.layer.kind == "Flatten"
            path = _joined(
                holder.path, "flatten" if is_flatten else f"({step.layer.kind.lower()})"
            )
        run = self._runs[path] = self._runs[path] + 1
        node = Node(
            step.layer,
            [holder.values[wire] for wire in step.inputs],
            input_names=step.input_names,
            name=path if run == 1 else f"{path}#{run}",
            module=path,
            attribute=name,
            region=holder.region,
            written=step.call.entry.name,
            label=step.label.name if step.label else "",
            implied=step.implied,
        )
        if step.cost:
            node.weights, node.macs = step.cost.weights, step.macs
            node.params = 0 if holder.is_reused else step.params
        if written := step.equation:
            if (key := (holder.region, written)) not in self._equations:
                name = _name_of(written, holder.instance)
                self._equations[key] = Equation(name, written.span)
            node.equation = self._equations[key]
        if isinstance(step, MixtureStep):
            self._mixture(step, node, holder)
        if step.tie:
            node.tied_to = holder.within
            for each in step.tie:
                node.tied_to = self._paths[node.tied_to, each]
        self._append(node, step, holder)

    def _mixture(self, step: MixtureStep, node: Node, holder: _Holder) -> None:
        if step not in self._experts:
            token = Value(step.token.tensor, None, "token")
            inner, values = _Flattener(Graph([token])), {step.token: token}
            inner.places, inner._numbers = self.places, self._numbers
            twins = dict.fromkeys(step.expert, "")
            own = _Holder(
                holder.instance, node.module, values, Numbering(()), twins=twins
            )
            inner.add(step.expert, own)
            inner.graph.outputs = {"": values[step.expert[-1].output]}
            weights = inner.graph.shapes(lambda each: each.weights)
            self._experts[step] = (
                inner.graph,
                node.weights | step.layer.for_each_expert(weights),
            )
        node.expert, node.weights = self._experts[step]
        if not known(node.params, node.macs):
            node.params = node.macs = None

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _block(self, use: BlockStep, holder: _Holder, name: str, path: str) -> None:
        call, instance, outer = use.call, use.instance, holder.values
        values = {own: outer[wire] for own, wire in zip(instance.inputs, use.inputs)}
        if use not in self._arguments:
            self._arguments[use] = block_arguments(call)
        region = Region(
            "block",
            holder.region,
            name,
            path,
            call.block.name,
            self._arguments[use],
            use.label.name if use.label else "",
            self._number(call.block),
            self._number(call.final_key),
            [(wire.name or "", value) for wire, value in values.items() if wire.used],
            {k: v for k, v in instance.arguments.items() if isinstance(v, int | float)},
            call.block.node.keyword == "net",
            use.span,
        )
        self.graph.reads_sizes |= instance.reads_sizes
        numbering = Numbering(instance.reserved_names)
        inner = _Holder(
            instance, path, values, numbering, region, path, holder.is_reused
        )
        self.add(instance.steps, inner)
        outputs = self.graph.region_outputs[region] = {}
        outer[use.output] = outputs[""] = values[instance.output]
        for labels, tap in use.taps.items():
            outer[tap.outside] = outputs[".".join(labels)] = values[tap.inside]

    def _group(
        self, step: GroupStep | ReuseStep, holder: _Holder, region: Region
    ) -> None:
        region.label = step.label.name if step.label else ""
        region.call = self._number(step.span)
        region.inputs = [("", holder.values[step.inputs[0]])]
        numbering = Numbering(holder.instance.reserved_names, region.kind == "sequence")
        self.add(
            step.steps,
            replace(holder, numbering=numbering, region=region, path=region.path),
        )
        self.graph.region_outputs[region] = {"": holder.values[step.output]}

    def _repeat(self, step: RepeatStep, holder: _Holder) -> None:
        values, (start,) = holder.values, step.inputs
        first = values[start]
        for _ in range(step.times):
            self.add(step.steps, holder)
            values[start] = values[step.output]
        values[start] = first
