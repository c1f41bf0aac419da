"""The checked graph: every layer of a net, in the order that they run."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import field
from itertools import dropwhile, groupby, takewhile
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from archdsl.diagnostics import Span
from archdsl.layers import Layer, Layout, Shape, Tensor
from archdsl.records import record
from archdsl.symbols import known
from archdsl.wiring.circuit import (
    Again,
    Apply,
    Failure,
    Group,
    Instance,
    Step,
    Use,
    Wire,
)

if TYPE_CHECKING:
    import networkx as nx


@record
class Input:
    name: str
    tensor: Tensor


@record
class Node:
    """One run of one layer."""

    name: str
    """Unique in the graph. It is `module`, with `#2` and so on added for each `Reuse`."""
    module: str
    """The path in the built module; for a layer with weights, the start of its `state_dict` keys."""
    layer: Layer
    inputs: tuple["Node | Input", ...]
    side_inputs: tuple[str, ...]
    """The arguments that the last of `inputs` are passed as."""
    x: Tensor
    tensor: Tensor
    weights: dict[str, Shape]
    params: int
    """Shared weights count where they are first used."""
    macs: int
    span: Span
    written: str
    """The layer's name in the spec, such as `CNN` for both its convolution and its ReLU."""
    within: str
    """The block instance that holds it, such as `layer2.0`; empty in the net itself."""
    labels: tuple[str, ...]
    """The labels on the way to it, such as `layer2` and `downsample`."""
    implied: bool
    tied_to: str | None
    """The module of the `Embed` whose weight it shares."""

    @property
    def kind(self) -> str:
        return self.layer.kind

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def buffers(self) -> dict[str, Shape]:
        return (
            self.layer.buffers(self.x)
            if self.name == self.module and known(self.x)
            else {}
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "arguments": self.layer.arguments(),
            "inputs": [source.name for source in self.inputs],
            "shape": shape_json(self.tensor),
            "params": self.params,
            "macs": self.macs,
        }

    def __repr__(self) -> str:
        return f"<{self.name}: {self.kind}({self.layer.arguments()}) → {self.tensor}>"


def shape_json(tensor: Tensor) -> list[int | None]:
    return [size if known(size) else None for size in tensor.shape]


class Place(NamedTuple):
    """Where a faulty step stands in the net."""

    step: Step
    within: str
    """The block instance that holds it, such as `layer2.0`; empty in the net itself."""
    instance: Instance
    after: Node | Input | None


