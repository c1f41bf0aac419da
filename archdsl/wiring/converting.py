"""Add the steps that give a layer its inputs in the layout, dtype and batch that it takes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from archdsl.diagnostics import NOWHERE, Span
from archdsl.evaluate.equations import call_of
from archdsl.evaluate.files import Defined
from archdsl.layers import DType, Layer, Layout, Tensor, registry
from archdsl.layers.functions import conversions
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.layers.merge import Merge
from archdsl.memo import Memos
from archdsl.syntax import tree
from archdsl.wiring import applying
from archdsl.wiring.circuit import LayerStep, Wire

if TYPE_CHECKING:
    from archdsl.wiring.builder import Builder

_LAID_OUT_LIKE_X = ("context", "like")
_NOT_COMPUTED_WITH = ("mask", "like")


def is_ordinary(x: Tensor) -> bool:
    """Whether every layer takes a tensor as it is."""
    return x.batch == () and x.dtype is DType.FLOAT and x.layout is not Layout.PLAIN


def depth(x: Tensor) -> int:
    """How many axes make up its batch axis."""
    return 0 if x.batch is None else 1 + len(x.batch)


class Converter:
    """Adds conversions to a builder, on behalf of what is written at `span`."""

    def __init__(self, builder: "Builder | _Sizer", span: Span) -> None:
        self._builder, self._span = builder, span
        self._batch_is_added = False

    def add(self, conversion: Layer, x: Wire, *like: Wire) -> Wire:
        call = call_of(type(conversion), self._span)
        step = applying.step_of(conversion, call, [x, *like], implied=True)
        y = self._builder.apply(step)
        y.span = x.span
        return y

    def read_as(self, x: Wire, layout: Layout) -> Wire:
        if x.tensor.reshaped(x.tensor.shape, layout).layout is x.tensor.layout:
            return x
        return self.add(conversions.ReadAs(layout=layout), x)

    def expanded(self, x: Wire, like: Wire) -> Wire:
        """`x` with the batch axis of `like`. If neither has one, it gets a batch of one until `restored`."""
        if not (x.tensor.is_batched or like.tensor.is_batched):
            self._batch_is_added = True
            return self.add(conversions.AddBatch(), x)
        if depth(x.tensor) >= depth(like.tensor):
            return x
        return self.add(conversions.Expand(), x, like)

    def restored(self, y: Wire) -> Wire:
        if not self._batch_is_added:
            return y
        return self.add(conversions.DropBatch(), y)

    def inputs(
        self, layer: Layer, wires: list[Wire], names: tuple[str, ...]
    ) -> list[Wire]:
        """A layer's inputs as it takes them. The last of them go by `names`."""
        if not wires or any(each.tensor.layout is Layout.UNKNOWN for each in wires):
            return wires
        every = [""] * (len(wires) - len(names)) + list(names)
        wires = self._laid_out(layer, wires, every)
        return self._batched(layer, self._cast(layer, wires, every), every)

    def _laid_out(
        self, layer: Layer, wires: list[Wire], names: list[str]
    ) -> list[Wire]:
        if isinstance(layer, Merge) and layer.takes_ids:
            wires = [self.as_values(each) for each in wires]

        def layout_for(x: Tensor, name: str) -> Layout:
            if x.layout is not Layout.PLAIN or name not in ("", *_LAID_OUT_LIKE_X):
                return x.layout
            if not isinstance(layer, Merge):
                return layer.reads_plain_as or x.layout
            alike = (
                each.tensor for each in wires if len(each.tensor.shape) == len(x.shape)
            )
            told = (each.layout for each in alike if each.layout is not x.layout)
            return next(told, x.layout)

        layouts = map(layout_for, (each.tensor for each in wires), names)
        return [
            each if layout is each.tensor.layout else self.read_as(each, layout)
            for each, layout in zip(wires, layouts)
        ]

    def as_values(self, x: Wire) -> Wire:
        """Token ids as the integers that they are."""
        return self.read_as(x, Layout.PLAIN) if x.tensor.layout is Layout.IDS else x

    def _cast(self, layer: Layer, wires: list[Wire], names: list[str]) -> list[Wire]:
        places = [at for at, name in enumerate(names) if name not in _NOT_COMPUTED_WITH]
        tensors = [wires[at].tensor for at in places]
        like = [wires[at] for at, x in zip(places, tensors) if x.dtype is DType.FLOAT][
            :1
        ]
        wires = list(wires)
        for at, x, dtype in zip(places, tensors, layer.input_dtypes(tensors)):
            # Token ids in a layer for floats are a missing Embed, which the layer reports.
            is_slip = x.layout is Layout.IDS and not (layer.takes_ids or names[at])
            if dtype is not x.dtype and not is_slip:
                cast = conversions.Cast(dtype=dtype)
                wires[at] = self.add(cast, wires[at], *like[: dtype is DType.FLOAT])
        return wires

    def _batched(self, layer: Layer, wires: list[Wire], names: list[str]) -> list[Wire]:
        like = max(wires, key=lambda each: depth(each.tensor))
        broadcasts = isinstance(layer, TensorFunction) or not like.tensor.is_batched
        may_lack = broadcasts and not layer.needs_batch
        return [
            each
            if not each.tensor.is_batched
            and (may_lack or name in layer.unexpanded_inputs)
            else self.expanded(each, like)
            for each, name in zip(wires, names)
        ]


