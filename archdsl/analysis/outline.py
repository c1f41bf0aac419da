"""A graph as its spec writes it: a tree of regions, with equations whole and without conversions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from archdsl.graph import Graph, Node, Region, Value
from archdsl.layers import Layer, Tensor
from archdsl.layers.functions.axes import Several
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.conversions import Conversion
from archdsl.layers.functions.sources import Stored
from archdsl.layers.tensor import shape_text

_COMMENT_OR_STRING = re.compile(r'#.*|("[^"\n]*")')


class Folded(Layer):
    """Stands for the operations of one equation."""

    text: str

    @property
    def kind(self) -> str:
        return "Equation"

    def arguments(self) -> str:
        return self.text


class Outline:
    """A graph without its layout conversions, grouped into regions.

    Its nodes take and give the graph's own values. `origin` leads from those past the conversions.

    Layers with weights, and all that has a label, stay outside an equation's node. So what an
    equation computes for one of them has a node of its own.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.wholes = _whole_equations(graph)
        """For each operation of an equation, the node that stands for them all."""
        self.contents: dict[Region | None, list[Node | Region]] = {
            region: list(self._shown(items))
            for region, items in graph.contents().items()
        }
        self.faulty = {
            region for node in graph if node.problem for region in node.regions()
        }

    def _shown(self, items: list[Node | Region]) -> Iterator[Node | Region]:
        for item in items:
            if isinstance(item, Node) and (whole := self.wholes.get(item)):
                yield from [whole] * (item.output is whole.outputs[-1])
            elif not is_conversion(item):
                yield item

    def nodes(self, item: Node | Region | None = None) -> Iterator[Node]:
        """The nodes of a region, or of the net, in running order."""
        if isinstance(item, Node):
            yield item
            return
        for each in self.contents[item]:
            yield from self.nodes(each)


def is_conversion(item: Node | Region) -> bool:
    """Whether the compiler added it. One with a fault is shown, since the fault must be."""
    return (
        isinstance(item, Node)
        and isinstance(item.layer, Conversion)
        and not item.problem
    )


def origin(value: Value) -> Value:
    """The value before any conversions."""
    while value.producer and is_conversion(value.producer):
        value = value.producer.inputs[0]
    return value


def is_operation(node: Node) -> bool:
    """Whether it is an operator or a function in an equation, and not an item of a chain."""
    if not node.equation or isinstance(node.layer, Conversion | Stored):
        return False
    is_call = node.span.text[:1].islower() and node.span.text.endswith(")")
    return isinstance(node.layer, TensorFunction) or not node.attribute or is_call


def sizes_text(tensors: Sequence[Tensor]) -> str:
    """The shapes of a node's outputs, and within `Each` the number of items."""
    sizes = [f"{shape_text(x.batch)} of {x}" if x.batch else str(x) for x in tensors]
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return f"{sizes[0]} each"
    return ", ".join([*sizes[:3], *["…"] * (len(sizes) > 3)])


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def equation_text(written: str) -> str:
    """An equation as it was written, on one line and without comments."""
    text = " ".join(_COMMENT_OR_STRING.sub(r"\1", written).split())
    return text.replace("( ", "(").replace(" )", ")")


def _whole_equations(graph: Graph) -> dict[Node, Node]:
    nodes = [node for node in graph if not is_conversion(node)]
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            users[origin(value)].append(node)
    for outputs in (graph.outputs, *graph.region_outputs.values()):
        for value in outputs.values():
            users[origin(value)].append(None)

    last_of: dict[Node | None, Node] = {}
    members: dict[Node, list[Node]] = defaultdict(list)
    for node, after in zip(nodes[::-1], [None, *nodes[::-1]]):
        if not _may_be_hidden(node):
            continue
        takers = {last_of.get(user) for user in users[node.output]}
        if after in last_of and after and _is_piece_before(node, after):
            last = last_of[after]
        elif len(takers) == 1 and (taker := takers.pop()) and _joins(node, taker):
            last = taker
        elif is_operation(node) or _ends_equation(node):
            last = node
        else:
            continue
        last_of[node] = last
        members[last].append(node)

    wholes: dict[Node, Node] = {}
    for backwards in members.values():
        if any(map(is_operation, backwards)):
            wholes |= dict.fromkeys(backwards, _as_one(backwards[::-1]))
    return wholes


def _may_be_hidden(node: Node) -> bool:
    has_own_row = node.weights or node.label or node.problem or node.expert
    return bool(node.equation) and not (has_own_row or node.implied or node.buffers)


def _is_piece_before(node: Node, after: Node) -> bool:
    """Whether two nodes give tensors of one list, as those of a `split` do."""
    return (
        isinstance(node.layer, Several)
        and isinstance(after.layer, Several)
        and node.span == after.span
        and after.layer.piece == node.layer.piece + 1
    )


def _joins(node: Node, last: Node) -> bool:
    return node.equation is last.equation and not isinstance(node.layer, Several)


def _ends_equation(node: Node) -> bool:
    assert node.equation
    whole = node.equation.span
    return whole.holds(node.span) and node.span.end == whole.end


def _as_one(members: list[Node]) -> Node:
    last = members[-1]
    assert last.equation
    name, span = "", last.span
    if _ends_equation(last):
        name, span = last.equation.name, last.equation.span
    made = {node.output for node in members}
    inputs = (origin(value) for node in members for value in node.inputs)
    macs = [node.macs for node in members if node.macs is not None]
    is_list = isinstance(last.layer, Several)
    pieces = [node for node in members if is_list and node.span == last.span]
    return replace(
        last,
        layer=Folded(text=equation_text(span.text)),
        inputs=[value for value in dict.fromkeys(inputs) if value not in made],
        outputs=[node.output for node in pieces or [last]],
        input_names=(),
        name=".".join(filter(None, [last.within, name or "(equation)"])),
        attribute=name,
        macs=sum(macs) if len(macs) == len(members) else None,
        span=span,
        written="Equation",
    )
