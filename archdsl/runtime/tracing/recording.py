"""The graph of a model while it is being traced, and which live tensor is which of its values."""

import inspect
import linecache
import os
from collections import Counter
from collections.abc import Iterable, MutableMapping
from math import prod
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from archdsl.graph import Graph, Node, Opaque, Region, Value
from archdsl.layers import Layer, Layout, Tensor
from archdsl.layers.rearrange import WILDCARD
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import views
from archdsl.runtime.tracing.trace import Gap, ShapeClaim, Trace, Unreadable, lacking

_LIBRARIES = (
    str(Path(torch.__file__).parent) + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
)


class Recording:
    """`entry` is the function that calls the model, at which the search for a source line ends."""

    def __init__(
        self, model: nn.Module, entry: CodeType, training: bool, repairs: bool
    ) -> None:
        self.trace = Trace(Graph(), {None: model})
        self.training, self.repairs = training, repairs
        self.batch = 0
        self.region: Region | None = None
        # Weak, so that a deep net's activations are freed as they are in a plain run.
        self.traced: MutableMapping[torch.Tensor, Value | views.Moved] = (
            WeakIdKeyDictionary()
        )
        self.overwritten: MutableMapping[torch.Tensor, str] = WeakIdKeyDictionary()
        """The views that changed with a write to another tensor, and the line that wrote."""
        self.latest: Node | None = None
        self._entry = entry
        self._buffers = set(map(storage_of, model.buffers()))
        self._parameters = set(map(storage_of, model.parameters()))
        self._runs: Counter[str] = Counter()

    @property
    def module(self) -> nn.Module:
        """The innermost module that is running."""
        return self.trace.modules[self.region]

    def place(self) -> str:
        """The innermost running line of the model's own code or, if it has none, the module's name."""
        frame = inspect.currentframe()
        while frame and frame.f_code is not self._entry:
            file, line = frame.f_code.co_filename, frame.f_lineno
            if not file.startswith(_LIBRARIES):
                return f"  {file}:{line}: {linecache.getline(file, line).strip()}"
            frame = frame.f_back
        path = self.region.path if self.region else "the top"
        return f"  {type(self.module).__name__} at {path}"

    def miss(self, what: str, cure: str, place: str = "") -> None:
        """Note something that the model does and the graph does not."""
        self.trace.gaps.append(Gap(Unreadable(what, cure).at(place or self.place())))

    def is_traced(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor in self.traced

    def is_learned(self, tensor: Any) -> bool:
        """Whether it is a parameter, or a view of one."""
        is_tensor = isinstance(tensor, torch.Tensor)
        return is_tensor and storage_of(tensor) in self._parameters

    def known(self, tensor: torch.Tensor) -> Value | views.Moved:
        if tensor in self.overwritten:
            what = "this changes a tensor in place, and the model goes on to use another view of it"
            self.miss(what, "Compute a new tensor instead.", self.overwritten[tensor])
        return self.traced[tensor]

    def settled(self, tensor: torch.Tensor, wanted: Layout | None = None) -> Value:
        """A tensor's value. If it has been rearranged, the nodes for that are added now."""
        moved = self.known(tensor)
        if isinstance(moved, Value):
            return moved
        value, where = moved.base, (moved.region, moved.place)
        try:
            for move in views.recognise(moved, self.batch, wanted):
                value = self.add(Node(move.layer, [value]), move.tensor, where)
        except Unreadable as why:
            value = self.add_opaque("view", [value], tensor, why, where)
        self.traced[tensor] = value
        return value

    def value(self, tensor: Any, wanted: Layout | None = None) -> Value:
        """A tensor's value as the input of a layer, which may need a certain layout."""
        if not self.is_traced(tensor):
            raise lacking(
                "tensor that does not come from the input, such as a constant or an RNN's state"
            )
        value = self.settled(tensor, wanted)
        x = value.tensor
        if x.layout is Layout.UNKNOWN:
            raise lacking("tensor without the batch as its first axis")
        is_guess = value.producer and isinstance(value.producer.layer, Opaque)
        if wanted and x.rank and is_guess and not self.trace.graph.users(value):
            value.tensor = Tensor(x.shape, wanted)
        elif wanted is Layout.FIRST and x.layout is Layout.LAST:
            raise lacking(
                "layer that takes the second axis of a features-last tensor as its channels"
            )
        return value

    def claiming(self, x: Value, features: int) -> Value:
        """`x`, behind a shape claim if a layer was built for another number of features."""
        if x.tensor.features == features:
            return x
        if not self.repairs:
            raise lacking(f"layer for {features} features that takes {x.tensor}")
        self.trace.is_broken = True
        expected = x.tensor.resized(features)
        pattern = expected.resized(spatial=[WILDCARD] * expected.rank).shape
        return self.add(Node(ShapeClaim(shape=pattern), [x]), expected)

    def weighted(self, layer: Layer, x: Value, **tensors: torch.Tensor | None) -> Node:
        """A node with these weights and buffers, for `add`."""
        given = {name: each for name, each in tensors.items() if each is not None}
        for each in given.values():
            if not (self.is_learned(each) or storage_of(each) in self._buffers):
                raise Unreadable(
                    "the language has no layer whose weights are computed",
                    "If the layer is in a plain list, use nn.ModuleList. "
                    "If it has weight_norm, spectral_norm or pruning, "
                    "apply that to the loaded model instead.",
                )
        node = Node(layer, [x])
        if given:
            self.trace.weights[node] = given
            buffers = layer.buffers(x.tensor)
            node.weights = {n: tuple(given[n].shape) for n in given if n not in buffers}
        return node

    def add(
        self, node: Node, result: Tensor, where: tuple[Region | None, str] | None = None
    ) -> Value:
        """Append a node. `where` is its region and line, if not those that are running."""
        node.region, self.trace.places[node] = where or (self.region, self.place())
        node.module = node.region.path if node.region else ""
        stem = node.module or node.kind.lower()
        run = self._runs[stem] = self._runs[stem] + 1
        node.name = stem if run == 1 else f"{stem}#{run}"
        node.params = sum(map(prod, node.weights.values()))
        self.latest = self.trace.graph.add(node, result)
        return node.output

    def add_opaque(
        self,
        operation: str,
        inputs: list[Value],
        result: torch.Tensor,
        why: Unreadable,
        where: tuple[Region | None, str] | None = None,
    ) -> Value:
        """Append a node for an operation that no layer does, and note `why` as a gap."""
        region, place = where or (self.region, self.place())
        node = Node(Opaque(operation=operation, place=place.strip()), inputs)
        self.trace.gaps.append(Gap(why.at(place), node))
        is_batch = result.dim() > 1 and len(result) == self.batch
        tensor = type_of(result, inputs)
        if not (is_batch and result.is_floating_point()):
            tensor = tensor._replace(layout=Layout.UNKNOWN)
        return self.add(node, tensor, (region, place))


def type_of(result: torch.Tensor, inputs: Iterable[Value]) -> Tensor:
    """The type of an operation's result, whose layout is that of its widest input."""
    widest = max((each.tensor for each in inputs), key=lambda x: x.rank)
    is_last = widest.layout in (Layout.LAST, Layout.IDS) and result.dim() > 2
    return Tensor(tuple(result.shape[1:]), Layout.LAST if is_last else Layout.FIRST)
