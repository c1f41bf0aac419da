"""What changed between two nets, as `diff` tells it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from archdsl.analysis.comparison import Pair, compare
from archdsl.analysis.report import Report
from archdsl.analysis.table import aligned
from archdsl.diagnostics.render import Paint, plain, printable
from archdsl.diagnostics.words import abridged, as_call, listed
from archdsl.graph import Node

_MARKS = {
    "added": ("+", "good"),
    "removed": ("-", "error"),
    "changed": ("~", "warning"),
}


class Difference:
    """Raises `SpecError` if either net has errors."""

    def __init__(self, old: Report, new: Report) -> None:
        for report in (old, new):
            report.sound_circuit()
        self._old, self._new = old, new
        self._comparison = compare(old.flat, new.flat)
        self.layers = [pair for pair in self._comparison.pairs if pair.status != "same"]
        """Each has a `status`, and the `old` and the `new` layer, or None for one of them."""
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
        counts["same"] = len(self._comparison.pairs) - len(self.layers)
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


def _cells(pair: Pair) -> list[str]:
    nodes = [node for node in (pair.old, pair.new) if node]

    def both(*texts: str) -> str:
        return " → ".join(dict.fromkeys(texts))

    def call(node: Node) -> str:
        return as_call(node.kind, node.layer.arguments())

    before, after = ((node.params or 0) if node else 0 for node in (pair.old, pair.new))
    gain = after - before
    names, calls, shapes = (
        both(*map(show, nodes))
        for show in (lambda node: node.name, call, lambda node: str(node.tensor))
    )
    calls = "; ".join([calls, *pair.rewired])
    return [_MARKS[pair.status][0], names, calls, shapes, f"{gain:+,}" if gain else ""]
