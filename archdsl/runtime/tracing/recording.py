"""The graph of a model while it is being traced, and which live tensor is which of its values."""

from collections import Counter
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import cached_property
from math import prod
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from archdsl.diagnostics import NOWHERE, Fault
from archdsl.graph import Graph, Node, Opaque, Region, Value
from archdsl.layers import DType, Layer, Layout, Tensor
from archdsl.layers.functions.conversions import ReadAs
from archdsl.layers.functions.sources import Full, Stored
from archdsl.memo import Memos
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import frames, mistakes, sizes
from archdsl.runtime.tracing.arranging import arrangement
from archdsl.runtime.tracing.sizes import Dim, measured, symbolic
from archdsl.runtime.tracing.trace import Blame, Gap, Trace, Unreadable
from archdsl.runtime.tracing.views import Axis, Batch, Factor, View, size_of
from archdsl.symbols import Undecided, known, opaque
from archdsl.wiring.circuit import Wire
from archdsl.wiring.converting import steps_for

Where = tuple[Region | None, str]


class Unfit(Unreadable):
    """A layer does not take its inputs. If PyTorch does not either, the model is broken."""

    def __init__(self, node: Node, fault: Fault) -> None:
        super().__init__(
            f"a spec would be refused here, since {fault.diagnostic.message}"
        )
        self.node, self.reason = node, fault.diagnostic.message


def attribute_names(modules: Iterable[nn.Module]) -> dict[int, str]:
    """By its storage, the first name that these modules have for a buffer or another tensor."""
    names: dict[int, str] = {}
    for module in modules:
        for name, x in (*module.named_buffers(recurse=False), *vars(module).items()):
            if torch.is_tensor(x):
                names.setdefault(storage_of(x), name)
    return names


