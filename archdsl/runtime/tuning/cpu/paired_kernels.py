"""A float32 matrix product with two multiplications for every three terms.

Winograd (1968) showed that x₁w₁ + x₂w₂ = (x₁ + w₂)(x₂ + w₁) − x₁x₂ − w₁w₂. The sums of the last
two terms belong to a row and to a column, and so cost next to nothing. Some processors, such as
AMD's, have adders beside their multipliers. Pairing two terms of every three keeps both busy.

A sum of x and w keeps the digits of both only if they are of one size. So each row and column
is scaled to a mean square of 1, and a row that a few values dominate is multiplied plainly.

A row is made of runs of memory, so it may be a convolution's window as well as a token.
"""

from math import sqrt
from typing import Any, NamedTuple

from numba import float32, int64, prange

from archdsl.runtime.tuning.cpu.compiling import Kernel, inline, stage
from archdsl.runtime.tuning.cpu.vectors import (
    LANES,
    WIDE,
    broadcast_wide,
    clamp,
    exp,
    fill,
    fill_wide,
    lane_sum,
    load,
    load_first,
    load_wide,
    number_at,
    prefetch,
    prefetch_near,
    store,
    store_first,
    store_number,
    take_ticket,
)

ROWS = 8
"""The rows of a tile, which one pass takes through `WIDE` columns."""
CHUNK = 3 * LANES
"""Of this many terms, the first third is paired with the second."""
_SMALL = 1 / 8
"""The size below which a scaled value begins to count as absent."""
FACTS = 3
"""What is kept of a row: its scale, the sum of its pairs, and how many of its values count."""
COEFFICIENTS = 7
SLAB = 4 * CHUNK
"""The terms of a panel that stay in the first-level cache while a block's tiles pass."""
_INFINITY = float("inf")


class Weights(NamedTuple):
    """Addresses of float32 values."""

    panels: int
    """[panels, depth, WIDE], scaled."""
    columns: int
    """[panels, 3, WIDE]: each column's scale, the sum of its pairs, and its bias."""
    needs: int
    """[panels]: how many of a row's values must count, for it to be paired with these columns."""
    gains: int
    """[depth]: a term's input is max(gain · x + shift, floor)."""
    shifts: int
    signs: int
    """[LANES]: for each chunk's first third, so that the pairs of positive inputs cancel."""
    polynomial: int
    """[COEFFICIENTS] of p, highest first, for the activation x · sigmoid(x · p(x²)). All are 0 for none."""
    floor: float
    low: float
    """The outputs are clamped between this and `high`."""
    high: float
    depth: int
    outputs: int


class Division(NamedTuple):
    threads: int
    block: int
    """The rows that a thread takes through its share of the panels."""
    splits: int
    """The shares that the panels are cut into."""
    scratch: int
    """A line for the count of tasks, and then `scratch_size` floats for each thread."""
    scratch_size: int


@inline
def _entered(given: Any, w: Weights, term: int) -> Any:
    value = load_wide(w.gains, term) * given + load_wide(w.shifts, term)
    return clamp(value, w.floor, _INFINITY)


@inline
def _gather(x: int, runs: Any, w: Weights, line: int) -> float:
    """Write a row's terms to `line`, followed by zeros. Returns their root mean square."""
    length, zero = w.depth // len(runs), fill_wide(0)
    whole = length // WIDE * WIDE
    for run in range(len(runs)):
        source, term = x + 4 * runs[run], run * length
        for at in range(0, whole, WIDE):
            store(line, term + at, _entered(load_wide(source, at), w, term + at))
        if whole < length:
            given = load_first(source, whole, length - whole, zero)
            store(line, term + whole, _entered(given, w, term + whole))
    store(line, w.depth, zero)
    store(line, w.depth + WIDE, zero)
    squares = zero
    for at in range(0, w.depth, WIDE):
        value = load_wide(line, at)
        squares = squares + value * value
    return sqrt(lane_sum(squares) / float32(w.depth))


@inline
def _counted(value: Any) -> Any:
    return clamp(value * value, -_INFINITY, _SMALL**2)


