"""Where the boxes of one panel stand.

They stand in rows by their distance from the input. An edge that passes a row gets a lane of its own
there, and bends only between rows, so it never crosses a box or a label. Lengths are measured along
the flow or across it, so one layout serves both directions.
"""

from collections import Counter
from dataclasses import field
from itertools import accumulate, pairwise

from archdsl.drawing.boxes import Panel
from archdsl.drawing.canvas import EQUATION_FILL, text_width
from archdsl.drawing.symbol import Symbol
from archdsl.layers import Layout
from archdsl.records import record
from archdsl.symbols import known

GAP, LINE = 18, 15
_MOST_LANES, _PORT = 4, 13


@record
class Cell:
    """A box, or a lane for one tensor, in a row."""

    symbol: Symbol
    is_lane: bool
    sideways: bool
    feeders: dict["Cell", str] = field(default_factory=dict)
    """Each with the name of the input that it feeds, if that has one."""
    place: float = 0
    """Of its centre, across the flow."""
    is_aside: bool = False
    """Whether it leaves the main line to its neighbours."""

    @property
    def has_ports(self) -> bool:
        """Whether each feeder has an arrow of its own."""
        is_box = not (self.is_lane or self.symbol.is_operator)
        return is_box and 1 < len(self.feeders) <= _MOST_LANES + 2

    def ports(self) -> list[tuple["Cell", str, float]]:
        """Each feeder, its input's name, and the place where its edge arrives."""
        if not self.has_ports:
            return [(feeder, "", self.place) for feeder in self.feeders]
        feeders = sorted(self.feeders, key=lambda feeder: feeder.place)
        names = [self.feeders[feeder] for feeder in feeders]
        places = accumulate(map(self._port_room, names), initial=self.place)
        return list(zip(feeders, names, places))

    def _port_room(self, name: str) -> float:
        return _PORT if self.sideways or not name else text_width(name, 9) + 9

    @property
    def _port_rooms(self) -> list[float]:
        names = self.feeders.values() if self.has_ports else [""]
        return sorted(map(self._port_room, names))

    @property
    def size(self) -> tuple[float, float]:
        """Across the flow, and along it."""
        symbol = self.symbol
        if self.is_lane or symbol.is_operator:
            return (0, 0) if self.is_lane else (22, 22)
        width = (
            max(text_width(symbol.title, 12), text_width(symbol.caption, 10), 40) + 16
        )
        height = 36 if symbol.caption else 24
        across, along = (height, width) if self.sideways else (width, height)
        return max(across, 2 * sum(self._port_rooms[1:]) + 16), along

    @property
    def label(self) -> str:
        """The shape, where it has changed."""
        symbol, text = self.symbol, self.symbol.sizes
        same = symbol.sources and all(each.sizes == text for each in symbol.sources)
        is_known = symbol.tensor.layout is not Layout.UNKNOWN
        return text if is_known and not (self.is_lane or same) else ""

    @property
    def count(self) -> str:
        return "" if self.is_lane or self.symbol.times == 1 else f"×{self.symbol.times}"

    @property
    def reach(self) -> tuple[float, float]:
        """How far it extends to either side of its centre, with its texts."""
        half = self.size[0] / 2
        if self.sideways:
            return half + LINE * bool(self.count), half + LINE * bool(self.label)
        count = text_width(self.count, 13) + 6 * bool(self.count)
        ports = sum(self._port_rooms) * self.has_ports
        return half, max(half + count, text_width(self.label, 10) + 6, ports)

    @property
    def descends(self) -> bool:
        """Whether it makes a feature map smaller. It then steps aside for a skip, which draws a U."""
        if self.is_lane or len(self.symbol.sources) != 1:
            return False
        x, y = self.symbol.sources[0].tensor, self.symbol.tensor
        return known(x, y) and x.is_map and y.is_map and 1 < y.positions < x.positions


Rows = list[list[Cell]]


def rows_of(panel: Panel, sideways: bool) -> Rows:
    levels: dict[Symbol, int] = {}
    for symbol in panel.symbols:
        levels[symbol] = max((levels[each] + 1 for each in symbol.sources), default=0)
    _lower_constants(panel, levels)
    rows: Rows = [[] for _ in range(max(levels.values()) + 1)]
    bundled = _bundled(panel)
    boxes: dict[Symbol, Cell] = {}
    lanes: dict[tuple[Symbol, bool, int], Cell] = {}
    for symbol in panel.symbols:
        cell = boxes[symbol] = Cell(symbol, False, sideways, is_aside=symbol in bundled)
        for at, source in enumerate(symbol.sources):
            feeder = boxes[source]
            for level in range(levels[source] + 1, levels[symbol]):
                key = (
                    (symbol, True, level)
                    if source in bundled
                    else (source, False, level)
                )
                if key not in lanes:
                    lanes[key] = Cell(source, True, sideways)
                    rows[level].append(lanes[key])
                lanes[key].feeders[feeder] = ""
                feeder = lanes[key]
            names = cell.feeders.get(feeder), symbol.roles.get(at)
            cell.feeders[feeder] = ", ".join(filter(None, names))
        rows[levels[symbol]].append(cell)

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


def _place(row: list[Cell]) -> None:
    """Put each cell in line with the first one that feeds it, or as near as there is room."""
    furthest = max((feeder.place for cell in row for feeder in cell.feeders), default=0)
    for cell in row:
        cell.place = min((feeder.place for feeder in cell.feeders), default=furthest)
    row.sort(
        key=lambda cell: (
            cell.place,
            not cell.feeders,
            cell.descends,
            cell.is_lane,
            cell.is_aside,
        )
    )
    _spread(row)


def _spread(row: list[Cell]) -> None:
    """Move cells aside until none overlaps its neighbour."""
    for before, cell in pairwise(row):
        cell.place = max(
            cell.place, before.place + before.reach[1] + GAP + cell.reach[0]
        )


def _straighten(rows: Rows) -> None:
    """Line up each unbranched run of cells with the one among them that is furthest aside."""
    for _ in range(len(rows)):
        moved = False
        for row, below in zip(reversed(rows[:-1]), reversed(rows[1:])):
            for cell in row:
                followers = [each for each in below if cell in each.feeders]
                if (
                    len(followers) == 1
                    and len(followers[0].feeders) == 1
                    and followers[0].place > cell.place
                    and cell.feeders
                ):
                    cell.place, moved = followers[0].place, True
        for row in rows:
            for cell in row:
                if len(cell.feeders) == 1:
                    cell.place = max(cell.place, next(iter(cell.feeders)).place)
            _spread(row)
        if not moved:
            return
