"""How much of the input one cell of each value can see."""

from math import ceil

from archdsl.graph import Graph, Value
from archdsl.layers import Shape
from archdsl.layers.base import Footprint


def receptive_fields(graph: Graph) -> dict[Value, Shape | None]:
    """In input cells for each spatial axis, padding included; None where it is the whole input.

    The statistics that norms gather over positions are left out, as is usual.
    """
    seen: dict[Value, Footprint | None] = {
        source: [(1, 1)] * source.tensor.rank or None for source in graph.inputs
    }
    for node in graph:
        branches = node.inputs[: len(node.inputs) - len(node.input_names)]
        before = [seen[source] for source in branches]
        own = node.ask(node.layer.footprint)
        if not own or any(each is None or len(each) != len(own) for each in before):
            seen[node.output] = None
            continue
        widest = [max(axis) for axis in zip(*filter(None, before))]
        seen[node.output] = [
            (field + (cells - 1) * jump, jump * step)
            for (field, jump), (cells, step) in zip(widest, own)
        ]
    return {
        value: tuple(ceil(field) for field, _ in axes) if axes else None
        for value, axes in seen.items()
    }
