"""Rewrite a traced graph into the layers that a person would have written."""

from torch import nn

from archdsl.graph import Graph, Node, Value
from archdsl.layers.noise import DO, ChannelDropout
from archdsl.layers.pooling import GAP, GMP
from archdsl.runtime.tracing.trace import Trace


def tidy(trace: Trace) -> None:
    """Also removes the nodes that no output needs."""
    graph = trace.graph
    _nest_growing_concatenations(graph)
    graph.prune()

    def source(node: Node | None, *kinds: str) -> Node | None:
        """The node that feeds this one and no other, if it is of one of these kinds."""
        if node and graph.only_user(node.inputs[0]):
            producer = node.inputs[0].producer
            return producer if producer and producer.kind in kinds else None
        return None

    for node in graph:
        pool = source(node, "AdaptiveAP", "AdaptiveMP")
        norm = source(node, "LN", "RMSNorm")
        if _is_idle(node, trace):
            graph.bypass(node)
        elif node.kind == "Flatten" and pool and vars(pool.layer)["size"] == 1:
            node.layer = GAP() if pool.kind == "AdaptiveAP" else GMP()
            shared = (each for each in node.regions() if each in pool.regions())
            node.region = next(shared, None)
            graph.bypass(pool)
        elif node.kind == "ChannelsFirst" and (move := source(norm, "ChannelsLast")):
            node.inputs[0].tensor = node.tensor
            graph.bypass(move)
            graph.bypass(node)


def _is_idle(node: Node, trace: Trace) -> bool:
    """Padding or dropout of 0. In a Sequential such dropout stays, since later names count it."""
    if isinstance(node.layer, DO | ChannelDropout) and not vars(node.layer)["p"]:
        holder = node.region.parent if node.region else None
        return not (holder and isinstance(trace.modules[holder], nn.Sequential))
    return node.kind == "Pad" and vars(node.layer)["n"] == 0


def _nest_growing_concatenations(graph: Graph) -> None:
    """cat(a, b, c) after cat(a, b) extends that one, as in DenseNet."""
    earlier: dict[tuple[object, ...], Value] = {}
    for node in graph:
        if node.kind == "Concat":
            key = vars(node.layer)["axis"], *node.inputs
            if key[:-1] in earlier:
                graph.set_inputs(node, [earlier[key[:-1]], node.inputs[-1]])
            earlier[key] = node.output
