"""Describe a net's branches in ways that do not depend on the order they are written in."""

from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from archdsl.analysis.outline import is_conversion
from archdsl.diagnostics.words import as_call
from archdsl.graph import Graph, Node, Value
from archdsl.layers.functions.axes import Several
from archdsl.layers.functions.elementwise import Operator, Where
from archdsl.layers.merge import Arithmetic


def is_commutative(node: Node) -> bool:
    if isinstance(node.layer, Operator):
        return node.layer.symbol in ("+", "*")
    return isinstance(node.layer, Arithmetic) and node.layer.operator in ("+", "*")


def call_text(node: Node) -> str:
    """What a node does, with all that tells it from another of its kind."""
    layer = node.layer
    if isinstance(layer, Operator):
        left, right = ("…" if n is None else n for n in (layer.left, layer.right))
        return f"{left} {layer.symbol} {right}"
    arguments = layer.arguments()
    if isinstance(layer, Where):
        arguments = ", ".join(
            "…" if n is None else str(n) for n in (layer.left, layer.right)
        )
    if node.expert:
        steps = (call_text(each) for each in node.expert if not is_conversion(each))
        arguments = f"{' → '.join(steps)}, {arguments}"
    piece = f"[{layer.piece}]" if isinstance(layer, Several) else ""
    return as_call(node.kind, arguments) + piece


class Route(NamedTuple):
    """The names of the inputs that reach a layer, and of the outputs that it reaches."""

    inputs: frozenset[str]
    outputs: frozenset[str]


class Stretch(NamedTuple):
    """Layers that follow one another with no fork or merge between them. Stretches sort by likeness."""

    inputs: list[str]
    labels: list[tuple[str, ...]]
    depth: int
    """The most layers on a way from an input to its first layer."""
    calls: tuple[tuple[str, str], ...]


class Branches:
    """Two nets that are to be compared must share `numbers`, which gives equal things equal numbers."""

    def __init__(self, graph: Graph, numbers: dict[Hashable, int]) -> None:
        self.graph, self._numbers = graph, numbers
        self.routes = self._routes()
        self.computes: dict[Value, int] = {}
        """Equal for two layers that apply the same steps to the same inputs."""
        self.stands: dict[Value, tuple[int, int]] = {}
        """Equal for two layers at the same place in equal chains."""
        self._chains: dict[Value, Stretch] = {}
        self._describe()

    def _number(self, *what: Hashable) -> int:
        return self._numbers.setdefault(what, len(self._numbers))

    def _routes(self) -> dict[Value, Route]:
        graph, empty = self.graph, frozenset[str]()
        inputs: dict[Value, frozenset[str]] = {
            each: frozenset([each.name]) for each in graph.inputs
        }
        for node in graph.nodes:
            inputs[node.output] = empty.union(*(inputs[each] for each in node.inputs))
        outputs = dict.fromkeys(inputs, empty)
        for name, end in graph.outputs.items():
            outputs[end] |= {name}
        for node in reversed(graph.nodes):
            for source in node.inputs:
                outputs[source] |= outputs[node.output]
        return {each: Route(inputs[each], outputs[each]) for each in inputs}

    def _describe(self) -> None:
        depths: dict[Value, int] = dict.fromkeys(self.graph.inputs, 0)
        for each in self.graph.inputs:
            self.computes[each] = self._number(each.name)
            self._chains[each] = Stretch([each.name], [], 0, ())
        calls = {node: (node.kind, call_text(node)) for node in self.graph.nodes}
        for node, call in calls.items():
            depths[node.output] = 1 + max(
                (depths[each] for each in node.inputs), default=0
            )
            operands = [self.computes[each] for each in node.inputs]
            if is_commutative(node):
                operands.sort()
            self.computes[node.output] = self._number(call, *operands)
            if node.output in self._chains:
                continue
            members = list(self._chain_from(node))
            chain = Stretch(
                sorted(self.routes[node.output].inputs),
                sorted({each.labels for each in members} - {()}),
                depths[node.output],
                tuple(calls[each] for each in members),
            )
            number = self._number(chain.calls)
            for place, member in enumerate(members):
                self._chains[member.output], self.stands[member.output] = (
                    chain,
                    (number, place),
                )

    def _chain_from(self, node: Node) -> Iterator[Node]:
        yield node
        while (
            len(users := self.graph.users(node.output)) == 1
            and len(users[0].inputs) == 1
        ):
            node = users[0]
            yield node

    def sorted_nodes(self, first_outputs: Collection[str]) -> list[Node]:
        """A running order that stays the same when branches or outputs are only reordered."""
        outputs = self.graph.outputs
        names = sorted(first_outputs) + [n for n in outputs if n not in first_outputs]
        starts = [
            *(outputs[name] for name in names),
            *(node.output for node in self.graph),
        ]
        waiting = [(each.producer, False) for each in reversed(starts)]
        order: dict[Node, None] = {}
        while waiting:
            node, is_ready = waiting.pop()
            if node is None or node in order:
                continue
            if is_ready:
                order[node] = None
                continue
            sources = sorted(
                node.inputs, key=lambda each: (self._chains[each], self.computes[each])
            )
            waiting += [
                (node, True),
                *((each.producer, False) for each in reversed(sources)),
            ]
        return list(order)
