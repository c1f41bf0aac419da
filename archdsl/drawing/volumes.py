"""The classic figure: feature maps as boxes scaled to their size, with kernel and stride between them."""

from collections.abc import Iterable
from itertools import groupby, pairwise
from math import log2
from typing import NamedTuple

from archdsl.analysis.outline import Folded, Outline, origin, shortened, sizes_text
from archdsl.analysis.report import Report
from archdsl.analysis.size_trace import without_detours
from archdsl.drawing.canvas import (
    ALARM,
    FAINT,
    MARGIN,
    PLAIN_FILL,
    Canvas,
    Edge,
    Face,
    Text,
    fill_of,
    text_width,
)
from archdsl.graph import Graph, Node, Value
from archdsl.layers import Tensor
from archdsl.layers.arguments import per_axis
from archdsl.layers.convolution import Convolution
from archdsl.layers.pooling import Pool
from archdsl.layers.tensor import shape_text
from archdsl.symbols import known

_PAGE_WIDTH, _ROW_HEIGHT, _TALLEST = 1400, 250, 130
_MOST_VOLUMES, _LONGEST_EQUATION = 24, 28


class _Stop(NamedTuple):
    """A tensor on the way through the net, and the node that makes it."""

    tensor: Tensor
    node: Node | None


class _Volume(NamedTuple):
    tensor: Tensor
    fill: str
    how: list[str]
    """The lines above the arrow that leads to it."""


def draw(canvas: Canvas, report: Report) -> None:
    way = _longest_way(report.flat)
    volumes = _volumes(way, by_stage=False)
    if len(volumes) > _MOST_VOLUMES:
        main = without_detours([stop.tensor for stop in way])
        volumes = _volumes([way[at] for at in main], by_stage=True)
    largest = max(
        (max(each.tensor.spatial[-2:], default=1) for each in volumes), default=1
    )
    canvas.write(Text(MARGIN, MARGIN + 12, report.name, 14, "start", bold=True))
    x, middle = float(MARGIN), MARGIN + 30 + _ROW_HEIGHT / 2 - 20
    for volume in volumes[: 4 * _MOST_VOLUMES]:
        thick, tall, deep = _dimensions(volume.tensor, largest)
        sizes = sizes_text([volume.tensor])
        gap = max([text_width(line, 10) + 10 for line in volume.how] or [0])
        room = max(thick + deep, text_width(sizes, 11))
        if x + gap + room > _PAGE_WIDTH:
            x, middle = MARGIN, middle + _ROW_HEIGHT
        if volume.how:
            canvas.edges.append(Edge([(x + 4, middle), (x + gap - 4, middle)]))
        for above, line in enumerate(reversed(volume.how)):
            canvas.write(
                Text(x + gap / 2, middle - 7 - 12 * above, line, 10, colour=FAINT)
            )
        x += gap
        _cuboid(
            canvas,
            x + (room - thick - deep) / 2,
            middle - (tall - deep) / 2,
            (thick, tall, deep),
            volume.fill,
        )
        canvas.write(Text(x + room / 2, middle + (tall + deep) / 2 + 16, sizes, 11))
        x += room
    if not report.complete:
        canvas.write(Text(x + 10, middle + 5, "→ ✗", 16, "start", ALARM, bold=True))


def _longest_way(graph: Graph) -> list[_Stop]:
    """The way from an input through the most layers whose sizes are known."""
    lengths = {source: 0 for source in graph.inputs if known(source.tensor)}
    reached_by: dict[Value, tuple[Node, Value]] = {}

    def longest(values: Iterable[Value]) -> Value | None:
        reached = (value for value in map(origin, values) if value in lengths)
        return max(reached, key=lengths.__getitem__, default=None)

    for node in Outline(graph).nodes():
        if (before := longest(node.inputs)) and known(node.x, node.tensor):
            for value in node.outputs:
                lengths[value], reached_by[value] = lengths[before] + 1, (node, before)
    way, last = [], longest(lengths)
    while last:
        maker, before = reached_by.get(last, (None, None))
        way.append(_Stop(last.tensor, maker))
        last = before
    return way[::-1]


def _volumes(way: list[_Stop], by_stage: bool) -> list[_Volume]:
    """One for each run of layers with one shape; `by_stage`, for each run with one spatial size."""
    volumes = [_Volume(source.tensor, PLAIN_FILL, []) for source in way[:1]]
    shown = [
        (y, node)
        for (x, _), (y, node) in pairwise(way)
        if node and (node.macs or (x.shape != y.shape and node.kind != "Flatten"))
    ]
    for _, run in groupby(
        shown, lambda stop: (by_stage and stop[0].spatial) or stop[0].shape
    ):
        tensors, (first, *others) = zip(*run)
        more = [f"+{len(others)} more"] if others else []
        volumes.append(
            _Volume(
                tensors[-1],
                fill_of(first.layer),
                [_title(first), *_window(first), *more],
            )
        )
    return volumes


def _title(node: Node) -> str:
    if isinstance(node.layer, Folded):
        return shortened(node.layer.text, _LONGEST_EQUATION)
    return node.kind


def _window(node: Node) -> list[str]:
    if not isinstance(node.layer, Convolution | Pool):
        return []
    stride = node.layer.window(node.x).stride
    return [
        shape_text(per_axis(node.layer.k, node.x.rank)),
        f"stride {shape_text(dict.fromkeys(stride))}",
    ]


def _dimensions(x: Tensor, largest: int) -> tuple[float, float, float]:
    """Thickness for the features, then height and depth. Roots keep the smallest maps visible."""
    if not x.rank:
        return 10, min(10 * log2(x.features + 1), _TALLEST), 4
    height, width = (*x.spatial, 0)[:2] if x.rank == 1 else x.spatial[-2:]
    return (
        min(2 * x.features**0.5, 70),
        _TALLEST * (height / largest) ** 0.6,
        0.4 * _TALLEST * (width / largest) ** 0.6,
    )


def _cuboid(
    canvas: Canvas,
    x: float,
    y: float,
    dimensions: tuple[float, float, float],
    fill: str,
) -> None:
    thick, tall, deep = dimensions
    right, bottom = x + thick, y + tall
    back, far = right + deep, y - deep
    canvas.faces += [
        Face([(x, y), (right, y), (right, bottom), (x, bottom)], fill),
        Face([(x, y), (x + deep, far), (back, far), (right, y)], fill),
        Face([(right, y), (back, far), (back, bottom - deep), (right, bottom)], fill),
    ]
