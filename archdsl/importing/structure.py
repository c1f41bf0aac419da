"""Write a definition's units as one chain, with merges where they nest and names where they do not."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from archdsl.diagnostics.words import numbered
from archdsl.graph import Node, Value
from archdsl.importing.errors import ImportRefused
from archdsl.importing.items import Item, Local, Name
from archdsl.importing.labels import free_of_functions, usable
from archdsl.importing.measuring import Measurements
from archdsl.importing.spelling import Speller
from archdsl.importing.units import Divider, Unit
from archdsl.layers import Layout
from archdsl.layers.rearrange import WILDCARD
from archdsl.runtime.tracing import Trace

# An operand with more steps than this gets a name, and a layer with weights counts for several.
_LONGEST_OPERAND = 5
_PRODUCTS = ("attend", "@", "einsum")


class _Step(NamedTuple):
    unit: Unit
    runs: list["_Stretch"]
    """A merge's branches, or an equation's operands."""
    current: Value | None


class _Stretch(NamedTuple):
    """Steps in a row, from a tensor that has a name or, if `head` is None, from an equation."""

    head: Value | None
    steps: list[_Step]

    def weight(self) -> int:
        return sum(
            1 + 2 * bool(step.unit.label) + sum(run.weight() for run in step.runs)
            for step in self.steps
        )

    def heads(self) -> Iterator[Value]:
        """The named tensors that it starts from."""
        if self.head:
            yield self.head
        else:
            yield from (head for run in self.steps[0].runs for head in run.heads())


class Structurer:
    """Writes the items of a trace's net. `starts` has the first value of each `Param`, by its key."""

    def __init__(
        self, trace: Trace, measurements: Measurements, starts: Mapping[str, str]
    ) -> None:
        self.trace, self.divider = trace, Divider(trace, measurements)
        self.speller = Speller(trace, measurements, starts)
        self.placed: set[int] = set()
        self.embeds: dict[int, list[Item]] = {}
        """For each tied weight, the items on the way to its `Embed`, the innermost first."""

    def net(self) -> list[Item]:
        graph = self.trace.graph
        inputs = {x: x.name if graph.inputs[1:] else "x" for x in graph.inputs}
        return _Definition(self, self.divider.units(graph.nodes, None), inputs).items(
            graph.outputs
        )


