"""Shapes and text with their places. Whatever writes them out escapes every text."""

import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from archdsl.analysis.outline import Folded
from archdsl.diagnostics import NOWHERE, Source, Span
from archdsl.diagnostics.render import printable, width
from archdsl.layers import Layer, registry
from archdsl.templating import template

MARGIN = 20
INK, FAINT, ALARM = "#1f2933", "#52606d", "#c81e1e"
BLOCK_FILL, EQUATION_FILL, PLAIN_FILL = "#dcd6f7", "#fdf6e3", "#f0f2f5"
_FILLS = {
    "Convolutions": "#bcdcff",
    "Linear layers": "#c3ecc9",
    "Pools": "#ffd9b3",
    "Norms": "#fff3b0",
    "Activations": "#ffe0e6",
    "Resizing": "#b8ece6",
    "Tokens and positions": "#f3d1f4",
    "Attention": "#ffc4b8",
    "Recurrent layers": "#ffc4b8",
    "Mixtures": BLOCK_FILL,
    "Merges": "#ffffff",
}

Point = tuple[float, float]


def fill_of(layer: Layer) -> str:
    if isinstance(layer, Folded):
        return EQUATION_FILL
    for title, family in registry.FAMILIES.items():
        if type(layer) in family.LAYERS:
            return _FILLS.get(title, PLAIN_FILL)
    return PLAIN_FILL


def text_width(text: str, size: float) -> float:
    """Enough for any usual sans-serif font."""
    return 0.6 * size * width(text)


class Text(NamedTuple):
    x: float
    y: float
    text: str
    size: float = 11
    anchor: str = "middle"
    colour: str = INK
    bold: bool = False

    @property
    def bounds(self) -> "Box":
        across = text_width(self.text, self.size)
        left = self.x - {"start": 0, "middle": across / 2, "end": across}[self.anchor]
        return Box(left, self.y - 0.8 * self.size, across, self.size)


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str = "none"
    stroke: str = FAINT
    radius: float = 5
    span: Span = NOWHERE

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2


class Face(NamedTuple):
    points: list[Point]
    fill: str
    span: Span = NOWHERE


class Edge(NamedTuple):
    points: list[Point]
    """It runs straight between points in one row or column, and curves between any others."""
    arrow: bool = True
    sideways: bool = False
    """Whether its curves leave and arrive level, and not upright."""
    dashed: bool = False

    @property
    def steps(self) -> Iterator[list[Point]]:
        """After the first point: the end of each line, or a Bézier curve's two controls and end."""
        for (x, y), end in pairwise(self.points):
            across, down = (x + end[0]) / 2, (y + end[1]) / 2
            if x == end[0] or y == end[1]:
                yield [end]
            elif self.sideways:
                yield [(across, y), (across, end[1]), end]
            else:
                yield [(x, down), (end[0], down), end]

    @property
    def path(self) -> str:
        steps = [
            ("M", self.points[:1]),
            *(("C" if step[1:] else "L", step) for step in self.steps),
        ]
        return "".join(
            command + " ".join(f"{x:.1f} {y:.1f}" for x, y in points)
            for command, points in steps
        )


class Canvas:
    def __init__(self, title: str) -> None:
        self.title = printable(title)
        self.frames: list[Box] = []
        self.boxes: list[Box] = []
        self.faces: list[Face] = []
        self.edges: list[Edge] = []
        self.texts: list[Text] = []

    def write(self, text: Text) -> None:
        self.texts.append(text._replace(text=printable(text.text)))

    @property
    def size(self) -> Point:
        boxes = [*self.frames, *self.boxes, *(text.bounds for text in self.texts)]
        corners = [(box.x + box.width, box.y + box.height) for box in boxes] + [
            point for face in self.faces for point in face.points
        ]
        return max(x for x, _ in corners) + MARGIN, max(y for _, y in corners) + MARGIN

    def add_footnotes(self, faults: list[str]) -> None:
        across, y = self.size
        for fault in faults[:8]:
            for line in textwrap.wrap(f"Error: {fault}", max(int(across / 7.5), 50)):
                self.write(Text(MARGIN, y, line, 12, "start", ALARM))
                y += 16

    def svg(self, linked: Source | None = None) -> str:
        """Shapes that are written in `linked` say where, as `data-span`."""
        return (
            template("picture.svg.jinja").render(
                canvas=self, faint=FAINT, linked=linked
            )
            + "\n"
        )
