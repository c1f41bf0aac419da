"""The names that an expression can see."""

from dataclasses import field
from typing import Any

from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.evaluate.files import Namespace
from archdsl.records import record
from archdsl.syntax import tree


class Labels:
    """The labels to the left of the place being evaluated, one level for each labelled item."""

    def __init__(self) -> None:
        self.count = 0
        """How many have been written, apart from those of `where` tensors."""
        self.names: set[str] = set()
        self.upstream: plan.Upstream | None = None
        self.unread: dict[str, Deferred] = {}
        """The labels in `where` entries that have not been evaluated yet."""
        self._levels: list[dict[str, list[plan.Label]]] = [{}]
        self._own: list[set[str]] = [set()]

    def enter(self) -> None:
        self._levels.append({})
        self._own.append(set())

    def leave(self) -> None:
        """Labels inside an item stay visible after it, unless a nearer one has their name."""
        self._own.pop()
        for name, labels in self._levels.pop().items():
            if name not in self._own[-1]:
                self._levels[-1].setdefault(name, []).extend(labels)

    def add(self, label: plan.Label) -> None:
        self.count += 1
        self.names.add(label.name)
        self._levels[-1][label.name] = [label]
        self._own[-1].add(label.name)

    def find(self, node: tree.NameExpr) -> plan.Label | None:
        for level in reversed(self._levels):
            found = level.get(node.name, [])
            if len(found) > 1:
                raise Fault(
                    "ambiguous",
                    f"several groups have a label `{node.name}`",
                    node.span,
                    related=[(label.span, "") for label in found[:2]],
                    help=f"say whose it is: group.{node.name}",
                )
            if found:
                return found[0]
        return None


@record
class Scope:
    """One use of a definition. A `for` adds its variables to a copy."""

    namespace: Namespace
    names: dict[str, Any] = field(default_factory=dict)
    labels: Labels = field(default_factory=Labels)
    legend: plan.Legend = field(default_factory=plan.Legend)
    input: plan.Label | None = None
    """What `x` stands for. A `let` has none."""
    measured: list[plan.Label] = field(default_factory=list)
    """The computed tensors whose `shape` it reads."""
    reads_sizes: bool = False

    def nested(self) -> "Scope":
        names = dict(self.names)
        return Scope(self.namespace, names, self.labels, self.legend, self.input)


@record
class Deferred:
    """A `where` entry that needs `x` or a label, and so is evaluated where it is first used."""

    entry: tree.LocalName
    visible: Scope
    """The scope with the names that stand before the entry."""
    home: Scope
    values: dict[str, Any] | None = None