class _Definition:
    """The body of one net or block. The first of `inputs` is its current tensor."""

    def __init__(
        self, owner: Structurer, units: list[Unit], inputs: dict[Value, str]
    ) -> None:
        self._owner, self._units, self._inputs = owner, units, inputs
        self._names = dict(inputs)
        self._taken = set(inputs.values())
        self._where: list[Item] = []
        self._by_weights: dict[tuple[object, ...], Item] = {}
        self._steps: dict[Value, _Step] = {}
        self._uses = Counter(x for unit in units for x in (*unit.inputs, *unit.others))
        self._named = {x for unit in units for x in unit.others}
        """The values that cannot be written where they are used."""
        self._roles: dict[Value, str] = {}
        self._after_weights: set[Value] = set()
        self._give_labels(units, self._taken)

    def _give_labels(self, units: list[Unit], taken: set[str]) -> None:
        """The model's own name if that is unique, or else its whole path."""
        distinct = {
            (unit.path, self._owner.divider.identity(unit.nodes)) for unit in units
        }
        counts = Counter(path[-1] for path, _ in distinct if path)
        for unit in units:
            is_stored = (
                unit.nodes[0] in self._owner.trace.stored and unit.region is None
            )
            name = usable(unit.path[-1]) if unit.path else ""
            if is_stored:
                name = name or usable(unit.path[-1].strip("_").lower()) or "tensor_"
            if name and counts[unit.path[-1]] > 1:
                name = usable("_".join(unit.path)) or name
            unit.label = name and numbered(name, taken.__contains__)
            taken.add(unit.label)
            if unit.is_group:
                self._give_labels(unit.members, set())

    def items(self, outputs: Mapping[str, Value]) -> list[Item]:
        self._uses.update(outputs.values())
        for unit in self._units:
            self._steps[unit.output] = self._step(unit)
        if len(outputs) == 1:
            runs = [self._opened(*outputs.values())]
        else:
            ends = Unit(
                list(outputs.values()), Value(next(iter(outputs.values())).tensor), []
            )
            step = self._fork(ends)
            runs = [self._run_to(step)]
        anchors: list[Value] = []
        while anchor := self._anchor(runs[0]):
            anchors.insert(0, anchor)
            runs.insert(0, self._run_to(self._steps[anchor]))
        items, current = [], next(iter(self._inputs))
        for run, end in zip(runs, [*anchors, None]):
            items += self._chain(run, current)
            if current := end:  # type: ignore[assignment]
                self._label_end(items, end)
        if len(outputs) > 1:
            items[-1].arguments = {"names": tuple(outputs)}
        return items + self._where

    def _step(self, unit: Unit) -> _Step:
        if unit.region is None:
            self._roles |= {value: name for name, value in unit.named.items()}
        trace = self._owner.trace
        if any(n in trace.weights for n in unit.nodes) or self._after_weights & {
            *unit.inputs
        }:
            self._after_weights.add(unit.output)
        if unit.is_merge:
            return self._fork(unit)
        if not unit.is_equation:
            return _Step(unit, [], unit.inputs[0])
        (node,) = unit.nodes
        if node in trace.stored:
            self._named.add(unit.output)
        if node.kind == "attend":
            self._roles |= zip(unit.inputs, "qkv")
        for value in unit.inputs:
            if self._opened(value).weight() > _LONGEST_OPERAND // (
                1 + (node.kind in _PRODUCTS)
            ):
                self._named.add(value)
        return _Step(unit, list(map(self._opened, unit.inputs)), None)

    def _fork(self, unit: Unit) -> _Step:
        """The current tensor is the one at which most branches start."""
        runs = list(map(self._opened, unit.inputs))
        heads = Counter(
            run.head for run in runs if run.head and run.head.tensor.is_batched
        )
        current, count = heads.most_common(1)[0] if heads else (None, 0)
        if count > 1 and current:
            self._uses[current] -= count - 1
            return _Step(unit, runs, current)
        has_equation = not all(run.head and run.head.tensor.is_batched for run in runs)
        if unit.nodes and unit.nodes[0].kind == "Concat" and has_equation:
            self._named.update(
                x for x, run in zip(unit.inputs, runs) if run.weight() > 2
            )
            return _Step(unit, list(map(self._opened, unit.inputs)), None)
        first = next(iter(self._inputs))
        if any(run.head is first for run in runs) and self._uses[first] == 1:
            return _Step(unit, runs, first)
        at = max(
            range(len(runs)),
            key=lambda at: (unit.inputs[at].tensor.is_batched, runs[at].weight()),
        )
        runs[at] = _Stretch(unit.inputs[at], [])
        return _Step(unit, runs, unit.inputs[at])

    def _opened(self, value: Value | None) -> _Stretch:
        """The steps to a value, from the last tensor that something else needs too."""
        steps: list[_Step] = []
        while (
            value in self._steps and self._uses[value] == 1 and value not in self._named
        ):
            steps.append(self._steps[value])
            value = steps[-1].current
        return _Stretch(value, steps[::-1])

    def _run_to(self, step: _Step) -> _Stretch:
        head, steps = self._opened(step.current)
        return _Stretch(head, [*steps, step])

    def _anchor(self, run: _Stretch) -> Value | None:
        """The tensor whose steps should stand before these in the chain, and not under `where`."""
        heads = [x for x in run.heads() if x in self._steps and x.tensor.is_batched]
        if run.head is None:
            is_product = run.steps[0].unit.nodes[0].kind in _PRODUCTS
            heads = [x for x in heads if x in self._after_weights]
            heads = [] if is_product and heads[1:] else heads
        order = list(self._steps) if heads[1:] else heads
        return max(heads, key=order.index, default=None)

    def _new_name(self, value: Value, usual: str) -> str:
        own = self._owner.trace.names.get(value, "")
        options = self._roles.get(value, ""), own
        wanted = next(filter(None, map(free_of_functions, options)), usual)
        name = numbered(wanted, self._taken.__contains__)
        self._taken.add(name)
        return name

    def _label_end(self, items: list[Item], value: Value) -> None:
        last = items[-1]
        # A label would make a module of a merge, and the others have no result of their own to name.
        if last.kind in ("claim", "Each", "Reuse") or self._steps[value].unit.is_merge:
            items.append(last := Item("Id"))
        last.label, last.referred_to = last.label or self._new_name(value, "y"), True
        self._names[value] = last.label

    def _ref(self, value: Value) -> Local:
        if value not in self._names:
            step = self._steps[value]
            chain = self._chain(self._run_to(step), None)
            is_stored = (
                step.unit.nodes[0] in self._owner.trace.stored and step.unit.is_equation
            )
            self._names[value] = (
                step.unit.label if is_stored else self._new_name(value, "t")
            )
            self._where.append(Item("where", chains=[chain], label=self._names[value]))
        return Local(self._names[value])

    def _chain(self, run: _Stretch, current: Value | None) -> list[Item]:
        items = []
        if run.head is not current and run.head is not None:
            items.append(Item("ref", {"label": self._ref(run.head)}))
        for step in run.steps:
            unit = step.unit
            if step.current is None:
                items.append(self._equation(step))
            elif not unit.nodes or unit.is_merge:
                items.append(self._merge(step))
            else:
                items.append(self._called(unit))
        return items

    def _merge(self, step: _Step) -> Item:
        branches = [self._chain(run, step.current) for run in step.runs]
        if not step.unit.nodes:
            return Item("Outputs", chains=branches)
        (node,) = step.unit.nodes
        item = Item(node.kind, self._owner.speller.arguments(node, self._ref), branches)
        body, shortcut = branches[:2]
        is_short = (
            len(shortcut) <= 2 and body[1:] and not any(x.needs_names for x in shortcut)
        )
        if (
            node.kind == "Add"
            and not item.arguments["broadcast"]
            and body
            and (not shortcut or is_short)
        ):
            item.kind, item.arguments = "Res", {"when": True}
        return item

    def _equation(self, step: _Step) -> Item:
        (node,) = step.unit.nodes
        operands = [self._chain(run, None) for run in step.runs]
        arguments = self._owner.speller.arguments(node, self._ref)
        return Item(
            node.kind.replace("Concat", "concat"),
            arguments,
            operands,
            tensors=self._tensors(step.unit),
            is_equation=True,
        )

    def _tensors(self, unit: Unit) -> dict[str, Local]:
        return {name: self._ref(value) for name, value in unit.named.items()}

    def _called(self, unit: Unit) -> Item:
        owner = self._owner
        weights = owner.divider.identity(unit.nodes)
        is_each = unit.region is None and unit.nodes[0] in owner.trace.each
        key = unit.nodes[0].kind, *weights
        if first := self._by_weights.get(key):
            item = Item("Reuse", {"label": self._label_of(first)})
        elif unit.is_group:
            item = Item(
                "group",
                chains=[list(map(self._called, unit.members))],
                label=unit.label,
            )
        else:
            item = self._block(unit) if unit.region else self._layer(unit, weights)
        if weights and not first:
            self._by_weights[key] = item
            for storage in set(weights) & owner.embeds.keys():
                owner.embeds[storage].append(item)
        return Item("Each", chains=[[item]]) if is_each else item

    def _label_of(self, item: Item) -> Local:
        item.referred_to = True
        item.label = item.label or numbered("shared", self._taken.__contains__)
        self._taken.add(item.label)
        return Local(item.label)

    def _layer(self, unit: Unit, weights: tuple[int, ...]) -> Item:
        owner, (node,) = self._owner, unit.nodes
        if node.kind in ("ShapeClaim", "read_as"):
            return Item("claim", {"shape": _claimed(node)})
        arguments = owner.speller.arguments(node, self._ref)
        item = Item(node.kind, arguments, label=unit.label, tensors=self._tensors(unit))
        is_tied = bool(weights) and owner.divider.is_tied(weights[0])
        if is_tied and node.kind == "Embed":
            owner.embeds[weights[0]] = []
        elif is_tied and weights[0] in owner.embeds:
            path = map(self._label_of, reversed(owner.embeds.pop(weights[0])))
            item.tensors["tie"] = Local(".".join(path))
        elif owner.placed.intersection(weights):
            raise ImportRefused(
                f"{node.module} shares its weights in a way that neither Reuse nor tie can say"
            )
        owner.placed.update(weights)
        return item

    def _block(self, unit: Unit) -> Item:
        assert unit.region is not None
        (x,) = unit.inputs
        # A tensor's name must not take that of a layer.
        labels = {each.path[-1] for each in unit.members if each.path}
        tensors = {
            numbered(name, labels.__contains__): ref
            for name, ref in self._tensors(unit).items()
        }
        inputs = {x: "x"} | dict(zip(unit.named.values(), tensors))
        body = _Definition(self._owner, unit.members, inputs).items({"": unit.output})
        reads_channels = x.tensor.layout is Layout.PLAIN and any(
            node.layer.reads_plain_as is Layout.FIRST for node in unit.nodes
        )
        cin = (
            0 if reads_channels or x.tensor.layout is Layout.IDS else x.tensor.features
        )
        return Item(
            "block", {}, [body], unit.label, tensors, block=unit.region.title, cin=cin
        )


def _claimed(node: Node) -> object:
    if node.kind == "ShapeClaim":
        return vars(node.layer)["shape"]
    form = "Seq" if node.tensor.layout is Layout.LAST else "Map"
    return Name(f"{form}({', '.join([repr(WILDCARD)] * len(node.shape))})")
