"""Run the part of a net with the largest maps a few samples at a time.

A whole batch of them falls out of the cache, and past 32 MB the allocator gets each from the
system afresh, which costs as much as a convolution.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from archdsl.graph import Node
from archdsl.runtime.tuning.program import Program, with_experts

_LARGEST_BYTES = 14 << 20


class Sliced(nn.Module):
    def __init__(self, part: nn.Module, samples: int) -> None:
        super().__init__()
        self.part, self.samples = part, samples

    def forward(self, *inputs: Tensor) -> Any:
        if len(inputs[0]) <= self.samples or any(
            len(x) != len(inputs[0]) for x in inputs
        ):
            return self.part(*inputs)
        results = [
            self.part(*pieces)
            for pieces in zip(*(x.split(self.samples) for x in inputs))
        ]
        return tuple(map(torch.cat, zip(*results)))


def plan(program: Program, batch: int, dtype: torch.dtype) -> tuple[list[Node], int]:
    """The leading nodes to run in slices, and how many samples a slice has."""
    graph, modules = program
    nodes = graph.nodes
    if batch == 1 or not all(
        _treats_samples_apart(node, modules[node]) for node in nodes
    ):
        return [], batch
    sizes = {
        node: node.tensor.copies * prod(node.shape) * dtype.itemsize
        for node in nodes
        # An output has to be made whole in any case.
        if node.inputs and graph.users(node.output)
    }
    large = [node for node in sizes if batch * sizes[node] > _LARGEST_BYTES]
    if not large:
        return [], batch
    # The part ends where nothing large is still needed, so that only small tensors are joined.
    users = (x for node in large for x in graph.users(node.output))
    end = max(map(nodes.index, (large[-1], *users)))
    return nodes[: end + 1], max(_LARGEST_BYTES // max(sizes.values()), 1)


def _treats_samples_apart(node: Node, module: nn.Module) -> bool:
    uses_the_batch = any(
        isinstance(part, _BatchNorm) and part.running_mean is None
        for part in module.modules()
    )
    return (
        all(each.layer.is_built_in() for each in with_experts([node]))
        and (node.tensor.is_batched or not node.inputs)
        and not uses_the_batch
    )
