"""Divide a traced graph into the parts of each definition: layers, blocks and groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import field

import torch
from torch import nn

from archdsl.diagnostics.words import numbered
from archdsl.graph import Node, Region, Value
from archdsl.importing.labels import usable
from archdsl.importing.measuring import Measurements
from archdsl.layers.functions import axes, conversions, reductions
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.merge import Merge
from archdsl.records import record
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import Trace
from archdsl.runtime.tracing.trace import is_from_torch

_IN_A_CHAIN = reductions.Reduction, axes.Flip, axes.CumulativeSum, conversions.ReadAs
# A module without weights is written in place unless it has this many operations.
_WORTH_A_BLOCK = 5


@record
class Unit:
    """A node, or a call of a module that gives one tensor."""

    inputs: list[Value]
    """A node's operands, or the one tensor that a module takes as the current one."""
    output: Value
    nodes: list[Node]
    named: dict[str, Value] = field(default_factory=dict)
    measured: list[Value] = field(default_factory=list)
    """The other values that it needs: for their sizes or, in a group, for its members."""
    region: Region | None = None
    members: list["Unit"] = field(default_factory=list)
    is_group: bool = False
    path: tuple[str, ...] = ()
    """Its name in the model, after those of the modules around it that are written in place."""
    label: str = ""

    @property
    def is_merge(self) -> bool:
        return self.region is None and isinstance(self.nodes[0].layer, Merge)

    @property
    def is_equation(self) -> bool:
        layer = self.nodes[0].layer
        is_function = isinstance(layer, TensorFunction) and not isinstance(
            layer, _IN_A_CHAIN
        )
        return self.region is None and is_function

    @property
    def others(self) -> list[Value]:
        return [*self.named.values(), *self.measured]


