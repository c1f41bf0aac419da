"""The classic figure: feature maps as boxes scaled to their size, with kernel and stride between them."""

from collections.abc import Iterable
from itertools import groupby
from math import log2
from typing import NamedTuple

from archdsl.analysis.report import Report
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
_MOST_VOLUMES = 24


class _Volume(NamedTuple):
    tensor: Tensor
    fill: str
    how: list[str]
    """The lines above the arrow that leads to it."""


def draw(canvas: Canvas, report: Report) -> None:
    way = _longest_way(report.flat)
    volumes = _volumes(way, by_stage=False)
    volumes = volumes if len(volumes) <= _MOST_VOLUMES else _volumes(way, by_stage=True)
    largest = max(
        (max(each.tensor.spatial[-2:], default=1) for each in volumes), default=1
    )
    canvas.write(Text(MARGIN, MARGIN + 12, report.name, 14, "start", bold=True))
    x, middle = float(MARGIN), MARGIN + 30 + _ROW_HEIGHT / 2 - 20
    for volume in volumes[: 4 * _MOST_VOLUMES]:
        thick, tall, deep = _dimensions(volume.tensor, largest)
        gap = max([text_width(line, 10) + 10 for line in volume.how] or [0])
        room = max(thick + deep, text_width(str(volume.tensor), 11))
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
        canvas.write(
            Text(x + room / 2, middle + (tall + deep) / 2 + 16, str(volume.tensor), 11)
        )
        x += room
    if not report.complete:
        canvas.write(Text(x + 10, middle + 5, "→ ✗", 16, "start", ALARM, bold=True))


def _longest_way(graph: Graph) -> list[Value]:
    """The way from an input through the most layers whose sizes are known."""
    lengths = {source: 0 for source in graph.inputs if known(source.tensor)}

    def longest(values: Iterable[Value]) -> Value | None:
        reached = (value for value in values if value in lengths)
        return max(reached, key=lengths.__getitem__, default=None)

    for node in graph:
        if known(node.x, node.tensor) and (before := longest(node.inputs)):
            lengths[node.output] = lengths[before] + 1
    way, last = [], longest(lengths)
    while last:
        way.append(last)
        last = longest(last.producer.inputs if last.producer else ())
    return way[::-1]


def _volumes(way: list[Value], by_stage: bool) -> list[_Volume]:
    """One for each run of layers with one shape; `by_stage`, for each run with one spatial size."""
    volumes = [_Volume(source.tensor, PLAIN_FILL, []) for source in way[:1]]
    nodes = [value.producer for value in way if value.producer]
    shown = [
        node
        for node in nodes
        if node.macs or (node.x.shape != node.shape and node.kind != "Flatten")
    ]
    for _, run in groupby(
        shown,
        lambda node: node.tensor.spatial or node.shape if by_stage else node.shape,
    ):
        first, *others = run
        more = [f"+{len(others)} more"] if others else []
        volumes.append(
            _Volume(
                (first, *others)[-1].tensor,
                fill_of(first.layer),
                [first.kind, *_window(first), *more],
            )
        )
    return volumes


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
    if x.is_vector:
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
