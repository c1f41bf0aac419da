"""What a causal net must remember of earlier positions, to compute the next one alone."""

from collections.abc import Iterator
from math import inf, prod
from typing import NamedTuple

from archdsl.analysis.causality import Leak, Timeline
from archdsl.graph import Graph, Node
from archdsl.layers.attention import Attention
from archdsl.layers.axis_maps import KEYS, Cut, Last, Running, Sliding
from archdsl.layers.functions.axes import CumulativeSum
from archdsl.layers.functions.sequences import MatrixScan, Scan
from archdsl.layers.recurrent import LSTM, Recurrent


class Cache(NamedTuple):
    """The size of a decoding cache, in values, for one sequence."""

    per_token: int
    """What each further token adds, until any window is full."""
    at_length: int
    length: int


class _Kept(NamedTuple):
    values: int
    """For each position that is kept."""
    positions: float
    grows: bool = False


def cache_of(graph: Graph) -> Cache | None:
    """What a net keeps while it decodes.

    None unless the net is causal in its sequences, or in the last ones, as a decoder is.
    """
    sequences = [x for x in graph.inputs if x.tensor.rank == 1]
    for first in range(len(sequences)):
        try:
            timeline = Timeline(graph, sequences[first:])
        except Leak:
            continue
        length = sequences[first].tensor.positions
        kept = [each for node in graph for each in _kept_by(node, timeline)]
        # Several products may read the same keys, which are kept once.
        keys = {
            x: prod(x.shape) * x.tensor.copies // x.shape[timeline.rows[x]]
            for node in timeline.keys
            for at, x in enumerate(node.inputs)
            if timeline.gives_keys(node, at)
            and x.tensor.dtype.is_float
            and not isinstance(node.layer, Attention)
        }
        kept += [_Kept(values, inf, grows=True) for values in keys.values()]
        total = sum(
            x.values * int(min(x.positions, length) if x.grows else x.positions)
            for x in kept
        )
        return (
            Cache(sum(x.values for x in kept if x.grows), total, length)
            if total
            else None
        )
    return None


def _kept_by(node: Node, timeline: Timeline) -> Iterator[_Kept]:
    layer, copies = node.layer, node.tensor.copies
    if isinstance(layer, Attention) and timeline.rows.get(node.output) == 0:
        values = 2 * node.ask(layer.weights)["k_proj.weight"][0] * copies
        if timeline.keys.get(node) == KEYS:
            yield _Kept(values, layer.window or inf, grows=True)
        else:
            yield _Kept(values, node.named_inputs["context"].tensor.positions)
        return
    for x, axis, use in timeline.arrivals(node):
        if isinstance(use, Sliding | Cut):
            before = use.before if isinstance(use, Sliding) else -use.start
            yield _Kept(prod(x.shape) * copies // x.shape[axis], max(before, 0))
        elif isinstance(layer, Recurrent) and isinstance(use, Running | Last):
            yield _Kept(
                layer.hidden * layer.layers * copies, 1 + isinstance(layer, LSTM)
            )
        elif isinstance(layer, Scan | MatrixScan | CumulativeSum) and isinstance(
            use, Running
        ):
            yield _Kept(prod(node.shape) * copies // node.shape[use.axis], 1)
        return
