"""The graph of a net: layers joined by typed values, in the order that they run.

A spec is flattened into one, and a live model is traced into one. It holds no PyTorch objects;
whoever has modules or tensors for its nodes keeps them in a dict beside it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from math import prod
from typing import Any, Literal

from archdsl.diagnostics import NOWHERE, Diagnostic, Span
from archdsl.layers import Layer, Shape, Tensor
from archdsl.layers.base import called_with
from archdsl.layers.experts import MoE
from archdsl.records import record
from archdsl.symbols import known


class Opaque(Layer):
    """Something that is run as it is: a traced operation that no layer does, or a swapped-in module."""

    operation: str = ""
    place: str = ""
    """The line of the model that runs it."""


@record
class Value:
    """An input of the net, or an output of a node."""

    tensor: Tensor
    producer: "Node | None" = None
    input_name: str = ""

    @property
    def name(self) -> str:
        return self.producer.name if self.producer else self.input_name

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def json_shape(self) -> list[int | None]:
        return [size if known(size) else None for size in self.shape]


@record
class Region:
    """One call of something that holds layers: a block, a `Sequential`, a merge or a `Reuse`."""

    kind: Literal["block", "sequence", "merge", "reuse", "container"]
    """A container is a traced module that is not called itself, such as a `ModuleList`."""
    parent: "Region | None"
    attribute: str
    """Its name in the module that holds it; empty if it adds no level to names."""
    path: str
    """Its path in the whole module."""
    title: str = ""
    """The name of the block or of the merge."""
    arguments: str = ""
    label: str = ""
    definition: int = -1
    """Equal for all calls of one block."""
    call: int = -1
    """Equal for calls that are written alike."""
    inputs: list[tuple[str, Value]] = field(default_factory=list)
    """The values that it uses, each with the name that it has for it, if any."""
    parameters: Mapping[str, float] = field(default_factory=dict)
    """Those of a block's parameters that are numbers or flags, by name."""
    is_net: bool = False
    """Whether the block is a net, for which weights may have been published."""
    span: Span = NOWHERE
    """Where a spec writes it."""


@record
class Equation:
    """One written equation in one call of its definition. Its nodes are shown as one."""

    name: str
    """Its `where` name or its label; empty if it has none."""
    span: Span