class Divider:
    """Divides a trace into units, without changing it."""

    def __init__(self, trace: Trace, measurements: Measurements) -> None:
        self._trace, self._measurements = trace, measurements
        state = trace.modules[None].state_dict().items()
        self._keys = {
            storage_of(tensor): name
            for name, tensor in state
            if torch.is_tensor(tensor)
        }
        self._order = {node: place for place, node in enumerate(trace.graph)}
        self._users: dict[Value, list[Node | None]] = defaultdict(list)
        self._sharers: dict[int, list[Node]] = defaultdict(list)
        for node in trace.graph:
            for value in self._needs(node):
                self._users[value].append(node)
            for storage in set(self.identity([node])):
                self._sharers[storage].append(node)
        for value in trace.graph.outputs.values():
            self._users[value].append(None)
        self._inside: dict[Region, list[Node]] = defaultdict(list)
        for node in trace.graph:
            for region in node.regions():
                self._inside[region].append(node)

    def _needs(self, node: Node) -> list[Value]:
        return [*node.inputs, *self._measurements.values_for(node)]

    def identity(self, nodes: Iterable[Node]) -> tuple[int, ...]:
        """Which layers' weights some nodes use."""
        weights = (self._trace.weights.get(node, {}) for node in nodes)
        return tuple(storage_of(x) for each in weights for x in each.values())

    def is_tied(self, storage: int) -> bool:
        *embeds, last = (node.kind for node in self._sharers[storage])
        return set(embeds) == {"Embed"} and last == "Linear"

    def units(self, nodes: list[Node], holder: Region | None) -> list[Unit]:
        parts: dict[Region | Node, list[Node]] = {}
        for node in nodes:
            inner = (each for each in node.regions() if each.parent is holder)
            parts.setdefault(next(inner, node), []).append(node)
        # A ModuleList whose entries run apart cannot be one labelled group.
        runs = Counter(
            p.path for p in parts if isinstance(p, Region) and p.kind == "container"
        )
        units = []
        for part, inside in parts.items():
            if isinstance(part, Node):
                units.append(self._of_node(part))
            else:
                units += self._of_module(part, inside, runs[part.path] > 1)
        return sorted(units, key=lambda unit: self._order[unit.output.producer])  # type: ignore[index]

    def _of_node(self, node: Node) -> Unit:
        unit = Unit(node.positional_inputs, node.output, [node], node.named_inputs)
        unit.measured = self._measurements.values_for(node)
        if node in self._trace.stored:
            unit.path = (self._trace.stored[node][0].rpartition(".")[2],)
        elif weight := self.identity([node])[:1]:
            # The model may use a layer's weights without calling it.
            owner = self._keys.get(weight[0], "").rpartition(".")[0]
            own = self._trace.modules[node.region].state_dict(keep_vars=True).items()
            is_held = any("." not in key and storage_of(x) in weight for key, x in own)
            is_called = is_held or node.kind == "Attention"
            unit.path = () if is_called else (owner.rpartition(".")[2],)
        return unit

    def _of_module(
        self, region: Region, nodes: list[Node], is_apart: bool
    ) -> list[Unit]:
        """One unit if a block or a group can stand for the call, and otherwise its parts."""
        module, members = self._trace.modules[region], self.units(nodes, region)
        inputs, outputs = self._boundary(nodes)
        weighted = [
            n for n in nodes if n in self._trace.weights or n in self._trace.stored
        ]
        if isinstance(module, nn.ModuleDict):
            # Its keys would keep equal entries from folding.
            for unit in members:
                unit.path = () if unit.region else unit.path
        is_layer = [n.region for n in weighted] == [region] and weighted[
            0
        ] in self._trace.weights
        if (is_layer or not weighted) and len(nodes) < _WORTH_A_BLOCK:
            for unit in members:
                unit.path = (
                    (region.attribute, *unit.path) if self.identity(unit.nodes) else ()
                )
            return members
        is_torch = is_from_torch(module)
        is_whole = (
            inputs and len(outputs) == 1 and not is_apart and self._is_closed(region)
        )
        if is_whole and isinstance(
            module, nn.Sequential | nn.ModuleList | nn.ModuleDict
        ):
            is_chain = _is_chain(members)
            if is_chain and usable(region.attribute):
                others = [x for unit in members for x in unit.others]
                unit = Unit(
                    members[0].inputs,
                    outputs[0],
                    nodes,
                    {},
                    others,
                    region,
                    members,
                    True,
                )
                unit.path = (region.attribute,)
                return [unit]
            has_names = any(usable(unit.path[-1]) for unit in members if unit.path)
            is_whole = not is_torch or (
                region.kind == "sequence" and (has_names or not is_chain)
            )
        if not is_whole:
            for unit in members:
                unit.path = (region.attribute, *unit.path) if unit.path else ()
            return members
        first, named = self._signature(region, inputs)
        return [
            Unit(
                [first],
                outputs[0],
                nodes,
                named,
                [],
                region,
                members,
                path=(region.attribute,),
            )
        ]

    def _signature(
        self, region: Region, inputs: list[Value]
    ) -> tuple[Value, dict[str, Value]]:
        """The current tensor of a block, and the others by the names of its module's arguments."""
        names = {value: name for name, value in reversed(region.inputs)}
        passed = list(dict.fromkeys(value for _, value in region.inputs))
        ordered = sorted(
            inputs, key=lambda x: passed.index(x) if x in names else len(passed)
        )
        first = next((x for x in ordered if x.tensor.is_batched), ordered[0])
        named: dict[str, Value] = {}
        for value in ordered:
            if value is not first:
                wanted = usable(names.get(value) or self._name_of(value)) or "other"
                named[numbered(wanted, named.__contains__)] = value
        return first, named

    def _name_of(self, value: Value) -> str:
        """What the model calls it, or else what its users take it as."""
        users = self._trace.graph.users(value)
        roles = (
            role
            for user in users
            for role, x in user.named_inputs.items()
            if x is value
        )
        return self._trace.names.get(value) or next(roles, value.input_name)

    def _boundary(self, nodes: list[Node]) -> tuple[list[Value], list[Value]]:
        """The values that these nodes take from others, and those that they give to others."""
        inside: set[Node | None] = set(nodes)
        inputs = {
            x: None for n in nodes for x in self._needs(n) if x.producer not in inside
        }
        outputs = [
            n.output for n in nodes if not inside.issuperset(self._users[n.output])
        ]
        return list(inputs), outputs

    def _is_closed(self, region: Region) -> bool:
        """Whether its weights are used elsewhere only as `Reuse` and `tie` can say."""
        modules, inside = self._trace.modules, set(self._inside[region])
        calls = {region}
        for storage in set(self.identity(inside)):
            for node in self._sharers[storage]:
                if node in inside or (self.is_tied(storage) and node.kind == "Linear"):
                    continue
                call = next(
                    (r for r in node.regions() if modules[r] is modules[region]), None
                )
                if call is None:
                    return False
                calls.add(call)
        if len(calls) == 1:
            return True
        forms = [
            (
                [node.kind for node in self._inside[call]],
                self._signature(call, inputs)[1] if inputs else None,
                len(outputs),
            )
            for call in calls
            for inputs, outputs in [self._boundary(self._inside[call])]
        ]
        return all(form == forms[0] for form in forms)


def _is_chain(units: list[Unit]) -> bool:
    """Whether each takes the result of the one before, which nothing else here needs."""
    own = {unit.output for unit in units}
    return all(
        len(unit.inputs) == 1
        and not unit.is_equation
        and own.isdisjoint(unit.others)
        and (before is None or unit.inputs[0] is before.output)
        for before, unit in zip([None, *units], units)
    )