class Recording:
    """The graph of a model, as it is being traced.

    `entry` is the function that calls the model, at which the search for a source line ends.

    `importing` says that the model is the importer's copy, which may be given other things than
    it would get in a plain run: sizes that remember their origin, and made-up results.
    """

    def __init__(
        self, model: nn.Module, entry: CodeType, training: bool, importing: bool
    ) -> None:
        self.trace = Trace(Graph(), {None: model})
        self.training, self.importing = training, importing
        self.batch = 0
        self.region: Region | None = None
        # Weak, so that a deep net's activations are freed as they are in a plain run.
        self.traced: MutableMapping[torch.Tensor, View] = WeakIdKeyDictionary()
        self.overwritten: MutableMapping[torch.Tensor, str] = WeakIdKeyDictionary()
        """The views that changed with a write to another tensor, and the line that wrote."""
        self.slices: MutableMapping[torch.Tensor, Any] = WeakIdKeyDictionary()
        """The tensor that each was cut from, the index, and what that tensor then stood for."""
        self.drawn: MutableMapping[torch.Tensor, str] = WeakIdKeyDictionary()
        """The tensors that come from random numbers alone, and the line that drew them."""
        self.made_up: MutableMapping[torch.Tensor, bool] = WeakIdKeyDictionary()
        self.nodes: list[Node] = []
        self.spare: set[Value] = set()
        """The states that RNNs give beside their steps."""
        self.lookalikes: dict[Any, Any] = {}
        self.announced: set[Node] = set()
        self.learned: set[Value] = set()
        """The values that depend on a float input or on the `state_dict`."""
        self.from_input: set[Value] = set()
        self.guessed: set[Value] = set()
        """The values past an opaque node, in which the batch may be elsewhere than it seems."""
        self.sized: set[Value] = set()
        """The values that are computed from a size of the input."""
        self.pairwise: set[Value] = set()
        """The values that come from comparing samples with each other."""
        self.state = {
            storage_of(tensor): (name, tensor)
            for name, tensor in reversed(model.state_dict(keep_vars=True).items())
            if torch.is_tensor(tensor)
            and tensor.numel()
            and not name.endswith("num_batches_tracked")
        }
        self._entry, self._memos = entry, Memos()
        self._runs: Counter[str] = Counter()
        self._arranged: dict[Any, Value] = {}

    @cached_property
    def attributes(self) -> dict[int, str]:
        return attribute_names(self.trace.modules[None].modules())

    @property
    def module(self) -> nn.Module:
        """The innermost module that is running."""
        return self.trace.modules[self.region]

    @property
    def layer(self) -> str:
        """What a message calls that module."""
        kind = type(self.module).__name__
        return f"{kind} at {self.region.path}" if self.region else kind

    def place(self) -> str:
        """The innermost running line of the user's own code or, if there is none, the module."""
        return frames.users_line(self._entry) or f"  {self.layer}"

    def miss(self, why: Unreadable, place: str = "") -> None:
        """Note something that the model does and the graph does not."""
        self.trace.gaps.append(
            Gap(why.what, place or self.place(), why.cure, why.blame, None, self.region)
        )

    def warn(self, what: str, cure: str) -> None:
        self.trace.warnings.append(Gap(what, self.place(), cure, Blame.MISTAKE))

    def batch_axis(self) -> Axis:
        return (Factor(measured(self.batch, 1, 1), is_batch=True),)

    def new_dim(self, size: int, form: Any = None) -> Any:
        return measured(size, size, Dim(self.trace.guards, form))

    def is_stored(self, tensor: Any) -> bool:
        """Whether it is in the `state_dict`, or is a view of something there."""
        return torch.is_tensor(tensor) and storage_of(tensor) in self.state

    def owner(self, tensor: torch.Tensor) -> torch.Tensor:
        """The entry of the `state_dict` that a stored tensor is a view of."""
        return self.state[storage_of(tensor)][1]

    def is_constant(self, view: View) -> bool:
        """Whether it depends on neither the values of an input nor the `state_dict`."""
        return not (view.base in self.from_input or view.base in self.learned)

    def name(self, value: Value, tensor: torch.Tensor) -> None:
        if self.importing and not self.trace.names.get(value):
            self.trace.names[value] = frames.variable_for(tensor, self._entry)

    def view(self, value: Value, batch: Batch) -> View:
        return View.of(value, self.trace.dims[value], batch)

    def settled(self, view: View, wanted: Layout | None = None) -> Value:
        """One sample of a view. If that is not its base as it stands, the node for it is added now."""
        view = view.simplified()
        base, target = view.base, view.sample
        if not isinstance(base, Value):
            return self.apply(Full, [], shape=tuple(map(size_of, target)), value=base)
        x = base.tensor
        clashes = {x.layout, wanted} == {Layout.FIRST, Layout.LAST} and x.rank
        if target == view.source and not clashes:
            return base
        kind, arguments = arrangement(
            x, self.trace.dims[base], view.source, target, wanted
        )
        where = view.where or (self.region, self.place())
        key = base, where[0], kind, repr(arguments)
        if key not in self._arranged:
            self._arranged[key] = self.apply(kind, [base], where=where, **arguments)
        y = self._arranged[key]
        if {y.tensor.layout, wanted} == {Layout.FIRST, Layout.LAST} and y.tensor.rank:
            return self.settled(self.view(y, Batch()), wanted)
        return y

    def read_as(self, x: Value, layout: Layout) -> Value:
        """Say where the features of a plain tensor are."""
        return self.apply(ReadAs, [x], layout=layout)

    def apply(
        self,
        kind: type[Layer],
        inputs: Sequence[Value],
        named: Mapping[str, Value | None] | None = None,
        /,
        *,
        each: bool = False,
        where: Where | None = None,
        **arguments: Any,
    ) -> Value:
        """Add a node. With `each`, its layer runs on each item along the first axis."""
        if sizes.follows_batch(arguments):
            raise Unreadable(
                "this number depends on the size of the batch, so each sample's result does too",
                f"Use a size of one sample, such as x.size(1). {mistakes.TIME_FIRST}",
                Blame.MISTAKE,
            )
        others = {
            name: x for name in kind.named_inputs if (x := (named or {}).get(name))
        }
        node = Node(
            kind(**sizes.plain(arguments)),
            [*inputs, *others.values()],
            input_names=tuple(others),
        )
        self.trace.arguments[node] = arguments
        if each:
            self.trace.each.add(node)
        try:
            y = self._result(node, node.layer, [x.tensor for x in node.inputs])
        except Fault as fault:
            raise Unfit(node, fault) from None
        return self.add(node, y, self._dims(node, y), where)

    def _result(self, node: Node, layer: Layer, tensors: list[Tensor]) -> Tensor:
        wires, each = [Wire(x, NOWHERE) for x in tensors], node in self.trace.each
        return steps_for(layer, wires, node.input_names, each, self._memos)[
            -1
        ].output.tensor

    def _dims(self, node: Node, y: Tensor) -> tuple[Any, ...]:
        """The layer's own rule says which sizes stay the same, and which are constants."""
        given, arguments = (
            [self.trace.dims[x] for x in node.inputs],
            self.trace.arguments[node],
        )
        if not sizes.follows_input([given, arguments]):
            return y.shape
        try:
            layer = node.layer
            if sizes.follows_input(arguments):
                layer = type(layer)(**symbolic(arguments))
            tensors = [
                x.tensor._replace(shape=symbolic(dims), bounds=None)
                for x, dims in zip(node.inputs, given)
            ]
            shape = self._result(node, layer, tensors).shape
        except (Undecided, Fault):
            shape = tuple(opaque() for _ in y.shape)
        return tuple(
            size
            if known(form)
            else measured(size, size, form)
            if isinstance(form, Dim)
            else self.new_dim(size, form)
            for size, form in zip(y.shape, shape)
        )

    def weighted(self, y: Value, **tensors: torch.Tensor | None) -> Value:
        """Give the node behind a value these weights and buffers."""
        node = y.producer
        assert node is not None
        if given := {name: each for name, each in tensors.items() if each is not None}:
            self.trace.weights[node] = given
            node.weights = {
                name: tuple(each.shape)
                for name, each in given.items()
                if not name.startswith("running_")
            }
            node.params = sum(map(prod, node.weights.values()))
            self.learned.add(y)
        return y

    def add(
        self,
        node: Node,
        result: Tensor,
        dims: tuple[Any, ...] | None = None,
        where: Where | None = None,
    ) -> Value:
        """Append a node. `where` is its region and line, if not those that are running."""
        node.region, self.trace.places[node] = where or (self.region, self.place())
        node.module = node.region.path if node.region else ""
        stem = node.module or node.kind.lower()
        run = self._runs[stem] = self._runs[stem] + 1
        node.name, node.params = stem if run == 1 else f"{stem}#{run}", 0
        self.nodes.append(self.trace.graph.add(node, result))
        self.trace.dims[node.output] = result.shape if dims is None else dims
        for marked in (
            self.learned,
            self.from_input,
            self.guessed,
            self.pairwise,
            self.sized,
        ):
            if not marked.isdisjoint(node.inputs):
                marked.add(node.output)
        if sizes.follows_input(self.trace.arguments.get(node)):
            self.sized.add(node.output)
        if isinstance(node.layer, Stored):
            self.learned.add(node.output)
        return node.output

    def opaque(
        self, operation: str, views: list[View], result: torch.Tensor, why: Unreadable
    ) -> View:
        """Append a node for an operation that no layer does, and note `why` as a gap."""
        inputs = [view.base for view in views if isinstance(view.base, Value)]
        place, shape = self.place(), list(result.shape)
        node = Node(Opaque(operation=operation, place=place.strip()), inputs)
        # After a guess, what looks like the user's mistake may be ours.
        is_doubtful = why.blame is Blame.MISTAKE and not self.guessed.isdisjoint(inputs)
        if not (is_doubtful and self.importing):
            self.trace.gaps.append(
                Gap(why.what, place, why.cure, why.blame, node, self.region)
            )
        batch = self._likely_batch(views, shape)
        if batch.dim is not None:
            shape[batch.dim] //= self.batch
            del shape[batch.dim : batch.dim + (not batch.is_folded)]
        like = next((x.tensor for x in inputs if len(x.shape) == len(shape)), None)
        y = Tensor((), dtype=dtype_of(result), batch=None if batch.dim is None else ())
        value = self.add(node, y.reshaped(shape, like.layout if like else Layout.PLAIN))
        self.guessed.add(value)
        if why.what == mistakes.PAIRS.what:
            self.pairwise.add(value)
        return self.view(value, batch)

    def _likely_batch(self, views: list[View], shape: list[int]) -> Batch:
        places = [view.batch for view in views if view.is_batched]
        places += [Batch(dim, self.batch_axis()) for dim in (0, 1)] if places else []
        for dim, factors in places:
            if dim is not None and shape[dim : dim + 1] == [size_of(factors)]:
                return Batch(dim, factors)
        return Batch()


def dtype_of(tensor: torch.Tensor) -> DType:
    if tensor.is_floating_point() or tensor.is_complex():
        return DType.FLOAT
    return DType.BOOLEAN if tensor.dtype is torch.bool else DType.INTEGER
