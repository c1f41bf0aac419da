"""The rows of a net's table, with repeats folded. The rows' figures add up to the totals."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from archdsl.analysis.outline import Folded, Outline
from archdsl.diagnostics import NOWHERE, Span
from archdsl.graph import Graph, Node, Region, Value
from archdsl.layers.experts import MoE
from archdsl.repeats import longest_run, shared_start


class Row(NamedTuple):
    depth: int
    name: str
    kind: str
    arguments: str
    outputs: list[Value]
    """Those of the last round, if the row is folded. Only an equation can have several."""
    params: int | None
    """None on the heading of a block whose layers follow."""
    macs: int | None
    times: int = 1
    arithmetic: str = ""
    span: Span = NOWHERE


class _Entry(NamedTuple):
    """A layer or region, with its name relative to the row above it."""

    name: str
    item: Node | Region


def rows(graph: Graph, unfold: bool = False) -> Iterator[Row]:
    return _Lister(graph, unfold).rows(None, "", 0, 1)


class _Lister:
    def __init__(self, graph: Graph, unfold: bool) -> None:
        self._graph, self._outline, self._unfold = graph, Outline(graph), unfold
        self._contents = self._outline.contents
        self._opened: set[int] = set()

    def rows(
        self, region: Region | None, prefix: str, depth: int, times: int
    ) -> Iterator[Row]:
        entries = list(self._entries(region, prefix))
        signatures = (
            [] if self._unfold else [_signature(entry.item) for entry in entries]
        )
        start = 0
        while start < len(entries):
            period, count = (1, 1) if self._unfold else longest_run(signatures, start)
            # A repeat reads better from its convolution than from the ReLU before it.
            if (
                count > 1
                and not self._costs(entries[start].item)[0]
                and longest_run(signatures, start + 1) == (period, count)
            ):
                period = count = 1
            for offset in range(start, start + period):
                first, last = entries[offset], entries[offset + period * (count - 1)]
                name = _name_range(first.name, last.name)
                yield from self._item_rows(last.item, name, depth, times * count)
            start += period * count

    def _entries(self, region: Region | None, prefix: str) -> Iterator[_Entry]:
        """A `Sequential` has no row of its own, and the ReLU of a CNN or FC is part of that row."""
        for item in self._contents[region]:
            name = prefix + item.attribute if item.attribute else ""
            if isinstance(item, Node):
                # The name of an equation is no part of a path.
                name = item.attribute if isinstance(item.layer, Folded) else name
                if self._unfold or not (item.implied and item.kind == "ReLU"):
                    yield _Entry(name, item)
            elif item.kind == "sequence":
                yield from self._entries(item, f"{name}.")
            elif item.kind == "block" and not item.attribute:
                yield from self._entries(item, prefix)
            else:
                yield _Entry(name, item)

    def _costs(self, item: Node | Region) -> tuple[int, int]:
        nodes = list(self._outline.nodes(item))
        return sum(n.params or 0 for n in nodes), sum(n.macs or 0 for n in nodes)

    def _item_rows(
        self, item: Node | Region, name: str, depth: int, times: int
    ) -> Iterator[Row]:
        if isinstance(item, Node):
            row = self._layer_row(item, name, depth, times)
            yield from self._mixture_rows(item, row) if item.expert else [row]
            return
        outputs = [self._graph.region_outputs[item][""]]
        row = Row(
            depth,
            name,
            item.title,
            item.arguments,
            outputs,
            None,
            None,
            times,
            span=item.span,
        )
        if self._opens(item):
            yield row
            prefix = f"{name}." if self._unfold and name else ""
            yield from self.rows(item, prefix, depth + 1, times)
        else:
            params, macs = self._costs(item)
            yield row._replace(params=params * times, macs=macs * times)

    def _layer_row(self, node: Node, name: str, depth: int, times: int) -> Row:
        params, macs = self._costs(node)
        shows_arithmetic = self._unfold and node.weights and node.is_first_run
        return Row(
            depth,
            name,
            node.kind if self._unfold or node.implied else node.written,
            "implied"
            if node.implied and node.kind == "Flatten"
            else node.layer.arguments(),
            node.outputs,
            params * times,
            macs * times,
            times,
            node.ask(node.layer.arithmetic) if shows_arithmetic else "",
            node.span,
        )

    def _mixture_rows(self, node: Node, whole: Row) -> Iterator[Row]:
        """The rows of a mixture: its gate, and one expert for all.

        All have parameters, but only the chosen have MACs.
        """
        layer, x, depth = node.layer, node.x, whole.depth + 1
        assert isinstance(layer, MoE) and node.expert
        yield whole._replace(params=None, macs=None, arithmetic="")

        prefix = f"{whole.name}." if self._unfold else ""
        owned = whole.times if node.params else 0
        runs = whole.times * x.positions * x.copies
        gate = x.features * layer.experts
        yield Row(
            depth,
            f"{prefix}gate",
            "Linear",
            f"{layer.experts}, bias=false",
            [Value(x.resized(layer.experts))],
            owned * gate,
            runs * gate,
            whole.times,
            span=whole.span,
        )
        experts = _name_range("experts.0", f"experts.{layer.experts - 1}")
        for row in rows(node.expert, self._unfold):
            first, dot, rest = row.name.partition(".")
            is_path = first == "expert" and (self._unfold or not row.depth)
            yield row._replace(
                depth=depth + row.depth,
                name=prefix + experts + dot + rest if is_path else row.name,
                params=row.params and row.params * owned * layer.experts,
                macs=row.macs and row.macs * runs * layer.top_k,
                times=row.times * whole.times * layer.experts,
                arithmetic=row.arithmetic and f"{layer.experts}×({row.arithmetic})",
            )

    def _opens(self, region: Region) -> bool:
        """A block is opened where it first appears, and wherever it holds itself or a row of blocks."""
        if self._unfold or region.kind != "block":
            return self._unfold or region.kind != "reuse"
        first = region.definition not in self._opened
        self._opened.add(region.definition)
        return first or any(
            block.definition == region.definition
            or (block.parent is not None and block.parent.kind == "sequence")
            for block in self._blocks_in(region)
        )

    def _blocks_in(self, region: Region) -> Iterator[Region]:
        for item in self._contents[region]:
            if isinstance(item, Region):
                yield from [item] if item.kind == "block" else self._blocks_in(item)


def _signature(item: Node | Region) -> Hashable:
    """A key that is equal for the rounds of a repeat, as long as they get the same shapes."""
    if item.label or (isinstance(item, Region) and item.kind == "reuse"):
        return item
    if isinstance(item, Node):
        return item.layer, item.span, *(value.tensor for value in item.inputs)
    return item.parent, item.call, *(value.tensor for _, value in item.inputs)


def _name_range(first: str, last: str) -> str:
    """`layer1.1` and `layer1.2` give `layer1.1…2`."""
    if first == last:
        return first
    shared = shared_start([first, last]).rstrip("0123456789")
    return f"{first}…{last[len(shared) :]}"
