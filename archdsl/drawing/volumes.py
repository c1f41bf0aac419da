"""The classic figure: feature maps as boxes scaled to their size, with the layers between them."""

from itertools import accumulate, groupby, pairwise
from math import ceil, log2
from typing import NamedTuple

from archdsl import limits
from archdsl.analysis.outline import sizes_text
from archdsl.analysis.report import Report
from archdsl.diagnostics import UsageError
from archdsl.drawing.canvas import (
    ALARM,
    FAINT,
    MARGIN,
    Canvas,
    Edge,
    Face,
    Point,
    Text,
    text_width,
)
from archdsl.drawing.stages import Volume, Way

_PAGE_WIDTH, _TOP, _LINE, _CAPTION = 1600, MARGIN + 30, 12, 22
_TALLEST, _TALLEST_IN_A_U = 130, 90


class _Solid(NamedTuple):
    """A volume at its size on the page."""

    volume: Volume
    thick: float
    tall: float
    deep: float

    @property
    def caption(self) -> str:
        return sizes_text([self.volume.tensor])

    @property
    def half_width(self) -> float:
        return max(self.thick + self.deep, text_width(self.caption, 11)) / 2

    @property
    def half_height(self) -> float:
        return (self.tall + self.deep) / 2

    @property
    def label_size(self) -> Point:
        how = self.volume.how
        return max((text_width(line, 10) + 14 for line in how), default=0), _LINE * len(
            how
        ) + 7

    def draw(self, canvas: Canvas, centre: float, middle: float) -> None:
        left, bottom = centre - (self.thick + self.deep) / 2, middle + self.half_height
        right, top = left + self.thick, bottom - self.tall
        back, far = right + self.deep, top - self.deep
        faces = (
            [(left, top), (right, top), (right, bottom), (left, bottom)],
            [(left, top), (left + self.deep, far), (back, far), (right, top)],
            [(right, top), (back, far), (back, bottom - self.deep), (right, bottom)],
        )
        canvas.faces += (
            Face(face, self.volume.fill, self.volume.span) for face in faces
        )
        canvas.write(Text(centre, bottom + 16, self.caption, 11))

    def draw_arrow(
        self, canvas: Canvas, left: float, right: float, middle: float
    ) -> None:
        """The level arrow that leads to it, under its layers."""
        canvas.edges.append(Edge([(left + 4, middle), (right - 4, middle)]))
        for above, line in enumerate(reversed(self.volume.how)):
            canvas.write(
                Text(
                    (left + right) / 2,
                    middle - 7 - _LINE * above,
                    line,
                    10,
                    colour=FAINT,
                )
            )


def draw(canvas: Canvas, report: Report) -> None:
    canvas.write(Text(MARGIN, MARGIN + 12, report.name, 14, "start", bold=True))
    way = Way(report.flat)
    bent = way.as_u()
    volumes = bent or way.in_line()
    if len(volumes) > limits.BOXES:
        raise UsageError(
            f"the picture would have over {limits.BOXES:,} volumes; draw its blocks instead"
        )
    solids = _solids(volumes, _TALLEST_IN_A_U if bent else _TALLEST)
    x, y = _draw_u(canvas, solids) if bent else _draw_rows(canvas, solids)
    if not report.complete:
        canvas.write(Text(x + 10, y + 5, "→ error", 12, "start", ALARM, bold=True))


def _solids(volumes: list[Volume], tallest: float) -> list[_Solid]:
    """Thickness stands for the features. Roots keep the smallest maps visible."""
    largest = max(
        (max(each.tensor.spatial[-2:], default=1) for each in volumes), default=1
    )
    solids = []
    for volume in volumes:
        x = volume.tensor
        if not x.rank:
            solids.append(
                _Solid(volume, 10, min(10 * log2(x.features + 1), tallest), 4)
            )
            continue
        sizes = (*x.spatial, 0) if x.rank == 1 else x.spatial[-2:]
        tall, wide = (tallest * (size / largest) ** 0.6 for size in sizes)
        solids.append(_Solid(volume, min(2 * x.features**0.5, 70), tall, 0.4 * wide))
    return solids


