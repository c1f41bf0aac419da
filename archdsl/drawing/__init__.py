"""Pictures of a checked net, as SVG or TikZ."""

from typing import Literal, get_args

from archdsl import limits
from archdsl.analysis.report import Report
from archdsl.diagnostics import SpecError, UsageError
from archdsl.drawing import diagram, volumes
from archdsl.drawing.canvas import Canvas

Style = Literal["blocks", "volumes"]
Direction = Literal["down", "right"]


@limits.deep
def picture(
    report: Report,
    style: Style = "blocks",
    depth: int = 0,
    direction: Direction = "down",
) -> Canvas:
    """A faulty net is drawn as far as it goes. Raises `SpecError` if there is no net."""
    if style not in get_args(Style):
        raise UsageError(f'style must be "blocks" or "volumes", not {style!r}')
    if direction not in get_args(Direction):
        raise UsageError(f'direction must be "down" or "right", not {direction!r}')
    if report.circuit is None:
        raise SpecError(report.errors)
    canvas = Canvas(report.name)
    if style == "volumes":
        volumes.draw(canvas, report)
    else:
        diagram.draw(canvas, report, depth, sideways=direction == "right")
    canvas.add_footnotes([error.message for error in report.errors])
    return canvas
