"""The result of tracing: a graph, and beside it the PyTorch objects that belong to its parts."""

from dataclasses import field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import nn

from archdsl.graph import Graph, Node, Region, Value
from archdsl.layers import Layer
from archdsl.records import record
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing.sizes import Guard

BATCH = 2
"""The smallest batch whose axis cannot be mistaken for one of size 1."""
DROPOUTS = ("DO", "ChannelDropout", "AlphaDropout", "DropPath")


def is_from_torch(module: nn.Module) -> bool:
    """Whether its class is one of `torch.nn`, and not a subclass of the user's."""
    return type(module).__module__.startswith("torch.nn.")


class Blame(IntEnum):
    """Whose trouble it is, the most urgent first."""

    SIZES = 0
    """The model's: its sizes do not fit, and PyTorch cannot run it."""
    MISTAKE = 1
    """The model's: it runs, but not as its author can have meant."""
    LANGUAGE = 2
    """The language's, which cannot say what the model does."""
    SPARE = 3
    """The language's, in a result that a layer gives beside its main one."""


class Unreadable(Exception):
    """No layer does what an operation does."""

    def __init__(
        self, what: str, cure: str = "", blame: Blame = Blame.LANGUAGE
    ) -> None:
        self.what, self.cure, self.blame = what, cure, blame


def lacking(what: str) -> Unreadable:
    return Unreadable(f"the language has no {what}")


class Gap(NamedTuple):
    """Something that the model does and the graph does not hold."""

    what: str
    place: str
    cure: str = ""
    blame: Blame = Blame.LANGUAGE
    node: Node | None = None
    """The opaque node that does it. None if the graph misses it, as it does a branch on data."""
    region: Region | None = None
    """The call of a module that it is in."""

    @property
    def message(self) -> str:
        return f"{self.what}:\n{self.place}\n{self.cure}".rstrip()


class ShapeClaim(Layer):
    """In a broken model, the shape that the next layer was built for and does not get."""

    shape: Any


@record
class Trace:
    """One run of a model. Each call of a module is a region, and None stands for the model.

    The graph is about one sample. It leaves out the conversions that wiring would add.
    """

    graph: Graph
    modules: dict[Region | None, nn.Module]
    weights: dict[Node, dict[str, torch.Tensor]] = field(default_factory=dict)
    """The parameters and buffers of each layer that has some, by their names in it."""
    stored: dict[Node, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """The name and the tensor of each `Param` and `Buffer`."""
    places: dict[Node, str] = field(default_factory=dict)
    """The line of the model that ran each node."""
    dims: dict[Value, tuple[Any, ...]] = field(default_factory=dict)
    """The shape of each value, with a `Size` wherever it follows the input's."""
    arguments: dict[Node, dict[str, Any]] = field(default_factory=dict)
    """What each layer was made from, with the sizes among them as `Measured` numbers."""
    names: dict[Value, str] = field(default_factory=dict)
    """The model's own variables for values."""
    calls: dict[Node, tuple[nn.Module, Any]] = field(default_factory=dict)
    """For each module that was not looked into, its positional and named arguments."""
    each: set[Node] = field(default_factory=set)
    """The nodes that run on each item along the first axis, which the model has folded into the batch."""
    guards: list[Guard] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    warnings: list[Gap] = field(default_factory=list)
    parameters: dict[nn.Parameter, None] = field(default_factory=dict)
    """Those that any operation touched, in order."""
    without_gradient: list[str] = field(default_factory=list)
    """The lines that ran with autograd off, on tensors that need a gradient."""
    mask_tests: dict[tuple[str, int], str] = field(default_factory=dict)
    """The lines that branch on the values of integer inputs alone, each with its place for messages."""
    is_broken: bool = False
    """Whether PyTorch could not have run the model, and results were made up to read the rest."""
    returned: Any = None
    left_out: list[str] = field(default_factory=list)
    """The model's outputs that the graph lacks: constants, and the states of RNNs."""

    def tensors(self, node: Node) -> dict[str, torch.Tensor]:
        """A node's part of the `state_dict`."""
        if node in self.stored:
            return {"": self.stored[node][1]}
        return self.weights.get(node, {})

    def storages(self) -> set[int]:
        """The memory of the tensors that the graph's nodes use, as `storage_of` numbers it."""
        return {
            storage_of(x) for node in self.graph for x in self.tensors(node).values()
        }

    def needed(self) -> set[Node]:
        """The nodes that the outputs depend on."""
        found = {each.producer for each in self.graph.outputs.values()}
        for node in reversed(self.graph.nodes):
            if node in found:
                found.update(each.producer for each in node.inputs)
        return {node for node in found if node}

    def obstacles(self) -> list[Gap]:
        """The gaps that matter, each once. If the run did not end, that may be any."""
        needed = self.needed() if self.graph.outputs else set(self.graph)
        gaps = {
            gap.message: gap
            for gap in self.gaps
            if gap.node is None
            or gap.blame is Blame.SIZES
            or (gap.node in needed and (self.graph.outputs or gap.blame < Blame.SPARE))
        }
        return sorted(gaps.values(), key=lambda gap: gap.blame)