@stage
def _pack(
    x: int, starts: Any, runs: Any, w: Weights, line: int, packed: int, facts: int
) -> None:
    """Write a block's rows, scaled, as [slab, tile, chunk, ROWS, CHUNK]. The last row fills its tile."""
    rows = (len(starts) + ROWS - 1) // ROWS * ROWS
    for row in range(rows):
        size = _gather(x + 4 * starts[min(row, len(starts) - 1)], runs, w, line)
        is_moderate = 1e-15 < size < 1e15
        size = size if is_moderate else float32(1)
        scale, pairs, counted = fill(1 / size), fill(0), fill(0)
        for slab in range(0, w.depth, SLAB):
            place = slab * rows + row // ROWS * ROWS * SLAB + row % ROWS * CHUNK
            for at in range(slab, min(slab + SLAB, w.depth), CHUNK):
                first = scale * load(line, at) * load(w.signs, 0)
                second = scale * load(line, at + LANES)
                third = scale * load(line, at + 2 * LANES)
                if at + CHUNK <= w.depth:
                    pairs = pairs + first * second
                counted = counted + (
                    _counted(first) + _counted(second) + _counted(third)
                )
                store(packed, place, first)
                store(packed, place + LANES, second)
                store(packed, place + 2 * LANES, third)
                place += ROWS * CHUNK
        count = lane_sum(counted) / _SMALL**2 if is_moderate else 0
        # A tile is paired or not as a whole, so its first row keeps the least count.
        head = row // ROWS * ROWS * FACTS + 2
        store_number(
            facts, head, min(number_at(facts, head), count) if row % ROWS else count
        )
        store_number(facts, row * FACTS, size)
        store_number(facts, row * FACTS + 1, lane_sum(pairs))


@inline
def _three_terms(total: Any, x: int, row: int, u: Any, v: Any, w: Any) -> Any:
    at = row * CHUNK
    pair = (broadcast_wide(x, at) + v) * (broadcast_wide(x, at + LANES) + u)
    return total + broadcast_wide(x, at + 2 * LANES) * w + pair


@stage
def _multiply(
    tile: int, panel: int, depth: int, is_paired: bool, totals: int, ahead: int
) -> None:
    """Add a tile's product with a slab of a panel to `totals`. Fetch what starts at `ahead`."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = fill_wide(0)
    paired = depth // CHUNK * CHUNK if is_paired else 0
    for step in range(paired // 3):
        prefetch(ahead, step * LANES)
        prefetch_near(tile, (3 * step + 2 * CHUNK) * ROWS)
        prefetch_near(tile, (3 * step + 2 * CHUNK) * ROWS + LANES)
        start, term = (step >> 4) * CHUNK, step & LANES - 1
        x, at = tile + 4 * (start * ROWS + term), (start + term) * WIDE
        u, v = load_wide(panel, at), load_wide(panel, at + LANES * WIDE)
        w = load_wide(panel, at + 2 * LANES * WIDE)
        s0 = _three_terms(s0, x, 0, u, v, w)
        s1 = _three_terms(s1, x, 1, u, v, w)
        s2 = _three_terms(s2, x, 2, u, v, w)
        s3 = _three_terms(s3, x, 3, u, v, w)
        s4 = _three_terms(s4, x, 4, u, v, w)
        s5 = _three_terms(s5, x, 5, u, v, w)
        s6 = _three_terms(s6, x, 6, u, v, w)
        s7 = _three_terms(s7, x, 7, u, v, w)
    for start in range(paired, depth, CHUNK):
        for term in range(min(CHUNK, depth - start)):
            x = tile + 4 * (start * ROWS + term)
            w = load_wide(panel, (start + term) * WIDE)
            s0 = s0 + broadcast_wide(x, 0) * w
            s1 = s1 + broadcast_wide(x, CHUNK) * w
            s2 = s2 + broadcast_wide(x, 2 * CHUNK) * w
            s3 = s3 + broadcast_wide(x, 3 * CHUNK) * w
            s4 = s4 + broadcast_wide(x, 4 * CHUNK) * w
            s5 = s5 + broadcast_wide(x, 5 * CHUNK) * w
            s6 = s6 + broadcast_wide(x, 6 * CHUNK) * w
            s7 = s7 + broadcast_wide(x, 7 * CHUNK) * w
    for row, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
        store(totals, row * WIDE, load_wide(totals, row * WIDE) + total)


@stage
def _finish(
    totals: int,
    rows: int,
    facts: int,
    columns: int,
    is_paired: bool,
    y: int,
    residual: int,
    count: int,
    w: Weights,
) -> None:
    """Write a tile's outputs, and clear its totals."""
    zero = fill_wide(0)
    for row in range(rows):
        value = load_wide(totals, row * WIDE)
        if is_paired:
            pairs = number_at(facts, row * FACTS + 1) + load_wide(columns, WIDE)
            value = value - pairs
        scale = number_at(facts, row * FACTS) * load_wide(columns, 0)
        value = scale * value + load_wide(columns, 2 * WIDE)
        if residual:
            value = value + load_first(residual, row * w.outputs, count, zero)
        if number_at(w.polynomial, COEFFICIENTS - 1):
            square, total = clamp(value * value, -_INFINITY, 36), zero
            for power in range(COEFFICIENTS):
                total = total * square - broadcast_wide(w.polynomial, power)
            value = value / (1 + exp(value * total))
        value = clamp(value, w.low, w.high)
        store_first(y, row * w.outputs, count, value)
    for row in range(ROWS):
        store(totals, row * WIDE, zero)


