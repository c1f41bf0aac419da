"""Turn a traced graph into chains: merges from the graph, blocks and groups from the modules."""

import keyword
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import count
from typing import Any

import networkx as nx
from torch import nn

from archdsl.evaluate.functions import BUILT_INS
from archdsl.graph import Node, Region, Value
from archdsl.importing.errors import ImportRefused
from archdsl.importing.spelling import Name, arguments_of
from archdsl.layers import registry
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.records import record
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import Trace
from archdsl.wiring import naming

_ROOT = "before every input"


@dataclass
class Item:
    """One item of a chain. `kind` is a layer's name, or `block`, `group`, `claim` or `ref`."""

    kind: str
    arguments: dict[str, Any] = field(default_factory=dict)
    chains: list[list["Item"]] = field(default_factory=list)
    """A merge's branches, or the one body of a group or block."""
    label: str = ""
    referred_to: bool = False
    times: Any = 1
    condition: Any = True
    block: Any = None
    """For a block, the name of its class; later, its definition."""
    cin: int = field(default=0, compare=False)


@record
class _Unit:
    """A node, or a module with one tensor in and one out."""

    inputs: list[Value]
    output: Value
    nodes: list[Node]
    region: Region | None
    name: str = ""


class Structurer:
    """Writes the items of a trace's net. It does not change the trace."""

    def __init__(self, trace: Trace) -> None:
        self.in_order: list[Node] = []
        """The nodes with weights, in the order that the spec has them."""
        self._trace, self._graph = trace, trace.graph
        self._placed: set[int] = set()

    def net(self) -> list[Item]:
        inputs, outputs = self._graph.inputs, self._graph.outputs
        chains = _Chains(self, self.units(self._graph.nodes, None), inputs)
        if len(outputs) == 1:
            return chains.finish(chains.between(inputs[0], *outputs.values()))
        fork = Item("Outputs", {"names": tuple(outputs)})
        return chains.finish(chains.forked(fork, inputs[0], list(outputs.values())))

    def units(self, nodes: list[Node], holder: Region | None) -> list[_Unit]:
        """Modules with several inputs or outputs are dissolved, and their parts lose their names."""
        parts: dict[Region | Node, list[Node]] = {}
        for node in nodes:
            inner = (each for each in node.regions() if each.parent is holder)
            parts.setdefault(next(inner, node), []).append(node)
        # A ModuleList whose entries run apart cannot be one labelled group.
        runs = Counter(
            part.path
            for part in parts
            if isinstance(part, Region) and part.kind == "container"
        )
        units = []
        for part, inside in parts.items():
            if isinstance(part, Node):
                operands = part.inputs[: len(part.inputs) - len(part.input_names)]
                units.append(_Unit(operands, part.output, inside, None))
                continue
            inputs, outputs = self._boundary(inside)
            weighted = [node.region for node in inside if node in self._trace.weights]
            is_layer = weighted in ([], [part])
            if (
                len(inputs) == len(outputs) == 1
                and not is_layer
                and runs[part.path] < 2
            ):
                units.append(_Unit(inputs, outputs[0], inside, part, part.attribute))
                continue
            for unit in self.units(inside, part):
                unit.name = part.attribute if is_layer and self.identity(unit) else ""
                units.append(unit)
        return units

    def _boundary(self, nodes: list[Node]) -> tuple[list[Value], list[Value]]:
        """The values that these nodes take from others, and those that they give to others."""
        inside, ends = set(nodes), self._graph.outputs.values()
        inputs = {x: None for n in nodes for x in n.inputs if x.producer not in inside}
        return list(inputs), [
            node.output
            for node in nodes
            if node.output in ends
            or not inside.issuperset(self._graph.users(node.output))
        ]

    def identity(self, unit: _Unit) -> tuple[int, ...]:
        """Which weights a unit uses."""
        weights = (self._trace.weights.get(node, {}) for node in unit.nodes)
        return tuple(storage_of(x) for each in weights for x in each.values())

    def items(self, unit: _Unit) -> list[Item]:
        label = _usable(unit.name)
        if unit.region is None:
            (node,) = unit.nodes
            if weights := self.identity(unit):
                self._place(node, weights)
            kind = "claim" if node.kind == "ShapeClaim" else node.kind
            return [Item(kind, arguments_of(node.layer), label=label)]
        module = self._trace.modules[unit.region]
        is_sequence = isinstance(module, nn.Sequential | nn.ModuleList)
        chains = _Chains(self, self.units(unit.nodes, unit.region), unit.inputs)
        body = chains.finish(chains.between(unit.inputs[0], unit.output))
        is_plain = type(module).__module__.startswith("torch.nn")
        self_contained = not any(item.referred_to for item in walk(body))
        if is_sequence and label and self_contained:
            return [Item("group", chains=[body], label=label)]
        if is_plain and self_contained and not any(item.label for item in walk(body)):
            return body
        return [
            Item(
                "block",
                chains=[body],
                label=label,
                block=type(module).__name__,
                cin=unit.inputs[0].tensor.features,
            )
        ]

    def _place(self, node: Node, weights: tuple[int, ...]) -> None:
        if self._placed.intersection(weights):
            raise ImportRefused(
                f"the weights of {node.module} are shared between modules, which the language cannot say"
            )
        self._placed.update(weights)
        self.in_order.append(node)


