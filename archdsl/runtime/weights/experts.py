"""The layers inside a mixture's experts, which a graph folds into one node."""

from collections.abc import Iterator

from archdsl.graph import Graph
from archdsl.layers.experts import MoE


def with_expert_graphs(graph: Graph, first_only: bool = False) -> Iterator[Graph]:
    """The graph, and one for each of its experts, whose layers have their paths in the whole module."""
    yield graph
    for node in graph:
        if node.expert and node.is_first_run and isinstance(node.layer, MoE):
            for number in range(1 if first_only else node.layer.experts):
                expert, path = node.expert.copy(), node.key(f"experts.{number}")
                for inner in expert:
                    inner.name = f"{path}.{inner.name}".removesuffix(".")
                    inner.module = f"{path}.{inner.module}".removesuffix(".")
                yield from with_expert_graphs(expert, first_only)