@record
class Graph:
    inputs: list[Input]
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, Node | Input | None] = field(default_factory=dict)

    @property
    def buffers(self) -> int:
        return sum(
            prod(shape) for node in self.nodes for shape in node.buffers.values()
        )

    def users(self) -> dict[Node | Input, list[Node]]:
        users: dict[Node | Input, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        return users

    def downstream(self, starts: Iterable[Node]) -> set[Node]:
        """These layers, and all that depend on them."""
        found = set(starts)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    @property
    def state_shapes(self) -> dict[str, Shape]:
        """The keys of the built module's `state_dict`, with their shapes."""
        return {
            f"{node.module}.{name}": shape
            for node in self.nodes
            for name, shape in (node.weights | node.buffers).items()
        }

    def to_networkx(self) -> "nx.DiGraph[str]":
        import networkx as nx

        graph: nx.DiGraph[str] = nx.DiGraph()
        for node in self.nodes:
            graph.add_node(
                node.name,
                kind=node.kind,
                shape=node.shape,
                params=node.params,
                macs=node.macs,
                layer=node.layer,
            )
            graph.add_edges_from(
                (source.name, node.name, {"shape": source.shape})
                for source in node.inputs
                if isinstance(source, Node)
            )
        return graph

    def __deepcopy__(self, memo: object) -> "Graph":
        return self


def first_branches(end: Node | Input | None) -> list[Node | Input]:
    """The way from an input to `end`, taking the first branch of every merge."""
    way = []
    while end:
        way.append(end)
        end = end.inputs[0] if isinstance(end, Node) and end.inputs else None
    return way[::-1]


def size_trace(end: Node | Input | None) -> list[int]:
    """The first spatial axis each time it changes, while the tensor is a feature map."""
    tensors = dropwhile(
        lambda x: not _is_feature_map(x), (node.tensor for node in first_branches(end))
    )
    maps = takewhile(lambda x: _is_feature_map(x) and known(x.spatial[0]), tensors)
    return [size for size, _ in groupby(x.spatial[0] for x in maps)]


def _is_feature_map(x: Tensor) -> bool:
    return x.is_map or (x.layout is Layout.LAST and x.rank > 1)


def flatten(net: Instance) -> tuple[Graph, list[Place]]:
    """The graph of a net, and the places of its faults."""
    inputs = [Input(wire.name or "input", wire.tensor) for wire in net.inputs]
    flattener = _Flattener(Graph(inputs))
    sources: Sources = dict(zip(net.inputs, inputs))
    flattener.steps(net.steps, _Context(net, "", sources), "")
    flattener.graph.outputs = {
        name: sources.get(wire) for name, wire in net.outputs.items()
    }
    return flattener.graph, flattener.places


Sources = dict[Wire, Node | Input | None]


class _Context(NamedTuple):
    instance: Instance
    path: str
    sources: Sources
    again: Again | None = None
    reused: bool = False
    labels: tuple[str, ...] = ()


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _labels_of(step: Step) -> tuple[str, ...]:
    return tuple(each.label.name for each in step.lineage() if each.label)


def _path_of(route: list[Step], start: str) -> str:
    return _joined(start, *(each.name for step in route for each in step.lineage()))


class _Flattener:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.places: list[Place] = []
        self._runs: Counter[str] = Counter()

    def steps(self, steps: list[Step], context: _Context, prefix: str) -> None:
        sources = context.sources
        for step in steps:
            path = _joined(prefix, step.name)
            if context.again and step is context.again.twin:
                path = _path_of([context.again.original], context.path)
            if step.problem:
                after = sources.get(step.inputs[0]) if step.inputs else None
                self.places.append(Place(step, context.path, context.instance, after))
            match step:
                case Apply():
                    sources[step.output] = self._node(
                        step, context, path if step.name else _joined(prefix, "flatten")
                    )
                case Use():
                    self._use(step, context, path)
                case Group():
                    self.steps(step.steps, context, path)
                case Again():
                    self.steps(
                        step.steps,
                        context._replace(again=step, reused=True),
                        _joined(prefix, "reuse"),
                    )
                case Failure() if step.inputs:
                    sources[step.output] = sources.get(step.inputs[0])

    def _use(self, use: Use, context: _Context, path: str) -> None:
        outer = context.sources
        inner: Sources = {
            own: outer.get(wire) for own, wire in zip(use.instance.inputs, use.inputs)
        }
        self.steps(
            use.instance.steps,
            _Context(
                use.instance,
                path,
                inner,
                reused=context.reused,
                labels=context.labels + _labels_of(use),
            ),
            path,
        )
        outer[use.output] = inner.get(use.instance.output)
        outer.update({tap.outside: inner.get(tap.inside) for tap in use.taps.values()})

    def _node(self, step: Apply, context: _Context, path: str) -> Node:
        self._runs[path] += 1
        run = self._runs[path]
        node = Node(
            name=path if run == 1 else f"{path}#{run}",
            module=path,
            layer=step.layer,
            inputs=tuple(filter(None, map(context.sources.get, step.inputs))),
            side_inputs=step.side_inputs,
            x=step.x,
            tensor=step.output.tensor,
            weights=step.weights,
            params=0 if context.reused else step.params,
            macs=step.macs,
            span=step.span,
            written=step.call.entry.name,
            within=context.path,
            labels=context.labels + _labels_of(step),
            implied=step.implied,
            tied_to=_path_of(step.tie, context.path) if step.tie else None,
        )
        self.graph.nodes.append(node)
        return node
