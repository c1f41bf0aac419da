"""How two nets differ in their connections, once their layers are paired."""

from collections import Counter
from collections.abc import Iterator, Mapping

from archdsl.analysis.branches import is_commutative
from archdsl.analysis.outline import origin
from archdsl.diagnostics.words import listed
from archdsl.graph import Graph, Node, Value


def _paired_names(old: list[str], new: list[str]) -> dict[str, str]:
    """Pairs the names of two versions. Equal names belong together. The others count as renamed, in order."""
    renamed = zip(
        (name for name in old if name not in new),
        (name for name in new if name not in old),
    )
    return {name: name for name in old if name in new} | dict(renamed)


class Rewiring:
    def __init__(self, old: Graph, new: Graph, partners: Mapping[Node, Node]) -> None:
        self._old, self._new = old, new
        old_inputs, new_inputs = (
            {each.name: each for each in graph.inputs} for graph in (old, new)
        )
        inputs = _paired_names(list(old_inputs), list(new_inputs))
        pairs: list[tuple[Value, Value]] = [
            *((old_inputs[name], new_inputs[twin]) for name, twin in inputs.items()),
            *((a.output, b.output) for a, b in partners.items()),
        ]
        self._origin: dict[Value | None, Value] = {
            each: pair[1] for pair in pairs for each in pair
        }
        """For a value of either net, the paired layer or input of the new net that it comes from."""
        # An added or removed layer is reported itself, so it does not also rewire the next.
        for node in (*old.nodes, *new.nodes):
            paired = [each for each in map(origin, node.inputs) if each in self._origin]
            if node.output not in self._origin and paired:
                self._origin[node.output] = self._origin[paired[0]]
        self._modules = {(a.module, b.module) for a, b in partners.items()}
        self._old_modules = Counter(module for module, _ in self._modules)
        self._new_modules = Counter(module for _, module in self._modules)

    def _operands(self, node: Node) -> list[Value | None]:
        return [self._origin.get(origin(each)) for each in node.inputs]

    def changes(self, old: Node, new: Node) -> tuple[str, ...]:
        """What differs in the inputs of a pair of layers, and in the weights that they share."""
        before, after = self._operands(old), self._operands(new)
        changes = []
        if old.input_names != new.input_names or (
            Counter(before) != Counter(after)
            if is_commutative(new)
            else before != after
        ):
            changes.append(f"takes {_arguments(new)}, not {_arguments(old)}")
        if (old.tied_to or new.tied_to) and (
            old.tied_to,
            new.tied_to,
        ) not in self._modules:
            changes.append(f"tied to {new.tied_to}" if new.tied_to else "untied")
        if new.weights:
            if not new.is_first_run and self._new_modules[new.module] > 1:
                changes.append(f"now reuses {new.module}")
            elif not old.is_first_run and self._old_modules[old.module] > 1:
                changes.append(f"no longer reuses {old.module}")
        return tuple(changes)

    def is_reordered(self, old: Node, new: Node) -> bool:
        """Whether the operands that both layers have come in another order."""
        before, after = (dict.fromkeys(self._operands(node)) for node in (old, new))
        return [each for each in before if each in after] != [
            each for each in after if each in before
        ]

    def interface(self) -> Iterator[str]:
        """What differs in the nets' inputs and outputs. A dict's order does not count."""
        before, after = (
            ", ".join(f"{each.name}={each.tensor.describe()}" for each in graph.inputs)
            for graph in (self._old, self._new)
        )
        if before != after:
            yield f"Inputs: {before} → {after}"
        old, new = self._old.outputs, self._new.outputs
        if old.keys() != new.keys():
            yield f"Outputs: {_names(old)} → {_names(new)}"
        for name, twin in _paired_names(list(old), list(new)).items():
            was, now = origin(old[name]), origin(new[twin])
            if self._origin.get(was) is not self._origin.get(now):
                output = f"Output {twin}" if twin else "The output"
                yield f"{output} comes from {now.name}, not {was.name}"


def _arguments(node: Node) -> str:
    written = [origin(x).name for x in node.positional_inputs]
    written += [f"{name}={origin(x).name}" for name, x in node.named_inputs.items()]
    return f"({', '.join(written)})"


def _names(outputs: Mapping[str, object]) -> str:
    return listed(name or "one without a name" for name in outputs)
