"""What changed between two nets, as `diff` tells it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from archdsl.analysis.branches import call_text
from archdsl.analysis.comparison import Pair, compare
from archdsl.analysis.outline import Folded, Outline, is_conversion, sizes_text
from archdsl.analysis.report import Report
from archdsl.analysis.table import aligned
from archdsl.diagnostics.render import Paint, plain, printable
from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Node

_MARKS = {
    "added": ("+", "good"),
    "removed": ("-", "error"),
    "changed": ("~", "warning"),
}


class Difference:
    """What differs between two nets. Raises `SpecError` if either net has errors."""

    def __init__(self, old: Report, new: Report) -> None:
        for report in (old, new):
            report.sound_circuit()
        self._old, self._new = old, new
        self._comparison = compare(old.flat, new.flat)
        self._pairs = _as_written(self._comparison.pairs, old, new)
        self.layers = [pair for pair in self._pairs if pair.status != "same"]
        """Each has a `status`, and the `old` and the `new` layer or equation, or None for one of them."""
        self.interface = self._comparison.interface
        """A sentence for each change in the inputs and outputs."""
        self.fitting = self._comparison.moves()
        """For each tensor of the old net that still fits, its key in the new one."""
        self.not_fitting = [
            name for name in old.flat.state_shapes if name not in self.fitting
        ]

    def _totals(self, name: str) -> list[int]:
        return [getattr(self._old, name), getattr(self._new, name)]

    def to_json(self) -> dict[str, Any]:
        return {
            "layers": [
                {
                    "status": pair.status,
                    "a": pair.old and pair.old.to_json(),
                    "b": pair.new and pair.new.to_json(),
                    "rewired": list(pair.rewired),
                }
                for pair in self.layers
            ],
            "interface": self.interface,
            "params": self._totals("params"),
            "macs": self._totals("macs"),
            "fitting": self.fitting,
            "not_fitting": self.not_fitting,
            "ambiguous": [node.name for node in self._comparison.ambiguous],
            "reordered": [node.name for node in self._comparison.reordered],
        }

    def text(self, paint: Paint = plain) -> str:
        rows = aligned(map(_cells, self.layers), numeric_from=4)
        lines = [
            paint(row, _MARKS[pair.status][1]) for pair, row in zip(self.layers, rows)
        ]
        lines += [paint(printable(f"~  {each}"), "warning") for each in self.interface]
        lines += [""] * bool(lines) + [*map(printable, self._summary())]
        lines += [paint(doubt, "warning") for doubt in self._comparison.doubts()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()

    def _summary(self) -> Iterator[str]:
        counts = Counter(pair.status for pair in self.layers)
        counts["same"] = len(self._pairs) - len(self.layers)
        yield f"Layers: {', '.join(f'{counts[each]} {each}' for each in (*_MARKS, 'same'))}"
        for title, name in [("Parameters", "params"), ("MACs", "macs")]:
            before, after = self._totals(name)
            yield f"{title}: {before:,} → {after:,} ({after - before:+,})"
        fit, total = len(self.fitting), len(self.fitting) + len(self.not_fitting)
        yield f"Weights: {fit} of the {total} tensors of {self._old.name} fit {self._new.name}."
        renamed = [
            f"{name} → {key}" for name, key in self.fitting.items() if name != key
        ]
        for title, names in [
            ("Under other names", renamed),
            ("Without a place", self.not_fitting),
        ]:
            if names:
                yield f"  {title}: {listed(abridged(names, 8))}"


def _as_written(pairs: list[Pair], old: Report, new: Report) -> list[Pair]:
    """The pairs that a reader would count: no conversions, and one for all the operations of an equation."""
    wholes = Outline(old.flat).wholes | Outline(new.flat).wholes
    pairs = [
        pair for pair in pairs if not any(n and is_conversion(n) for n in pair[:2])
    ]

    def shown(pair: Pair) -> tuple[Node | None, Node | None]:
        a, b = (node and wholes.get(node, node) for node in (pair.old, pair.new))
        return a, b

    # An operation that is added or removed belongs to the pair that its equation is in.
    both = (sides for sides in map(shown, pairs) if all(sides))
    homes = {node: sides for sides in both for node in sides}
    groups: dict[tuple[Node | None, Node | None], list[Pair]] = defaultdict(list)
    for pair in pairs:
        a, b = shown(pair)
        groups[(a, b) if a and b else homes.get(a or b, (a, b))].append(pair)
    return [_joined(a, b, group) for (a, b), group in groups.items()]


def _joined(old: Node | None, new: Node | None, operations: list[Pair]) -> Pair:
    if not (old and new) or (old, new) == operations[0][:2]:
        return Pair(old, new, operations[0].rewired)
    changed = [pair for pair in operations if pair.status != "same"]
    if not changed:
        return operations[0]
    if Pair(old, new).status != "same":
        return Pair(old, new)
    # The text is the same, but not the numbers or tensors that its names stand for.
    return Pair(old, new, tuple(dict.fromkeys(map(_change, changed))))


def _change(pair: Pair) -> str:
    old, new = pair.old, pair.new
    if old and new and call_text(old) != call_text(new):
        return f"{call_text(new)}, not {call_text(old)}"
    if old and new:
        return "; ".join(pair.rewired) or "other sizes"
    return "other operations"


def _cells(pair: Pair) -> list[str]:
    nodes = [node for node in (pair.old, pair.new) if node]

    def both(*texts: str) -> str:
        # An arrow would be lost among those that the texts hold.
        between = "  becomes  " if "→" in "".join(texts) else " → "
        return between.join(dict.fromkeys(texts))

    def call(node: Node) -> str:
        return node.layer.text if isinstance(node.layer, Folded) else call_text(node)

    def shape(node: Node) -> str:
        return sizes_text([value.tensor for value in node.outputs])

    before, after = ((node.params or 0) if node else 0 for node in (pair.old, pair.new))
    gain = after - before
    names, calls, shapes = (
        both(*map(show, nodes)) for show in (lambda node: node.name, call, shape)
    )
    calls = "; ".join([calls, *pair.rewired])
    return [_MARKS[pair.status][0], names, calls, shapes, f"{gain:+,}" if gain else ""]