def _draw_rows(canvas: Canvas, solids: list[_Solid]) -> Point:
    """Draws the solids in rows, and returns where the last one ends."""
    rooms = [solid.label_size[0] + 2 * solid.half_width for solid in solids]
    # Equal rows, so that the last is not left with one volume.
    row_width = sum(rooms) / (ceil(sum(rooms) / _PAGE_WIDTH) or 1)
    placed = groupby(
        zip(solids, accumulate(rooms, initial=0)), lambda each: each[1] // row_width
    )
    rows = [[solid for solid, _ in row] for _, row in placed]
    x, top, middle = map(float, (MARGIN, _TOP, _TOP))
    for row in rows:
        x, middle = (
            MARGIN,
            top + max(max(each.half_height, each.label_size[1]) for each in row),
        )
        for solid in row:
            if gap := solid.label_size[0]:
                solid.draw_arrow(canvas, x, x + gap, middle)
            solid.draw(canvas, x + gap + solid.half_width, middle)
            x += gap + 2 * solid.half_width
        top = middle + max(each.half_height for each in row) + _CAPTION + MARGIN
    return x, middle


def _cells(solids: list[_Solid]) -> list[tuple[int, int]]:
    """The column and row of each. A map has the row of its size, and a change of size keeps the column."""
    tensors = [solid.volume.tensor for solid in solids]
    sizes = sorted({x.positions for x in tensors if x.is_map}, reverse=True)
    cells: list[tuple[int, int]] = []
    column, row, heading = -1, 0, 0
    for x in tensors:
        level = sizes.index(x.positions) if x.is_map else row
        column += not cells or level == row or heading * (level - row) < 0
        row, heading = level, (level - row) * bool(cells)
        cells.append((column, row))
    return cells


def _draw_u(canvas: Canvas, solids: list[_Solid]) -> Point:
    """Draws the solids as a U, and returns where the last one ends."""
    cells = _cells(solids)
    columns, rows = (max(each) + 1 for each in zip(*cells))
    half_widths, gaps = [0.0] * columns, [0.0] * (columns + 1)
    half_heights, drops = [0.0] * rows, [0.0] * rows
    for solid, (column, row), (_, before) in zip(solids, cells, [cells[0], *cells]):
        across, down = solid.label_size
        half_widths[column] = max(half_widths[column], solid.half_width)
        half_heights[row] = max(
            half_heights[row], solid.half_height, down * (row == before)
        )
        if row == before:
            gaps[column] = max(gaps[column], across)
        else:
            gaps[column + 1] = max(gaps[column + 1], across - 2 * solid.half_width)
            drops[min(row, before)] = max(drops[min(row, before)], down + _LINE)
    steps = (sum(pair) + gap for pair, gap in zip(pairwise(half_widths), gaps[1:]))
    xs = list(accumulate(steps, initial=MARGIN + half_widths[0]))
    steps = (
        sum(pair) + _CAPTION + drop for pair, drop in zip(pairwise(half_heights), drops)
    )
    ys = list(accumulate(steps, initial=_TOP + half_heights[0]))

    for at, (solid, (column, row)) in enumerate(zip(solids, cells)):
        x, y = xs[column], ys[row]
        solid.draw(canvas, x, y)
        if (skip := solid.volume.skip) is not None:
            start = xs[cells[skip][0]] + solids[skip].half_width + 4
            canvas.edges.append(
                Edge([(start, y), (x - solid.half_width - 4, y)], dashed=True)
            )
        if not at:
            continue
        last, (last_column, last_row) = solids[at - 1], cells[at - 1]
        if last_row == row:
            solid.draw_arrow(
                canvas, xs[last_column] + last.half_width, x - solid.half_width, y
            )
            continue
        if last_row < row:
            start, end = (
                ys[last_row] + last.half_height + _CAPTION,
                y - solid.half_height - 4,
            )
        else:
            start, end = (
                ys[last_row] - last.half_height - 4,
                y + solid.half_height + _CAPTION,
            )
        canvas.edges.append(Edge([(xs[last_column], start), (x, end)]))
        upper = min(row, last_row)
        first = ys[upper] + half_heights[upper] + _CAPTION + _LINE + 4
        for below, line in enumerate(solid.volume.how):
            canvas.write(Text(x + 7, first + _LINE * below, line, 10, "start", FAINT))
    return x + solid.half_width, y