@stage
def _share(
    thread: int,
    plan: Division,
    x: int,
    starts: Any,
    runs: Any,
    w: Weights,
    residual: int,
    y: int,
) -> None:
    padded = (w.depth + SLAB - 1) // SLAB * SLAB
    packed = plan.scratch + 4 * (LANES + thread * plan.scratch_size)
    totals = packed + 4 * plan.block * padded
    line = totals + 4 * plan.block * WIDE
    facts = line + 4 * (padded + 2 * WIDE)
    for row in range(plan.block):
        store(totals, row * WIDE, fill_wide(0))
    panels = (w.outputs + WIDE - 1) // WIDE
    tasks = (len(starts) + plan.block - 1) // plan.block * plan.splits
    packed_top = -1
    # Threads take tasks as they come free, since the system may slow one of them.
    while True:
        task = take_ticket(plan.scratch)
        if task >= tasks:
            break
        top, split = task // plan.splits * plan.block, task % plan.splits
        rows = min(plan.block, len(starts) - top)
        if top != packed_top:
            _pack(x, starts[top : top + rows], runs, w, line, packed, facts)
            packed_top = top
        filled = (rows + ROWS - 1) // ROWS * ROWS
        for panel in range(
            split * panels // plan.splits, (split + 1) * panels // plan.splits
        ):
            needs = number_at(w.needs, panel)
            for start in range(0, w.depth, SLAB):
                slab = w.panels + 4 * (panel * w.depth + start) * WIDE
                depth = min(SLAB, w.depth - start)
                for row in range(0, rows, ROWS):
                    is_paired = number_at(facts, row * FACTS + 2) >= needs
                    is_last = start + depth == w.depth
                    place = 4 * ((top + row) * w.outputs + panel * WIDE)
                    for each in range(2 * ROWS * is_last):
                        offset = each // 2 * w.outputs + each % 2 * LANES
                        prefetch(y + place, offset)
                        if residual:
                            prefetch(residual + place, offset)
                    # Each of six tiles fetches a share of the next slab, which follows this one.
                    ahead = slab + 4 * WIDE * (depth + row // ROWS % 6 * (depth // 6))
                    tile = packed + 4 * (start * filled + row * SLAB)
                    sums = totals + 4 * row * WIDE
                    _multiply(tile, slab, depth, is_paired, sums, ahead)
                    if is_last:
                        _finish(
                            sums,
                            min(ROWS, rows - row),
                            facts + 4 * row * FACTS,
                            w.columns + 4 * 3 * WIDE * panel,
                            is_paired,
                            y + place,
                            residual + place if residual else 0,
                            w.outputs - panel * WIDE,
                            w,
                        )


@Kernel
def product(
    plan: Division,
    x: int,
    starts: Any,
    runs: Any,
    w: Weights,
    residual: int,
    y: int,
) -> None:
    """Row i of the input is the runs of equal length at `starts[i] + runs`. Offsets are in floats."""
    store_number(plan.scratch, 0, 0)
    for thread in prange(plan.threads):
        _share(int64(thread), plan, x, starts, runs, w, residual, y)
