"""How much of the input one output cell of each layer can see."""

from math import ceil

from archdsl.analysis.graph import Graph, Input, Node
from archdsl.layers import Shape
from archdsl.layers.base import Footprint


def receptive_fields(graph: Graph) -> dict[Node, Shape | None]:
    """In input cells for each spatial axis, padding included; None where it is the whole input.

    The statistics that norms gather over positions are left out, as is usual.
    """
    seen: dict[Node | Input, Footprint | None] = {
        source: [(1, 1)] * source.tensor.rank or None for source in graph.inputs
    }
    for node in graph.nodes:
        branches = node.inputs[: len(node.inputs) - len(node.side_inputs)]
        before = [seen[source] for source in branches]
        own = node.layer.footprint(node.x)
        if not own or any(each is None or len(each) != len(own) for each in before):
            seen[node] = None
            continue
        widest = [max(axis) for axis in zip(*filter(None, before))]
        seen[node] = [
            (field + (cells - 1) * jump, jump * step)
            for (field, jump), (cells, step) in zip(widest, own)
        ]
    return {
        node: tuple(ceil(field) for field, _ in axes) if (axes := seen[node]) else None
        for node in graph.nodes
    }
