"""What the figure of volumes shows: the tensors on a net's longest way, and the layers between them."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, pairwise
from math import prod
from typing import NamedTuple

from archdsl.analysis.outline import Folded, Outline, origin, shortened
from archdsl.analysis.size_trace import without_detours
from archdsl.diagnostics import NOWHERE, Span
from archdsl.drawing.canvas import PLAIN_FILL, fill_of
from archdsl.graph import Graph, Node, Value
from archdsl.layers import Tensor
from archdsl.layers.arguments import per_axis
from archdsl.layers.convolution import Convolution
from archdsl.layers.pooling import Pool
from archdsl.layers.tensor import shape_text
from archdsl.repeats import longest_run
from archdsl.symbols import known

_MOST_VOLUMES, _MOST_LINES = 18, 6
_LONGEST_EQUATION, _WIDEST_REPEAT = 28, 16


class Volume(NamedTuple):
    tensor: Tensor
    how: list[str]
    """The lines beside the arrow that leads to it."""
    fill: str = PLAIN_FILL
    span: Span = NOWHERE
    skip: int | None = None
    """The volume that a skip connection comes from."""


class Way:
    """The way from an input through the most layers whose sizes are known."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(Outline(graph).nodes())
        stops = _longest(graph, nodes)
        self._tensors = [value.tensor for value, _ in stops]
        self._makers = [node for _, node in stops]
        self._branch_points = _branch_points([value for value, _ in stops], nodes)

    def in_line(self) -> list[Volume]:
        """One for each run of layers with one shape, or if those are many, with one spatial size."""
        if not self._tensors:
            return []
        made = [
            at
            for at in self._trunk
            if (node := self._makers[at]) and node.kind != "Flatten"
        ]
        ends = [
            [*run][-1] for _, run in groupby(made, lambda at: self._tensors[at].shape)
        ]
        if len(ends) > _MOST_VOLUMES:
            ends = [stage[-1] for stage in self._stages() if stage[-1]]
        return self._volumes(ends)

    def as_u(self) -> list[Volume] | None:
        """The first and last map of each size. None unless a skip passes over smaller maps."""
        stages = self._stages()
        sizes = [
            self._tensors[stage[0]].positions * self._tensors[stage[0]].is_map
            for stage in stages
        ]
        starts, skips = {}, {}
        for at, stage in enumerate(stages):
            starts[at] = stage[0]
            before = next((i for i in reversed(range(at)) if sizes[i] >= sizes[at]), at)
            if (
                at - before > 1
                and sizes[before] == sizes[at]
                and min(sizes[before:at]) > 1
            ):
                first, last = stages[before][0], stages[before][-1]
                joins = (
                    i
                    for i in stage
                    if any(first <= x <= last for x in self._branch_points[i])
                )
                if (join := next(joins, None)) is not None:
                    starts[at], skips[join] = join, last
        if not skips:
            return None
        ends = sorted({*starts.values(), *(stage[-1] for stage in stages)} - {0})
        places = {end: at for at, end in enumerate([0, *ends])}
        return [
            volume._replace(skip=places[skips[end]]) if end in skips else volume
            for end, volume in zip(places, self._volumes(ends))
        ]

    @cached_property
    def _trunk(self) -> list[int]:
        """The places outside all branches. Those that a skip passes in a U are kept."""
        sizes = [x.positions if x.is_map else 0 for x in self._tensors]
        inside: set[int] = set()
        for end, starts in enumerate(self._branch_points):
            for start in starts:
                least = min(sizes[start], sizes[end])
                if not any(1 < size < least for size in sizes[start:end]):
                    inside.update(range(start + 1, end))
        return [at for at in range(len(sizes)) if at not in inside]

    def _stages(self) -> list[list[int]]:
        def size(at: int) -> object:
            return self._tensors[at].spatial or self._tensors[at].shape

        main = without_detours([self._tensors[at] for at in self._trunk])
        return [[*run] for _, run in groupby((self._trunk[at] for at in main), size)]

    def _volumes(self, ends: list[int]) -> list[Volume]:
        volumes = [Volume(self._tensors[0], [])]
        for start, end in pairwise([0, *ends]):
            run = [node for node in self._makers[start + 1 : end + 1] if node]
            run = [node for node in run if not node.implied] or run
            main = next(filter(_does_work, run), run[0])
            volumes.append(
                Volume(self._tensors[end], _lines(run), fill_of(main.layer), main.span)
            )
        return volumes


