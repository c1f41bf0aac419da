"""Where a layer's arguments change with the input's size, find the layer that means them all."""

from collections.abc import Callable
from typing import NamedTuple

import networkx as nx

from archdsl.graph import Graph, Node, Value
from archdsl.importing.comparing import Pairs
from archdsl.importing.errors import refusal
from archdsl.importing.spelling import node_text
from archdsl.layers import Layer, Tensor
from archdsl.layers.arguments import per_axis
from archdsl.layers.embedding import Select
from archdsl.layers.lowering import compact
from archdsl.layers.pooling import AdaptiveAP, AdaptiveMP
from archdsl.layers.rearrange import WILDCARD, Reshape
from archdsl.layers.resize import Crop, Pad, Up
from archdsl.runtime.tracing import Trace


class Rewrite(NamedTuple):
    """The layer that a node should have to suit every run, and the value whose size it takes."""

    node: Node
    layer: Layer
    like: Value | None = None


class _Runs(NamedTuple):
    """The traced graph, and its values' counterparts at other sizes."""

    graph: Graph
    pairs: list[Pairs]

    def versions(self, node: Node) -> list[Node]:
        """The node as it was in each run."""
        return [node, *filter(None, (run[node.output].producer for run in self.pairs))]


def rewrites_for(trace: Trace, pairs: list[Pairs]) -> list[Rewrite]:
    runs = _Runs(trace.graph, pairs)
    needed = [node for node in trace.graph if node.output in pairs[0]]
    changed = {
        node: other
        for node in needed
        for other in runs.versions(node)
        if other.layer != node.layer
    }
    # A line that computes a size does so in each of its uses, also where the runs happen to agree.
    computing = {(node.kind, trace.places[node]) for node in changed}
    rewrites = []
    for node in needed:
        if (node.kind, trace.places[node]) in computing:
            found = _RULES[node.kind](node, runs) if node.kind in _RULES else []
            if node in changed and not found:
                raise refusal(
                    f"this is {node_text(changed[node])} instead of {node_text(node)}",
                    trace.places[node],
                    "Make this number a constant, or resize by a scale or to the size of an earlier tensor.",
                )
            rewrites += found
    return rewrites


def _up(node: Node, runs: _Runs) -> list[Rewrite]:
    options = {name: vars(node.layer)[name] for name in ("mode", "align_corners")}
    size, *others = {each.tensor.spatial for each in runs.versions(node)}
    if others:
        return _sized_like(node, Up(**options), runs)
    return [Rewrite(node, Up(size=compact(size), **options))]


def _crop(node: Node, runs: _Runs) -> list[Rewrite]:
    lost, *others = {
        tuple(old - new for old, new in zip(each.x.spatial, each.tensor.spatial))
        for each in runs.versions(node)
    }
    if others or any(cells % 2 for cells in lost):
        return _sized_like(node, Crop(), runs)
    return [Rewrite(node, Crop(margin=compact(tuple(cells // 2 for cells in lost))))]


def _sized_like(node: Node, layer: Layer, runs: _Runs) -> list[Rewrite]:
    """Take the size of a map on the way to `node` that has the size of its output in every run."""

    def sizes(value: Value) -> object:
        versions = value, *(run[value] for run in runs.pairs)
        return value.tensor.is_map, [each.tensor.spatial for each in versions]

    def nearness(value: Value) -> tuple[int, int]:
        """Near `node` and between modules is best: a module that a label crosses loses its names."""
        users, source = runs.graph.users(value), value.producer
        depth = min(_shared_depth(user, source) for user in users) if source else 0
        return max(_shared_depth(user, node) for user in users), -depth

    matches = [
        value
        for _, value in nx.bfs_edges(
            runs.graph.to_networkx(), node.output, reverse=True
        )
        if value in runs.pairs[0]
        and sizes(value) == sizes(node.output)
        # Padding may be merged into the convolution after it.
        and not (value.producer and value.producer.kind == "Pad")
    ]
    return [Rewrite(node, layer, max(matches, key=nearness))] if matches else []


def _shared_depth(first: Node, second: Node) -> int:
    return len({*first.regions()} & {*second.regions()})


def _whole_map_pool(node: Node, runs: _Runs) -> list[Rewrite]:
    for pool in runs.versions(node):
        window = vars(pool.layer)
        if window["p"] or per_axis(window["k"], pool.x.rank) != pool.x.spatial:
            return []
    return [Rewrite(node, (AdaptiveAP if node.kind == "AP" else AdaptiveMP)(size=1))]


def _select(node: Node, runs: _Runs) -> list[Rewrite]:
    def spellings(select: Node) -> set[int]:
        index = vars(select.layer)["i"] % select.x.positions
        return {index, index - select.x.positions}

    common = set.intersection(*map(spellings, runs.versions(node)))
    return [Rewrite(node, Select(i=max(common)))] if common else []


def _reshape(node: Node, runs: _Runs) -> list[Rewrite]:
    shapes = [each.shape for each in runs.versions(node)]
    shape = tuple(
        sizes[0] if len(set(sizes)) == 1 else WILDCARD for sizes in zip(*shapes)
    )
    if len(set(map(len, shapes))) > 1 or shape.count(WILDCARD) != 1:
        return []
    return [Rewrite(node, Reshape(shape=Tensor(shape, node.tensor.layout)))]


def _same_padding(node: Node, runs: _Runs) -> list[Rewrite]:
    """Padding that is computed for the convolution after it, as TensorFlow does."""
    conv = runs.graph.only_user(node.output)
    if not conv or conv.kind != "Conv" or vars(conv.layer)["p"] != 0:
        return []
    window = [per_axis(vars(conv.layer)[name], node.x.rank) for name in "ksd"]
    for pad in runs.versions(node):
        x, given = pad.x, vars(pad.layer)
        totals = (
            max((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in zip(x.spatial, *window)
        )
        sides = [per_axis(cells, 2) for cells in per_axis(given["n"], x.rank)]
        if given["mode"] != "zeros" or sides != [(n // 2, n - n // 2) for n in totals]:
            return []
    same = conv.layer.model_copy(update={"p": "same"})
    return [Rewrite(node, Pad(n=0)), Rewrite(conv, same)]


_RULES: dict[str, Callable[[Node, _Runs], list[Rewrite]]] = {
    "Up": _up,
    "Crop": _crop,
    "AP": _whole_map_pool,
    "MP": _whole_map_pool,
    "Select": _select,
    "Reshape": _reshape,
    "Pad": _same_padding,
}