def walk(items: list[Item]) -> Iterator[Item]:
    """Every item of one definition."""
    for item in items:
        yield item
        for chain in item.chains if item.kind != "block" else ():
            yield from walk(chain)


def _usable(name: str) -> str:
    reserved = (
        name in naming.MODULE_ATTRIBUTES | naming.SEQUENTIAL_ATTRIBUTES
        or name in registry.NAMES
        or (name in BUILT_INS and name not in FUNCTIONS)
    )
    plain = (
        name.isascii()
        and name.isidentifier()
        and name[0].islower()
        and not keyword.iskeyword(name)
    )
    return name if plain and not reserved and name != "cin" else ""


class _Chains:
    """The graph of one module as nested chains. What does not nest is reached through labels."""

    def __init__(
        self, owner: Structurer, units: list[_Unit], inputs: list[Value]
    ) -> None:
        self._owner = owner
        self._makers = {unit.output: unit for unit in units}
        self._graph: nx.DiGraph[Any] = nx.DiGraph([(_ROOT, value) for value in inputs])
        self._graph.add_edges_from(
            (value, unit.output) for unit in units for value in unit.inputs
        )
        self._forks = nx.immediate_dominators(self._graph, _ROOT)
        self._depths: dict[Any, int] = {}
        for value in nx.topological_sort(self._graph):
            own = len(self._makers[value].nodes) if value in self._makers else 0
            self._depths[value] = own + max(
                (self._depths[each] for each in self._graph.pred[value]), default=0
            )
        self._labels = {_usable(unit.name) for unit in units} | {
            value.name for value in inputs
        }
        self._entry = Item("Id", label=inputs[0].name if inputs[1:] else "")
        self._written = {inputs[0]: self._entry} | {
            value: Item("Id", label=value.name) for value in inputs[1:]
        }
        self._named_inputs = bool(inputs[1:])
        self._runs = Counter(map(owner.identity, units))
        self._by_weights: dict[tuple[int, ...], Item] = {}

    def finish(self, items: list[Item]) -> list[Item]:
        return (
            [self._entry, *items]
            if self._entry.referred_to and not self._named_inputs
            else items
        )

    def between(self, start: Value, end: Value) -> list[Item]:
        """The items that give `end` when the current tensor is `start`."""
        units = []
        while end is not start and end not in self._written:
            units.append(self._makers[end])
            fork = self._forks[end]
            # A merge whose branches part before `start` stands here, and reaches back by labels.
            parts_earlier = (
                not isinstance(fork, Value) or self._depths[fork] < self._depths[start]
            )
            end = start if units[-1].inputs[1:] and parts_earlier else fork
        items = (
            []
            if end is start
            else [Item("ref", {"label": self._label_of(self._written[end])})]
        )
        for unit in reversed(units):
            items += self._merge(unit, end) if unit.inputs[1:] else self._single(unit)
            end, self._written[unit.output] = unit.output, items[-1]
        return items

    def forked(self, item: Item, start: Value, ends: list[Value]) -> list[Item]:
        """The items that all `ends` share, and then `item` with a branch to each."""
        tree = nx.DiGraph(
            (fork, each) for each, fork in self._forks.items() if each != _ROOT
        )
        fork = reduce(partial(nx.lowest_common_ancestor, tree), ends)
        fork = fork if isinstance(fork, Value) else start
        items = self.between(start, fork)
        item.chains = [self.between(fork, end) for end in ends]
        return [*items, item]

    def _label_of(self, item: Item) -> str:
        item.referred_to = True
        if not item.label:
            item.label = next(
                name for n in count(1) if (name := f"skip{n}") not in self._labels
            )
            self._labels.add(item.label)
        return item.label

    def _single(self, unit: _Unit) -> list[Item]:
        weights = self._owner.identity(unit)
        node, embed = unit.nodes[0], self._by_weights.get(weights[:1])
        if (
            embed
            and embed.kind == "Embed"
            and unit.region is None
            and node.kind == "Linear"
        ):
            self._owner.in_order.append(node)
            return [
                Item(
                    "Linear",
                    arguments_of(node.layer) | {"tie": Name(self._label_of(embed))},
                    label=_usable(unit.name),
                )
            ]
        if weights in self._by_weights:
            return [Item("Reuse", {"label": self._label_of(self._by_weights[weights])})]
        items = self._owner.items(unit)
        if unit.region is None and node.input_names:
            items[0].arguments["like"] = Name(
                self._label_of(self._written[node.inputs[-1]])
            )
        if weights:
            if items[1:] and self._runs[weights] > 1:
                items = [Item("group", chains=[items])]
            self._by_weights[weights] = items[-1]
        return items

    def _merge(self, unit: _Unit, fork: Value) -> list[Item]:
        (node,) = unit.nodes
        ends = list(node.inputs)
        is_sum = node.kind == "Add" and not vars(node.layer)["broadcast"]
        if is_sum:
            ends.sort(key=lambda end: -self._depths[end])
        item = Item(
            node.kind,
            arguments_of(node.layer),
            [self.between(fork, end) for end in ends],
        )
        body, shortcut = item.chains[:2]
        if (
            is_sum
            and body
            and (
                not shortcut
                or (len(shortcut) <= 2 and shortcut[0].kind != "ref" and body[1:])
            )
        ):
            item.kind, item.arguments = "Res", {"when": True}
        return [item]
