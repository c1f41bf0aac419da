"""Fold a repeat of several boxes, branches and all, into one round with a count."""

from collections.abc import Hashable
from itertools import accumulate, pairwise
from typing import NamedTuple

from archdsl.analysis.rows import longest_run
from archdsl.drawing.node import Node


class Repeat(NamedTuple):
    first: Node
    last: Node
    times: int


def folded(nodes: list[Node]) -> tuple[list[Node], list[Repeat]]:
    """`nodes` are in running order."""
    stretches = _stretches(nodes)
    signatures = [_signature(stretch) for stretch in stretches]
    kept: list[Node] = []
    repeats: list[Repeat] = []
    stand_ins: dict[Node, Node] = {}
    start = 0
    while start < len(stretches):
        period, count = longest_run(signatures, start)
        shown = [
            node for stretch in stretches[start : start + period] for node in stretch
        ]
        kept += shown
        start += period * count
        if count > 1:
            repeats.append(Repeat(shown[0], shown[-1], count))
            stand_ins[stretches[start - 1][-1]] = shown[-1]
    for node in kept:
        node.sources = [stand_ins.get(source, source) for source in node.sources]
    return kept, repeats


def _stretches(nodes: list[Node]) -> list[list[Node]]:
    """The nodes, cut after each one that no edge passes by."""
    places = {node: place for place, node in enumerate(nodes)}
    reads = [min(map(places.__getitem__, node.sources), default=-1) for node in nodes]
    earliest_from = list(accumulate(reversed(reads), min))[::-1]
    cuts = [
        place for place in range(1, len(nodes)) if earliest_from[place] == place - 1
    ]
    return [nodes[start:end] for start, end in pairwise([0, *cuts, len(nodes)])]


def _signature(stretch: list[Node]) -> Hashable:
    places = {node: place for place, node in enumerate(stretch)}
    return tuple(
        node
        if node.faulty
        else (
            node.title,
            node.caption,
            node.signature,
            node.times,
            *((places.get(source), str(source.tensor)) for source in node.sources),
        )
        for node in stretch
    )
