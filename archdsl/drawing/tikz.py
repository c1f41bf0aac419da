"""A picture as TikZ, to `\\input` in a paper. It needs no library of TikZ's."""

from archdsl.analysis.formats import latex_text
from archdsl.drawing.canvas import FAINT, Box, Canvas, Edge, Face, Point, Text

_POINTS_PER_PIXEL = 0.75
_ANCHORS = {"start": "base west", "middle": "base", "end": "base east"}


def tikz(canvas: Canvas) -> str:
    commands = [
        *map(_box, canvas.frames + canvas.boxes),
        *map(_face, canvas.faces),
        *map(_edge, canvas.edges),
        *map(_text, canvas.texts),
    ]
    unit = f"{_POINTS_PER_PIXEL}pt"
    options = f"x={unit}, y=-{unit}, >=stealth, inner sep=0, line join=round, draw={_colour(FAINT)}"
    body = "".join(f"  {command};\n" for command in commands)
    return f"\\begin{{tikzpicture}}[{options}]\n{body}\\end{{tikzpicture}}\n"


def _colour(code: str) -> str:
    red, green, blue = bytes.fromhex(code.removeprefix("#"))
    return f"{{rgb,255:red,{red};green,{green};blue,{blue}}}"


def _at(point: Point) -> str:
    return f"({point[0]:.1f},{point[1]:.1f})"


def _box(box: Box) -> str:
    corners = f"{_at((box.x, box.y))} rectangle {_at((box.x + box.width, box.y + box.height))}"
    colours = f"draw={_colour(box.stroke)}, fill={_colour(box.fill)}"
    return rf"\draw[{colours}, rounded corners={box.radius * _POINTS_PER_PIXEL}pt] {corners}"


def _face(face: Face) -> str:
    return rf"\draw[fill={_colour(face.fill)}] {' -- '.join(map(_at, face.points))} -- cycle"


def _edge(edge: Edge) -> str:
    options = ", ".join(["->"] * edge.arrow + ["dashed"] * edge.dashed)
    steps = "".join(
        (" .. controls {} and {} .. {}" if step[1:] else " -- {}").format(
            *map(_at, step)
        )
        for step in edge.steps
    )
    return rf"\draw[{options}] {_at(edge.points[0])}{steps}"


def _text(text: Text) -> str:
    size = text.size * _POINTS_PER_PIXEL
    font = rf"\fontsize{{{size}}}{{{size}}}\sffamily" + r"\bfseries" * text.bold
    options = (
        f"anchor={_ANCHORS[text.anchor]}, text={_colour(text.colour)}, font={font}"
    )
    return rf"\node[{options}] at {_at((text.x, text.y))} {{{latex_text(text.text)}}}"
