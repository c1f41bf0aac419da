"""Rewrites that save passes over memory in densely connected nets."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from archdsl.graph import Node
from archdsl.layers import Layout
from archdsl.layers.merge import Concat
from archdsl.runtime.tuning.fused import Fused, Preactivated
from archdsl.runtime.tuning.program import Program


def preactivate(program: Program) -> None:
    """Join a batch norm and a ReLU with the convolution that only they feed, if it does not pad."""
    graph, modules = program
    for node in graph:
        norm = modules[node]
        if not (node.kind == "BN" and isinstance(norm, _BatchNorm) and norm.affine):
            continue
        relu = graph.only_user(node.output)
        user = relu and relu.kind == "ReLU" and graph.only_user(relu.output)
        if not (
            relu and user and user.kind == "Conv" and user.inputs[0] is relu.output
        ):
            continue
        fused = modules[user]
        if (
            isinstance(fused, Fused)
            and norm.running_mean is not None
            and not any(vars(fused.layer)["padding"])
        ):
            modules[user] = Preactivated(norm, fused)
            graph.bypass(relu)
            graph.bypass(node)


def append_in_place(program: Program) -> None:
    """Where each `Concat` extends the one before, let them all write into the memory of the last."""
    graph, modules = program
    final_features: dict[Node, int] = {}
    continued: set[Node] = set()
    for node in filter(_joins_channels, reversed(graph.nodes)):
        users = graph.users(node.output)
        after = [x for x in users if x in final_features and x.inputs[0] is node.output]
        final_features[node] = final_features[after[0]] if after else node.shape[0]
        continued.update(after[:1])
    for node, features in final_features.items():
        if node in continued or features > node.shape[0]:
            modules[node] = Appending(features, is_first=node not in continued)


def _joins_channels(node: Node) -> bool:
    return (
        isinstance(node.layer, Concat)
        and node.layer.axis == "features"
        and (node.tensor.layout, node.tensor.rank) == (Layout.FIRST, 2)
        and all(
            x.tensor.is_batched and x.tensor.dtype is node.tensor.dtype
            for x in node.inputs
        )
    )


class Appending(nn.Module):
    """Joins maps as the first channels of a channels-last map that has room for `features`."""

    def __init__(self, features: int, is_first: bool) -> None:
        super().__init__()
        self.features, self.is_first = features, is_first

    def forward(self, *maps: Tensor) -> Tensor:
        batch, _, height, width = maps[0].shape
        total = sum(x.size(1) for x in maps)
        if total > self.features or any(
            x.shape[::2] + x.shape[3:] != (batch, height, width) for x in maps
        ):
            return torch.cat(maps, 1)
        row = width * self.features
        strides, start = (height * row, 1, row, self.features), 0
        # Slices of the batch that were joined in between have lost their room.
        if not self.is_first and maps[0].stride() == strides:
            room, start, maps = maps[0], maps[0].size(1), maps[1:]
        else:
            room = maps[0].new_empty(batch * height * row)
        joined = room.as_strided((batch, total, height, width), strides)
        for x in maps:
            joined.narrow(1, start, x.size(1)).copy_(x)
            start += x.size(1)
        return joined

    def extra_repr(self) -> str:
        return f"{self.features}, is_first={self.is_first}"
