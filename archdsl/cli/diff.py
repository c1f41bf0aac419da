"""archdsl diff"""

import json
from collections import Counter

import click

from archdsl.analysis.comparison import Pair, compare
from archdsl.analysis.graph import Node
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.table import aligned
from archdsl.cli import console, options
from archdsl.diagnostics.render import printable
from archdsl.diagnostics.words import abridged, listed

_MARKS = {
    "added": ("+", "good"),
    "removed": ("-", "error"),
    "changed": ("~", "warning"),
}


@click.command("diff")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@options.plugin_option
@options.json_option
def command(first: str, second: str, as_json: bool) -> None:
    """Show the layers that differ between two nets, and which of A's weights still fit B.

    \b
    archdsl diff alexnet alexnet_two_gpu
    """
    old, new = (
        options.sound_report(options.one_target([spec], None), Overrides())
        for spec in (first, second)
    )
    comparison = compare(old.flat, new.flat)
    different = [pair for pair in comparison.pairs if pair.status != "same"]
    moves = comparison.moves()
    lost = [name for name in old.flat.state_shapes if name not in moves]
    totals = {
        name: [getattr(old, name), getattr(new, name)] for name in ("params", "macs")
    }
    if as_json:
        layers = [
            {
                "status": pair.status,
                "a": pair.old and pair.old.to_json(),
                "b": pair.new and pair.new.to_json(),
            }
            for pair in different
        ]
        ambiguous = [node.name for node in comparison.ambiguous]
        console.say(
            json.dumps(
                {
                    "layers": layers,
                    **totals,
                    "fitting": moves,
                    "not_fitting": lost,
                    "ambiguous": ambiguous,
                }
            )
        )
        return

    for pair, line in zip(different, aligned(map(_cells, different), numeric_from=4)):
        console.say(console.paint(line, _MARKS[pair.status][1]))
    counts = Counter(pair.status for pair in comparison.pairs)
    console.say(
        "\n" * bool(different)
        + f"Layers: {', '.join(f'{counts[each]} {each}' for each in (*_MARKS, 'same'))}"
    )
    for title, (before, after) in zip(("Parameters", "MACs"), totals.values()):
        console.say(f"{title}: {before:,} → {after:,} ({after - before:+,})")
    renamed = [f"{name} → {key}" for name, key in moves.items() if name != key]
    console.say(
        printable(
            f"Weights: {len(moves)} of the {len(moves) + len(lost)} tensors of {old.name} fit {new.name}."
        )
    )
    for title, names in [("Under other names", renamed), ("Without a place", lost)]:
        if names:
            console.say(f"  {title}: {listed(abridged(names, 8))}")
    if comparison.ambiguous:
        console.say(console.paint(comparison.doubt(), "warning"))


def _cells(pair: Pair) -> list[str]:
    nodes = [node for node in pair if node]

    def both(*texts: str) -> str:
        return " → ".join(dict.fromkeys(texts))

    def call(node: Node) -> str:
        return (
            f"{node.kind}({arguments})"
            if (arguments := node.layer.arguments())
            else node.kind
        )

    gain = (pair.new.params if pair.new else 0) - (pair.old.params if pair.old else 0)
    names, calls, shapes = (
        both(*map(show, nodes))
        for show in (lambda node: node.name, call, lambda node: str(node.tensor))
    )
    return [_MARKS[pair.status][0], names, calls, shapes, f"{gain:+,}" if gain else ""]