class _Sizer:
    """Stands for a builder, and only gives steps their sizes."""

    def __init__(self, memos: Memos) -> None:
        self._memos = memos
        self.steps: list[LayerStep] = []

    def apply(self, step: LayerStep) -> Wire:
        applying.infer(step, self._memos)
        self.steps.append(step)
        return step.output


def steps_for(
    layer: Layer, wires: list[Wire], names: tuple[str, ...], each: bool, memos: Memos
) -> list[LayerStep]:
    """The step of a layer that a spec passes these tensors, between the conversions that it needs.

    With `each` it stands in `Each`. Raises `Fault` if the tensors do not fit.
    """
    sizer = _Sizer(memos)
    converter, items = Converter(sizer, NOWHERE), None
    if isinstance(layer, TensorFunction):
        wires = list(map(converter.as_values, wires))
    if each:
        items = converter.expanded(wires[0], wires[0])
        wires = [converter.add(conversions.FoldIntoBatch(), items), *wires[1:]]
    wires = converter.inputs(layer, wires, names)
    y = sizer.apply(
        applying.step_of(layer, call_of(type(layer), NOWHERE), wires, names)
    )
    converter.restored(
        converter.add(conversions.UnfoldBatch(), y, items) if items else y
    )
    return sizer.steps


def plain_reading(block: Defined) -> Layout:
    """How a block takes a plain tensor: with its channels first, if the first layer in its text does."""
    first = next(_readings(block, block.node.body, set()), None)
    return Layout.FIRST if first is Layout.FIRST else Layout.PLAIN


def _readings(
    block: Defined, node: tree.SyntaxNode, seen: set[object]
) -> Iterator[Layout]:
    """The layout that each layer in a text assumes, and PLAIN where the axes are moved."""
    entries = {
        name.text: entry.value
        for entry in block.node.where
        if isinstance(entry, tree.LocalName)
        for name in entry.names()
    }
    for each in node.walk():
        match each:
            case (
                tree.MemberExpr(name=tree.Word("T"))
                | tree.BinaryExpr(operator=tree.Word("@"))
            ):
                yield Layout.PLAIN
            case tree.NameExpr(name=name) if (block, name) not in seen:
                seen.add((block, name))
                if name in entries:
                    yield from _readings(block, entries[name], seen)
                elif member := block.namespace.members.get(name):
                    yield from _readings(member, member.node.body, seen)
                elif name in ("einsum", "Each"):
                    yield Layout.PLAIN
                elif name in registry.NAMES and (entry := registry.find(name)):
                    layout = entry.layer.reads_plain_as
                    if layout and (
                        layout is not Layout.PLAIN or entry.layer is Rearrange
                    ):
                        yield layout