@record
class Node:
    """One run of one layer."""

    layer: Layer
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    input_names: tuple[str, ...] = ()
    """The names that the last of `inputs` are passed by."""

    name: str = ""
    """Unique in the graph. It is `module`, with `#2` and so on added for each `Reuse`."""
    module: str = ""
    """The path in the built module; for a layer with weights, the start of its `state_dict` keys."""
    attribute: str = ""
    """Its name in the module that holds it; empty if it has none."""
    region: Region | None = None

    weights: dict[str, Shape] = field(default_factory=dict)
    expert: "Graph | None" = None
    """For a `MoE`, one of its experts. `weights` holds those of all."""
    tied_to: str | None = None
    """The module of the `Embed` whose weight it shares."""
    params: int | None = None
    """Shared weights count where they are first used. None if a fault leaves it unknown."""
    macs: int | None = None

    span: Span = NOWHERE
    """Where a spec writes it."""
    written: str = ""
    """The layer's name in the spec, such as `CNN` for both its convolution and its ReLU."""
    label: str = ""
    implied: bool = False
    """Whether it is the flatten before a `Linear`, the ReLU of a `CNN` or `FC`, or a conversion."""
    equation: Equation | None = None
    problem: Diagnostic | None = None

    @property
    def kind(self) -> str:
        return self.layer.kind

    @property
    def x(self) -> Tensor:
        return self.inputs[0].tensor

    @property
    def positional_inputs(self) -> list[Value]:
        return self.inputs[: len(self.inputs) - len(self.input_names)]

    @property
    def named_inputs(self) -> dict[str, Value]:
        return dict(zip(self.input_names, self.inputs[len(self.positional_inputs) :]))

    @property
    def output(self) -> Value:
        """The first output, which most layers have alone."""
        return self.outputs[0]

    @property
    def tensor(self) -> Tensor:
        return self.outputs[0].tensor

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_first_run(self) -> bool:
        return self.name == self.module

    @property
    def buffers(self) -> dict[str, Shape]:
        if not (
            self.is_first_run and known(self.tensor, *(x.tensor for x in self.inputs))
        ):
            return {}
        if self.expert and isinstance(self.layer, MoE):
            return self.layer.for_each_expert(
                self.expert.shapes(lambda node: node.buffers)
            )
        return self.ask(self.layer.buffers)

    def key(self, name: str) -> str:
        """The `state_dict` key of one of its weights or buffers. That of a `Param` has the empty name."""
        return ".".join(filter(None, [self.module, name]))

    @property
    def within(self) -> str:
        """The path of the block that holds it, such as `layer2.0`; empty in the net itself."""
        return next((each.path for each in self.regions() if each.kind == "block"), "")

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels on the way to it, such as `layer2` and `downsample`."""
        written = [self.label, *(region.label for region in self.regions())]
        return tuple(filter(None, reversed(written)))

    def regions(self) -> Iterator[Region]:
        """The regions that hold the node, innermost first."""
        region = self.region
        while region:
            yield region
            region = region.parent

    def ask[Result](self, rule: Callable[..., Result]) -> Result:
        """What one of the layer's rules says of this node's inputs."""
        return called_with(
            rule, [each.tensor for each in self.inputs], self.input_names
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "arguments": self.layer.arguments(),
            "inputs": [source.name for source in self.inputs],
            "shape": self.output.json_shape,
            "params": self.params,
            "macs": self.macs,
        }

    def __repr__(self) -> str:
        return f"<{self.name}: {self.kind}({self.layer.arguments()}) → {self.tensor}>"


class Graph:
    """Edit it through its methods, which keep `users` true.

    The nodes are stored first, and refer only to earlier ones, so that pickling does not recurse deeply.
    """

    def __init__(self, inputs: Iterable[Value] = ()) -> None:
        self._nodes: dict[Node, None] = {}
        self.inputs = list(inputs)
        self.outputs: dict[str, Value] = {}
        """By name if the net has several; otherwise one, under the empty name."""
        self.region_outputs: dict[Region, dict[str, Value]] = {}
        """Each region's result under the empty name, and the values in it that are used by their labels."""
        self.reads_sizes = False
        """Whether some layer's arguments came from a tensor's shape, and so hold only for these inputs."""
        self._users: dict[Value, list[Node]] = defaultdict(list)

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes)

    def __iter__(self) -> Iterator[Node]:
        """The nodes in order. Those that are removed meanwhile are passed over."""
        return (node for node in self.nodes if node in self._nodes)

    def add(self, node: Node, *outputs: Tensor) -> Node:
        """Append a node, with a new value for each of its outputs."""
        node.outputs = [Value(tensor, node) for tensor in outputs]
        for value in node.inputs:
            self._users[value].append(node)
        self._nodes[node] = None
        return node

    def prepend(self, node: Node) -> Node:
        """Put a node between an input of the net and all that uses it."""
        (x,), nodes = node.inputs, self._nodes
        node.inputs, self._nodes = [], {}
        self.replace_uses(x, self.add(node, x.tensor).output)
        self.set_inputs(node, [x])
        self._nodes |= nodes
        return node

    def set_inputs(self, node: Node, inputs: Sequence[Value]) -> None:
        for value in node.inputs:
            self._users[value].remove(node)
        node.inputs = list(inputs)
        for value in inputs:
            self._users[value].append(node)

    def replace_uses(self, old: Value, new: Value) -> None:
        for user in dict.fromkeys(self._users[old]):
            self.set_inputs(
                user, [new if each is old else each for each in user.inputs]
            )
        self.outputs = {
            name: new if each is old else each for name, each in self.outputs.items()
        }

    def remove(self, node: Node) -> None:
        """Remove a node that nothing uses."""
        self.set_inputs(node, [])
        del self._nodes[node]

    def bypass(self, node: Node) -> None:
        """Remove a node, and give its users its first input instead."""
        self.replace_uses(node.output, node.inputs[0])
        self.remove(node)

    def prune(self) -> None:
        """Remove the nodes that no output needs."""
        outputs = set(self.outputs.values())
        for node in reversed(self.nodes):
            if not any(self._users[each] or each in outputs for each in node.outputs):
                self.remove(node)

    def users(self, value: Value) -> Sequence[Node]:
        """The nodes that take a value, once for each time that they do."""
        return self._users[value]

    def only_user(self, value: Value) -> Node | None:
        """The one node that sees a value, if nothing else does."""
        users = self._users[value]
        return (
            users[0] if len(users) == 1 and value not in self.outputs.values() else None
        )

    def downstream(self, starts: Iterable[Node]) -> set[Node]:
        """These nodes, and all that depend on them."""
        found = set(starts)
        for node in self._nodes:
            if any(value.producer in found for value in node.inputs):
                found.add(node)
        return found

    def copy(self) -> "Graph":
        """A graph with its own nodes and values, to edit. It shares the regions, but not their outputs."""
        values = {
            each: Value(each.tensor, None, each.input_name) for each in self.inputs
        }
        twin = Graph(values.values())
        twin.reads_sizes = self.reads_sizes
        for node in self._nodes:
            own = replace(node, inputs=[values[each] for each in node.inputs])
            twin.add(own, *(each.tensor for each in node.outputs))
            values.update(zip(node.outputs, own.outputs))
        twin.outputs = {name: values[each] for name, each in self.outputs.items()}
        return twin

    def contents(self) -> dict[Region | None, list[Node | Region]]:
        """What stands directly in each region, in order. None stands for the net itself."""
        contents: dict[Region | None, list[Node | Region]] = {None: []}
        for node in self._nodes:
            item: Node | Region = node
            holder = node.region
            while holder and holder not in contents:
                contents[holder], item, holder = [item], holder, holder.parent
            contents[holder].append(item)
        return contents

    @property
    def buffers(self) -> int:
        return sum(
            prod(shape) for node in self._nodes for shape in node.buffers.values()
        )

    @property
    def state_shapes(self) -> dict[str, Shape]:
        """The keys of the built module's `state_dict`, with their shapes."""
        return self.shapes(lambda node: node.weights | node.buffers)

    def shapes(self, of: Callable[[Node], dict[str, Shape]]) -> dict[str, Shape]:
        """Some of each node's weights or buffers, by their keys."""
        return {
            node.key(name): shape
            for node in self._nodes
            for name, shape in of(node).items()
        }

    def __deepcopy__(self, memo: object) -> "Graph":
        # A copy of a model may share its graph, since whoever edits one copies it first.
        return self
