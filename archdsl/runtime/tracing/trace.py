"""The result of tracing: a graph, and beside it the PyTorch objects that belong to its parts."""

from dataclasses import field
from typing import Any, NamedTuple

import torch
from torch import nn

from archdsl.graph import Graph, Node, Region
from archdsl.layers import Layer
from archdsl.records import record
from archdsl.runtime.examples import storage_of

BATCH = 2
"""The smallest batch whose axis cannot be mistaken for one of size 1."""
DROPOUTS = ("DO", "ChannelDropout", "AlphaDropout", "DropPath")


class Unreadable(Exception):
    """No layer does what an operation does."""

    def __init__(self, what: str, cure: str = "") -> None:
        self.what, self.cure = what, cure

    def at(self, place: str) -> str:
        return f"{self.what}:\n{place}\n{self.cure}".rstrip()


def lacking(what: str) -> Unreadable:
    return Unreadable(f"the language has no {what}")


class Gap(NamedTuple):
    """Something that the model does and the language cannot say."""

    message: str
    node: Node | None = None
    """The opaque node that does it. None if the graph misses it, as it does a branch on data."""


class ShapeClaim(Layer):
    """In a broken model, the shape that the next layer was built for and does not get."""

    shape: Any


@record
class Trace:
    """One run of a model. Each call of a module is a region, and None stands for the model."""

    graph: Graph
    modules: dict[Region | None, nn.Module]
    weights: dict[Node, dict[str, torch.Tensor]] = field(default_factory=dict)
    """The parameters and buffers of each node that has some, by their names in its layer."""
    places: dict[Node, str] = field(default_factory=dict)
    """The line of the model that ran each node."""
    gaps: list[Gap] = field(default_factory=list)
    parameters: dict[nn.Parameter, None] = field(default_factory=dict)
    """Those that any operation touched, in order."""
    without_gradient: list[str] = field(default_factory=list)
    """The lines that ran with autograd off, on tensors that need a gradient."""
    is_broken: bool = False
    """Whether PyTorch could not have run the model, and results were made up to read the rest."""
    returned: Any = None

    def storages(self) -> set[int]:
        """The memory of the weights that the graph's nodes use, as `storage_of` numbers it."""
        weights = (self.weights.get(node, {}) for node in self.graph)
        return {storage_of(tensor) for each in weights for tensor in each.values()}
