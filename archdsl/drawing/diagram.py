"""The block diagram: the net, and beside it the inside of each block, once."""

from collections.abc import Hashable
from typing import NamedTuple

from archdsl import limits
from archdsl.analysis.outline import Outline
from archdsl.analysis.report import Report
from archdsl.diagnostics import UsageError
from archdsl.drawing.boxes import Panel, title_of
from archdsl.drawing.canvas import (
    ALARM,
    FAINT,
    INK,
    MARGIN,
    Box,
    Canvas,
    Edge,
    Point,
    Text,
    text_width,
)
from archdsl.drawing.folding import Bracket
from archdsl.drawing.layout import GAP, LINE, Cell, rows_of
from archdsl.drawing.symbol import Symbol
from archdsl.graph import Region

_PAGE_WIDTH, _PADDING, _HEADING = 1300, 14, 34
_BEND_ROOM, _ARROW_ROOM, _BRACKET = 24, 9, 17


def draw(canvas: Canvas, report: Report, depth: int, sideways: bool) -> None:
    # The net has a band to itself. Blocks fill further bands, each about as long.
    across = along = furthest = float(MARGIN)
    longest = 0.0
    for at, panel in enumerate(_panels(report, depth)):
        figure = _Figure(panel, sideways)
        breadth, length = figure.turned(*figure.size)
        if at and (along + length > longest or at == 1):
            across, along = furthest + GAP, MARGIN
        figure.draw(canvas, *figure.turned(across, along))
        furthest = max(furthest, across + breadth)
        longest = max(longest, along + length, min(furthest, _PAGE_WIDTH) * 0.7)
        along += length + GAP


def _panels(report: Report, depth: int) -> list[Panel]:
    totals = f" · {report.params:,} parameters" if report.complete else ""
    panels = [Panel(report.name + totals, Outline(report.flat), None, depth)]
    seen: set[Hashable] = set()
    for panel in panels:
        uses: dict[Hashable, list[tuple[Region, Outline]]] = {}
        for block, outline in panel.closed:
            kind = block.definition if block.kind == "block" else (block.call,)
            if kind not in seen:
                uses.setdefault(kind, []).append((block, outline))
        seen.update(uses)
        for blocks in uses.values():
            shown, outline = max(blocks, key=lambda use: _interest(*use))
            panels.append(Panel(title_of(shown), outline, shown, 0))
    if sum(len(panel.symbols) for panel in panels) > limits.BOXES:
        raise UsageError(
            f"the picture would have over {limits.BOXES:,} boxes; "
            "draw it at a lower --depth, or make blocks of its repeats"
        )
    return panels


def _interest(block: Region, outline: Outline) -> tuple[bool, int]:
    """The use with the most layers shows the optional ones; one with a fault shows the fault."""
    return block in outline.faulty, len(list(outline.nodes(block)))


class _Band(NamedTuple):
    """The room that a row takes along the flow."""

    bends: float
    arrows: float
    boxes: float
    labels: float


def _band(row: list[Cell], sideways: bool) -> _Band:
    ports = [port for cell in row for port in cell.ports()]
    bends = _BEND_ROOM * any(feeder.place != place for feeder, _, place in ports)
    names = [text_width(name, 9) if sideways else 9 for _, name, _ in ports if name]
    arrows = (_ARROW_ROOM + 5 * sideways) * bool(ports) + max(names, default=0)
    boxes = max(cell.size[1] for cell in row)
    if sideways:
        return _Band(
            bends, arrows, max(boxes, *(text_width(cell.label, 10) for cell in row)), 4
        )
    return _Band(bends, arrows, boxes, LINE * any(cell.label for cell in row) or 4)