def _longest(graph: Graph, nodes: list[Node]) -> list[tuple[Value, Node | None]]:
    # The first input has a start, so that the way is an image's and not that of its time step.
    lengths = {
        x: len(nodes) * (x is graph.inputs[0]) for x in graph.inputs if known(x.tensor)
    }
    reached_by: dict[Value, tuple[Node, Value]] = {}

    def furthest(values: Iterable[Value]) -> Value | None:
        reached = (value for value in map(origin, values) if value in lengths)
        return max(reached, key=lengths.__getitem__, default=None)

    for node in nodes:
        if (before := furthest(node.inputs)) and known(node.x, node.tensor):
            for value in node.outputs:
                lengths[value], reached_by[value] = lengths[before] + 1, (node, before)
    way, last = [], furthest(lengths)
    while last:
        maker, before = reached_by.get(last, (None, None))
        way.append((last, maker))
        last = before
    return way[::-1]


def _branch_points(way: list[Value], nodes: list[Node]) -> list[list[int]]:
    """For each place on the way, the places at which the inputs of its layer left the way."""
    places = {value: at for at, value in enumerate(way)}
    left_at = dict(places)
    points: list[list[int]] = [[] for _ in way]
    for node in nodes:
        found = [
            left_at[value] for value in map(origin, node.inputs) if value in left_at
        ]
        for value in node.outputs:
            if value in places:
                points[places[value]] = found
            elif found:
                left_at[value] = max(found)
    return points


def _does_work(node: Node) -> bool:
    return bool(node.macs) or prod(node.x.shape) != prod(node.tensor.shape)


def _lines(run: list[Node]) -> list[str]:
    """Each layer in order, or if those are many, how many there are of each kind."""
    lines = list(_in_order([tuple(_description(node)) for node in run]))
    if len(lines) <= _MOST_LINES:
        return lines
    kinds = Counter(map(_name, [*filter(_does_work, run)] or run))
    return [_times(count, kind) for kind, count in kinds.items()]


def _in_order(layers: list[tuple[str, ...]]) -> Iterator[str]:
    start = 0
    while start < len(layers):
        period, count = longest_run(layers, start)
        lines = [line for layer in layers[start : start + period] for line in layer]
        if count > 1 and lines[1:]:
            words = ", ".join(line.replace(" ", "\xa0") for line in lines)
            lines = textwrap.wrap(
                f"{count} × ({words})", _WIDEST_REPEAT, break_long_words=False
            )
            yield from (line.replace("\xa0", " ") for line in lines)
        else:
            yield from [_times(count, lines[0]), *lines[1:]]
        start += period * count


def _times(count: int, text: str) -> str:
    return f"{count} × {text}" if count > 1 else text


def _name(node: Node) -> str:
    return node.kind if isinstance(node.layer, Folded) else node.written or node.kind


def _description(node: Node) -> Iterator[str]:
    layer = node.layer
    if isinstance(layer, Convolution | Pool):
        yield f"{_name(node)} {shape_text(per_axis(layer.k, node.x.rank))}"
        if max(stride := layer.window(node.x).stride) > 1:
            yield f"stride {shape_text(dict.fromkeys(stride))}"
    else:
        yield (
            shortened(layer.text, _LONGEST_EQUATION)
            if isinstance(layer, Folded)
            else _name(node)
        )
