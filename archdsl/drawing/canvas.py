"""Shapes and text with their places. The template escapes every text."""

import textwrap
from typing import NamedTuple

from archdsl.analysis.outline import Folded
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


class Face(NamedTuple):
    points: list[Point]
    fill: str


class Edge(NamedTuple):
    points: list[Point]
    """It runs straight between points in one row or column, and curves between any others."""
    arrow: bool = True

    @property
    def path(self) -> str:
        (x, y), *rest = self.points
        steps = [f"M{x:.1f} {y:.1f}"]
        for next_x, next_y in rest:
            middle = (y + next_y) / 2
            curve = (
                f"C{x:.1f} {middle:.1f} {next_x:.1f} {middle:.1f} "
                if x != next_x and y != next_y
                else "L"
            )
            steps.append(f"{curve}{next_x:.1f} {next_y:.1f}")
            x, y = next_x, next_y
        return "".join(steps)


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

    def svg(self) -> str:
        return template("picture.svg.jinja").render(canvas=self, faint=FAINT) + "\n"