class _Figure:
    """One panel, laid out."""

    def __init__(self, panel: Panel, sideways: bool) -> None:
        self._panel, self._sideways = panel, sideways
        self._rows = rows_of(panel, sideways)
        self._bands = [_band(row, sideways) for row in self._rows]
        cells = [cell for row in self._rows for cell in row]
        self._near = min(cell.place - cell.reach[0] for cell in cells)
        self._far = max(cell.place + cell.reach[1] for cell in cells)
        counts = (
            13 if sideways else text_width(f"×{each.times}", 13)
            for each in panel.repeats
        )
        breadth = (
            self._far - self._near + max((_BRACKET + x for x in counts), default=0)
        )
        self._width, height = self.turned(breadth, sum(map(sum, self._bands)))
        self.size = (
            max(self._width, text_width(panel.title, 13)) + 2 * _PADDING,
            _HEADING + height + _PADDING,
        )

    def turned(self, across: float, along: float) -> Point:
        """A point across and along the flow as x and y, or the reverse."""
        return (along, across) if self._sideways else (across, along)

    def draw(self, canvas: Canvas, left: float, top: float) -> None:
        canvas.frames.append(Box(left, top, *self.size, "#fbfcfd", "#cbd2d9", 8))
        canvas.write(
            Text(left + _PADDING, top + 21, self._panel.title, 13, "start", bold=True)
        )
        shift, start = self.turned(
            left + (self.size[0] - self._width) / 2, top + _HEADING
        )
        shift -= self._near
        extents: dict[Symbol, tuple[float, float]] = {}
        exits: dict[Cell, list[Point]] = {}
        for row, band in zip(self._rows, self._bands):
            straight = start + band.bends
            boxes, start = straight + band.arrows, start + sum(band)
            for cell in row:
                centre, (breadth, length) = cell.place + shift, cell.size
                entry = boxes + (band.boxes - length) / 2
                for feeder, name, place in cell.ports():
                    port = [(place + shift, straight), (place + shift, entry)]
                    self._line(canvas, [*exits[feeder], *port], arrow=not cell.is_lane)
                    if name:
                        self._name_port(
                            canvas, name, *self.turned(place + shift, boxes)
                        )
                exits[cell] = [(centre, entry + length), (centre, start)]
                if not cell.is_lane:
                    extents[cell.symbol] = entry, entry + length
                    box = Box(
                        *self.turned(centre - breadth / 2, entry),
                        *self.turned(breadth, length),
                    )
                    _draw_box(canvas, cell.symbol, box)
                    self._annotate(canvas, cell, box, boxes + band.boxes)
        for repeat in self._panel.repeats:
            ends = extents[repeat.first][0], extents[repeat.last][1]
            self._bracket(canvas, repeat, self._far + shift, *ends)

    def _line(self, canvas: Canvas, points: list[Point], arrow: bool) -> None:
        canvas.edges.append(
            Edge([self.turned(*each) for each in points], arrow, self._sideways)
        )

    def _name_port(self, canvas: Canvas, name: str, x: float, y: float) -> None:
        if self._sideways:
            canvas.write(Text(x - 7, y - 3, name, 9, "end", FAINT))
        else:
            canvas.write(Text(x + 4, y - 6, name, 9, "start", FAINT))

    def _annotate(self, canvas: Canvas, cell: Cell, box: Box, row_end: float) -> None:
        x, y = box.centre
        if self._sideways:
            label = Text(x, box.y + box.height + 12, cell.label, 10, colour=FAINT)
            count = Text(x, box.y - 4, cell.count, 13, bold=True)
        else:
            label = Text(x + 5, row_end + 12, cell.label, 10, "start", FAINT)
            count = Text(
                box.x + box.width + 5, y + 4.5, cell.count, 13, "start", bold=True
            )
        for text in (label, count):
            if text.text:
                canvas.write(text)

    def _bracket(
        self, canvas: Canvas, repeat: Bracket, side: float, first: float, last: float
    ) -> None:
        corners = [
            (side + 6, first),
            (side + 12, first),
            (side + 12, last),
            (side + 6, last),
        ]
        self._line(canvas, corners, arrow=False)
        x, y = self.turned(side + _BRACKET, (first + last) / 2)
        drop, anchor = (10, "middle") if self._sideways else (4.5, "start")
        canvas.write(Text(x, y + drop, f"×{repeat.times}", 13, anchor, bold=True))


def _draw_box(canvas: Canvas, symbol: Symbol, box: Box) -> None:
    is_round = symbol.is_operator or symbol.signature is None
    stroke, colour = (ALARM, ALARM) if symbol.faulty else (FAINT, INK)
    canvas.boxes.append(
        box._replace(
            fill=symbol.fill,
            stroke=stroke,
            radius=11 if is_round else 5,
            span=symbol.span,
        )
    )
    x, y = box.centre
    canvas.write(
        Text(
            x,
            y + (-2 if symbol.caption else 4),
            symbol.title,
            12,
            colour=colour,
            bold=symbol.faulty,
        )
    )
    if symbol.caption:
        canvas.write(Text(x, y + 11, symbol.caption, 10, colour=FAINT))
