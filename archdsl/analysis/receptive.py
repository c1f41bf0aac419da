"""How much of the input one cell of each value can see."""

from math import ceil
from typing import Final, Literal

from archdsl.analysis.storage import operands
from archdsl.graph import Graph, Node, Value
from archdsl.layers import Layout, Shape, Tensor
from archdsl.layers.attention import Attention
from archdsl.layers.base import Footprint
from archdsl.layers.functions.axes import CumulativeSum, Flip, Several
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.elementwise import Elementwise
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.layers.functions.reductions import Reduction
from archdsl.layers.merge import Arithmetic

ALL: Final = "all"
UNKNOWN: Final = "unknown"
Vague = Literal["all", "unknown"]


def receptive_fields(graph: Graph) -> dict[Value, Shape | Vague]:
    """How much of the input each value sees.

    In input cells for each spatial axis, padding included. Values that depend on no input are left out.

    So are the statistics that norms gather over positions, as is usual.
    """
    seen: dict[Value, Footprint | Vague] = {
        source: [(1, 1)] * source.tensor.rank or ALL for source in graph.inputs
    }
    for node in graph:
        count = len(node.positional_inputs)
        branches = operands(node)[:count]
        if before := [seen[source] for source in branches if source in seen]:
            seen[node.output] = _after(node, before)
        elif any(source in seen for source in node.inputs[count:]):
            seen[node.output] = UNKNOWN
    return {
        value: axes if isinstance(axes, str) else tuple(ceil(each) for each, _ in axes)
        for value, axes in seen.items()
    }


def _after(node: Node, before: list[Footprint | Vague]) -> Footprint | Vague:
    if all(each == ALL for each in before) or (
        ALL in before and isinstance(node.layer, Elementwise | Arithmetic)
    ):
        return ALL
    own = _footprint(node)
    if UNKNOWN in before or own == UNKNOWN:
        return UNKNOWN
    fields = [each for each in before if not isinstance(each, str)]
    if isinstance(own, str) or ALL in before or {*map(len, fields)} != {len(own)}:
        return UNKNOWN if isinstance(node.layer, Elementwise) else ALL
    widest = [max(axis) for axis in zip(*fields)]
    return [
        (field + (cells - 1) * jump, jump * step)
        for (field, jump), (cells, step) in zip(widest, own)
    ]


def _footprint(node: Node) -> Footprint | Vague:
    layer, x = node.layer, node.x
    own = node.ask(layer.footprint)
    if own and (node.tensor.layout is Layout.PLAIN or _is_along_positions(node)):
        return UNKNOWN
    if own:
        return list(own)
    if isinstance(layer, Reduction | Several | CumulativeSum | Flip):
        axes, features = set(layer.positions(x, layer.axis)), _feature_axis(x)
        if axes == features and node.tensor.spatial == x.spatial:
            if node.tensor.layout is x.layout:
                return [(1, 1)] * x.rank
        elif isinstance(layer, Reduction) and len(axes | features) == len(x.shape):
            return ALL
    moves = isinstance(layer, TensorFunction | Rearrange) or _is_along_positions(node)
    has_window = isinstance(layer, Attention) and layer.window
    return UNKNOWN if moves or has_window else ALL


def _is_along_positions(node: Node) -> bool:
    """Whether a layer such as `Softmax` is given another axis than that of the features."""
    axis = getattr(node.layer, "axis", None)
    return type(axis) is int and {axis % len(node.x.shape)} != _feature_axis(node.x)


def _feature_axis(x: Tensor) -> set[int]:
    """The axis of the features; empty if the tensor does not say which it is."""
    return {Layout.FIRST: {0}, Layout.LAST: {len(x.shape) - 1}}.get(x.layout, set())
