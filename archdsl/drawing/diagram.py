"""The block diagram: the net, and beside it the inside of each block, once.

Boxes stand in rows by their distance from the input. An edge that passes a row gets a lane of
its own there, and bends only between rows, so it never crosses a box or a label.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import field
from itertools import accumulate, pairwise

from archdsl import limits
from archdsl.analysis.outline import Outline
from archdsl.analysis.report import Report
from archdsl.diagnostics import UsageError
from archdsl.drawing.boxes import Panel, title_of
from archdsl.drawing.canvas import (
    ALARM,
    EQUATION_FILL,
    FAINT,
    INK,
    MARGIN,
    Box,
    Canvas,
    Edge,
    Text,
    text_width,
)
from archdsl.drawing.symbol import Symbol
from archdsl.graph import Region
from archdsl.layers import Layout
from archdsl.records import record

_PAGE_WIDTH, _MOST_LANES = 1300, 4
_PADDING, _GAP, _HEADING = 14, 18, 34
_LABEL_ROOM, _BEND_ROOM, _ARROW_ROOM, _BRACKET = 15, 24, 9, 17


@record
class _Slot:
    """A box, or a lane for one tensor, in a row."""

    symbol: Symbol
    is_lane: bool
    above: list["_Slot"] = field(default_factory=list)
    x: float = 0
    is_aside: bool = False
    """Whether it leaves the main column to its neighbours."""

    def take(self, source: "_Slot") -> None:
        if source not in self.above:
            self.above.append(source)

    @property
    def size(self) -> tuple[float, float]:
        symbol = self.symbol
        if self.is_lane or symbol.is_operator:
            return (0, 0) if self.is_lane else (22, 22)
        return max(
            text_width(symbol.title, 12), text_width(symbol.caption, 10), 40
        ) + 16, 36 if symbol.caption else 24

    @property
    def label(self) -> str:
        """The shape, where it has changed."""
        symbol, text = self.symbol, self.symbol.sizes
        same = symbol.sources and all(each.sizes == text for each in symbol.sources)
        is_known = symbol.tensor.layout is not Layout.UNKNOWN
        return text if is_known and not (self.is_lane or same) else ""

    @property
    def reach(self) -> tuple[float, float]:
        """How far it extends to the left and to the right of its centre."""
        half = self.size[0] / 2
        count = (
            0
            if self.is_lane or self.symbol.times == 1
            else text_width(f"×{self.symbol.times}", 13) + 6
        )
        return half, max(half + count, text_width(self.label, 10) + 6)


def draw(canvas: Canvas, report: Report, depth: int) -> None:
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

    # The net has a column to itself. Blocks fill further columns, each about as tall.
    x = y = right = float(MARGIN)
    bottom = 0.0
    for panel in panels:
        rows = _rows(panel)
        across, down = _extent(rows, panel)
        if panel is not panels[0] and (y + down > bottom or panel is panels[1]):
            x, y = right + _GAP, MARGIN
        _draw_panel(
            canvas, panel, rows, Box(x, y, across, down, "#fbfcfd", "#cbd2d9", 8)
        )
        right, bottom = (
            max(right, x + across),
            max(bottom, y + down, min(right, _PAGE_WIDTH) * 0.7),
        )
        y += down + _GAP


def _interest(block: Region, outline: Outline) -> tuple[bool, int]:
    """The use with the most layers shows the optional ones; one with a fault shows the fault."""
    return block in outline.faulty, len(list(outline.nodes(block)))


def _rows(panel: Panel) -> list[list[_Slot]]:
    levels: dict[Symbol, int] = {}
    for symbol in panel.symbols:
        levels[symbol] = max((levels[each] + 1 for each in symbol.sources), default=0)
    _lower_constants(panel, levels)
    rows: list[list[_Slot]] = [[] for _ in range(max(levels.values()) + 1)]
    bundled = _bundled(panel)
    boxes: dict[Symbol, _Slot] = {}
    lanes: dict[tuple[Symbol, bool, int], _Slot] = {}
    for symbol in panel.symbols:
        slot = boxes[symbol] = _Slot(symbol, is_lane=False, is_aside=symbol in bundled)
        for source in dict.fromkeys(symbol.sources):
            above = boxes[source]
            for level in range(levels[source] + 1, levels[symbol]):
                key = (
                    (symbol, True, level)
                    if source in bundled
                    else (source, False, level)
                )
                if key not in lanes:
                    lanes[key] = _Slot(source, is_lane=True)
                    rows[level].append(lanes[key])
                lanes[key].take(above)
                above = lanes[key]
            slot.take(above)
        rows[levels[symbol]].append(slot)

    for row in rows:
        _place(row)
    _straighten(rows)
    return rows


def _bundled(panel: Panel) -> set[Symbol]:
    """Where an equation alone gathers many tensors, as from the rounds of a repeat, they share a lane."""
    users = Counter(source for symbol in panel.symbols for source in symbol.sources)
    gathered = (
        [source for source in symbol.sources if users[source] == 1]
        for symbol in panel.symbols
        if symbol.fill == EQUATION_FILL
    )
    return {source for each in gathered if len(each) > _MOST_LANES for source in each}


def _lower_constants(panel: Panel, levels: dict[Symbol, int]) -> None:
    """Move what depends on no input, such as a `Param`, down to just above its first use."""
    fed = set(panel.inputs)
    for symbol in panel.symbols:
        if not fed.isdisjoint(symbol.sources):
            fed.add(symbol)
    first_use: dict[Symbol, int] = {}
    for symbol in reversed(panel.symbols):
        if symbol not in fed and symbol in first_use:
            levels[symbol] = first_use[symbol] - 1
        for source in symbol.sources:
            first_use[source] = min(
                first_use.get(source, levels[symbol]), levels[symbol]
            )


def _place(row: list[_Slot]) -> None:
    """Put each slot below the leftmost one that feeds it, or as near as there is room."""
    rightmost = max((above.x for slot in row for above in slot.above), default=0)
    for slot in row:
        slot.x = min((above.x for above in slot.above), default=rightmost)
    row.sort(key=lambda slot: (slot.x, not slot.above, slot.is_lane, slot.is_aside))
    _spread(row)


def _spread(row: list[_Slot]) -> None:
    """Move slots to the right until none overlaps its neighbour."""
    for before, slot in pairwise(row):
        slot.x = max(slot.x, before.x + before.reach[1] + _GAP + slot.reach[0])


def _straighten(rows: list[list[_Slot]]) -> None:
    """Line up each unbranched run of slots with the one among them that is furthest right."""
    for _ in range(len(rows)):
        moved = False
        for row, below in zip(reversed(rows[:-1]), reversed(rows[1:])):
            for slot in row:
                followers = [each for each in below if slot in each.above]
                if (
                    len(followers) == 1
                    and followers[0].above == [slot]
                    and followers[0].x > slot.x
                    and slot.above
                ):
                    slot.x, moved = followers[0].x, True
        for row in rows:
            for slot in row:
                if len(slot.above) == 1:
                    slot.x = max(slot.x, slot.above[0].x)
            _spread(row)
        if not moved:
            return


def _heights(rows: list[list[_Slot]]) -> list[tuple[float, float, float]]:
    """For each row, the room for its boxes, for their labels, and for the edges to the next row."""
    return [
        (
            max(slot.size[1] for slot in row),
            _LABEL_ROOM * any(slot.label for slot in row) or 4,
            _ARROW_ROOM
            + _BEND_ROOM
            * any(slot.x != above.x for slot in below for above in slot.above),
        )
        for row, below in zip(rows, [*rows[1:], []])
    ]


def _sides(rows: list[list[_Slot]]) -> tuple[float, float]:
    slots = [slot for row in rows for slot in row]
    return min(slot.x - slot.reach[0] for slot in slots), max(
        slot.x + slot.reach[1] for slot in slots
    )


def _bracket_room(panel: Panel) -> float:
    return max(
        (_BRACKET + text_width(f"×{each.times}", 13) for each in panel.repeats),
        default=0,
    )


def _extent(rows: list[list[_Slot]], panel: Panel) -> tuple[float, float]:
    left, right = _sides(rows)
    return max(
        right - left + _bracket_room(panel), text_width(panel.title, 13)
    ) + 2 * _PADDING, _HEADING + sum(map(sum, _heights(rows))) + 4


def _draw_panel(
    canvas: Canvas, panel: Panel, rows: list[list[_Slot]], frame: Box
) -> None:
    canvas.frames.append(frame)
    canvas.write(
        Text(frame.x + _PADDING, frame.y + 21, panel.title, 13, "start", bold=True)
    )
    left, right = _sides(rows)
    shift = frame.x + (frame.width - right - left - _bracket_room(panel)) / 2
    heights = _heights(rows)
    boxes: dict[Symbol, Box] = {}
    ends: dict[_Slot, list[tuple[float, float]]] = {}
    for row, top, (tallest, labels, _) in zip(
        rows, accumulate(map(sum, heights), initial=frame.y + _HEADING), heights
    ):
        for slot in row:
            x, (across, down) = slot.x + shift, slot.size
            y = top + (tallest - down) / 2
            for above in slot.above:
                canvas.edges.append(
                    Edge(
                        [*ends[above], (x, top - _ARROW_ROOM), (x, y)],
                        arrow=not slot.is_lane,
                    )
                )
            ends[slot] = [(x, y + down), (x, top + tallest + labels)]
            if not slot.is_lane:
                boxes[slot.symbol] = Box(x - across / 2, y, across, down)
                _draw_box(canvas, slot.symbol, boxes[slot.symbol])
            if slot.label:
                canvas.write(
                    Text(x + 5, top + tallest + 12, slot.label, 10, "start", FAINT)
                )

    for first, last, times in panel.repeats:
        x, top, bottom = (
            right + shift,
            boxes[first].y,
            boxes[last].y + boxes[last].height,
        )
        corners = [(x + 6, top), (x + 12, top), (x + 12, bottom), (x + 6, bottom)]
        canvas.edges.append(Edge(corners, arrow=False))
        _write_count(canvas, x + _BRACKET, (top + bottom) / 2, times)


def _write_count(canvas: Canvas, left: float, middle: float, times: int) -> None:
    canvas.write(Text(left, middle + 4.5, f"×{times}", 13, "start", bold=True))


def _draw_box(canvas: Canvas, symbol: Symbol, box: Box) -> None:
    is_round = symbol.is_operator or symbol.signature is None
    canvas.boxes.append(
        box._replace(
            fill=symbol.fill,
            stroke=ALARM if symbol.faulty else FAINT,
            radius=11 if is_round else 5,
        )
    )
    centre = box.x + box.width / 2
    canvas.write(
        Text(
            centre,
            box.y + (15.5 if symbol.is_operator else 16),
            symbol.title,
            12,
            colour=ALARM if symbol.faulty else INK,
            bold=symbol.faulty,
        )
    )
    if symbol.caption:
        canvas.write(Text(centre, box.y + 29, symbol.caption, 10, colour=FAINT))
    if symbol.times > 1:
        _write_count(
            canvas, box.x + box.width + 5, box.y + box.height / 2, symbol.times
        )
