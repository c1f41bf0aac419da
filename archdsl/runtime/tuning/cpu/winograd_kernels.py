"""Winograd's F(4×4, 3×3) on channels-last float32: 36 multiplications where a convolution has 144.

The map is cut into tiles of 4×4 outputs. Each tile and each kernel is transformed to 6×6
values; at each of those 36 points the convolution is one matrix product; and the results are
transformed back (Lavin and Gray, 2016). A thread takes a block of tiles through all three stages,
so that what lies between them stays in its cache.

A 3×3×3 kernel is the same over three frames, whose channels stand side by side in the products.

The transforms mix a tile's values, so a huge one or a NaN spoils outputs that do not depend on
it. The kernel flags those outputs, for its caller to compute directly.
"""

from collections.abc import Callable
from typing import Any

from numba import int64, prange

from archdsl.runtime.tuning.cpu.compiling import Kernel, inline, stage
from archdsl.runtime.tuning.cpu.vectors import (
    LANES,
    PANEL,
    broadcast_panel,
    fill,
    fill_panel,
    lane_sum,
    load,
    load_panel,
    maximum,
    prefetch,
    store,
    store_flag,
)

POINTS = 36
ROWS = 6
"""The tiles that one pass of the matrix product takes."""
_LEAST_SHARE = 1 / 512
"""The share of its tile's sum of squares that an output's window needs for an error under 1e-4."""


@inline
def _data(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    """The transform of the input, Bᵀ, along one axis."""
    p, q, r, s = e - 4 * c, d - 4 * b, e - c, d - b
    return 4 * a + (e - 5 * c), p + q, p - q, r + 2 * s, r - 2 * s, 4 * b + (f - 5 * d)


@inline
def _weights(a: Any, b: Any, c: Any) -> Any:
    """The transform of the weights, G, along one axis."""
    p, q = (-1 / 6) * (a + c), (1 / 24) * a + (1 / 6) * c
    return (
        0.25 * a,
        p - (1 / 6) * b,
        p + (1 / 6) * b,
        q + (1 / 12) * b,
        q - (1 / 12) * b,
        c,
    )


@inline
def _results(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    """The transform back to outputs, Aᵀ, along one axis."""
    p, q, r, s = b + c, b - c, d + e, d - e
    return a + p + r, q + 2 * s, p + 4 * r, q + 8 * s + f


@inline
def plane_size(block: int, width: int) -> int:
    """The floats between two points' matrices. The spare line keeps them in different cache sets."""
    return block * width + LANES


@inline
def corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """The sample, top and left of a tile of an output of this size."""
    across, down = (width + 3) // 4, (height + 3) // 4
    return tile // (across * down), tile // across % down * 4, tile % across * 4


@inline
def _cell(x: int, row: int, column: int, height: int, width: int, channels: int) -> Any:
    inside = 0 <= row < height and 0 <= column < width
    return load(x, (row * width + column) * channels) if inside else fill(0)


@inline
def cells(x: int, row: int, left: int, h: int, w: int, c: int) -> Any:
    """Six cells of a row, with zeros outside the map. Those that go unused are never loaded."""
    return (
        _cell(x, row, left, h, w, c),
        _cell(x, row, left + 1, h, w, c),
        _cell(x, row, left + 2, h, w, c),
        _cell(x, row, left + 3, h, w, c),
        _cell(x, row, left + 4, h, w, c),
        _cell(x, row, left + 5, h, w, c),
    )


@stage
def transform_tile(
    x: int, shape: Any, pad: int, tile: int, target: int, plane: int
) -> None:
    _, h, w, c = shape
    sample, top, left = corner(tile, h + 2 * pad - 2, w + 2 * pad - 2)
    top, left = top - pad, left - pad
    for channel in range(0, c, LANES):
        at = x + 4 * (sample * h * w * c + channel)
        r0 = _data(*cells(at, top, left, h, w, c))
        r1 = _data(*cells(at, top + 1, left, h, w, c))
        r2 = _data(*cells(at, top + 2, left, h, w, c))
        r3 = _data(*cells(at, top + 3, left, h, w, c))
        r4 = _data(*cells(at, top + 4, left, h, w, c))
        r5 = _data(*cells(at, top + 5, left, h, w, c))
        for j in range(6):
            column = _data(r0[j], r1[j], r2[j], r3[j], r4[j], r5[j])
            for i in range(6):
                store(target, (6 * i + j) * plane + channel, column[i])


@inline
def _clear(target: int, channels: int, plane: int) -> None:
    for point in range(POINTS):
        for channel in range(0, channels, LANES):
            store(target, point * plane + channel, fill(0))


@inline
def _window_squares(x: int, row: int, left: int, h: int, w: int, c: int) -> Any:
    """For one row of a tile, the sum of squares over all channels in each run of three cells."""
    s0 = s1 = s2 = s3 = s4 = s5 = fill(0)
    for channel in range(0, c, LANES):
        v0, v1, v2, v3, v4, v5 = cells(x + 4 * channel, row, left, h, w, c)
        s0, s1, s2 = s0 + v0 * v0, s1 + v1 * v1, s2 + v2 * v2
        s3, s4, s5 = s3 + v3 * v3, s4 + v4 * v4, s5 + v5 * v5
    p, q = s1 + s2, s3 + s4
    return lane_sum(s0 + p), lane_sum(p + s3), lane_sum(s2 + q), lane_sum(q + s5)


@stage
def _flag_spoilt(x: int, shape: Any, pad: int, tile: int, flags: int) -> None:
    _, h, w, c = shape
    height, width = h + 2 * pad - 2, w + 2 * pad - 2
    sample, top, left = corner(tile, height, width)
    at, row, column = x + 4 * sample * h * w * c, top - pad, left - pad
    rows = (
        _window_squares(at, row, column, h, w, c),
        _window_squares(at, row + 1, column, h, w, c),
        _window_squares(at, row + 2, column, h, w, c),
        _window_squares(at, row + 3, column, h, w, c),
        _window_squares(at, row + 4, column, h, w, c),
        _window_squares(at, row + 5, column, h, w, c),
    )
    least = 0.0
    for squares in rows:
        least += _LEAST_SHARE * (squares[0] + squares[3])
    for i in range(min(4, height - top)):
        for j in range(min(4, width - left)):
            window = rows[i][j] + rows[i + 1][j] + rows[i + 2][j]
            # Written so that it also holds for NaN and infinity.
            if not window - least >= 0:
                store_flag(flags + (sample * height + top + i) * width + left + j)


@stage
def multiply(
    v: int, u: int, m: int, rows: int, depth: int, down: int, along: int
) -> None:
    """m[rows, PANEL] = v[rows, depth] @ u[depth, PANEL], where `down` and `along` are v's strides."""
    for row in range(0, rows, ROWS):
        # Each pass fetches a share of the next point's u, which follows this one in memory.
        ahead = depth * (PANEL + LANES * (row // ROWS % (PANEL // LANES)))
        a0 = a1 = a2 = a3 = a4 = a5 = fill_panel(0)
        for c in range(depth):
            prefetch(u, ahead + c * LANES)
            at, w = v + 4 * (row * down + c * along), load_panel(u, c * PANEL)
            a0 = a0 + broadcast_panel(at, 0) * w
            a1 = a1 + broadcast_panel(at, down) * w
            a2 = a2 + broadcast_panel(at, 2 * down) * w
            a3 = a3 + broadcast_panel(at, 3 * down) * w
            a4 = a4 + broadcast_panel(at, 4 * down) * w
            a5 = a5 + broadcast_panel(at, 5 * down) * w
        for offset, total in enumerate((a0, a1, a2, a3, a4, a5)):
            store(m, (row + offset) * PANEL, total)


def on_each_column(transform: Callable[..., Any]) -> Any:
    """Makes a function that loads 6×6 points, and gives the `transform` of each column."""

    @inline
    def column(m: int, j: int, plane: int) -> Any:
        at, step = m + 4 * j * plane, 6 * plane
        return transform(
            load(at, 0),
            load(at, step),
            load(at, 2 * step),
            load(at, 3 * step),
            load(at, 4 * step),
            load(at, 5 * step),
        )

    @inline
    def columns(m: int, plane: int) -> Any:
        left = column(m, 0, plane), column(m, 1, plane), column(m, 2, plane)
        right = column(m, 3, plane), column(m, 4, plane), column(m, 5, plane)
        return left + right

    return columns


_results_columns = on_each_column(_results)


@stage
def _finish_tile(
    m: int,
    plane: int,
    tile: int,
    first: int,
    y: int,
    shape: Any,
    bias: int,
    residual: int,
    floor: float,
) -> None:
    """Transform one panel of a tile back, add the bias and any residual, and clamp from below."""
    _, h, w, k = shape
    sample, top, left = corner(tile, h, w)
    for lane in range(0, min(PANEL, k - first), LANES):
        shift = load(bias, first + lane)
        c0, c1, c2, c3, c4, c5 = _results_columns(m + 4 * lane, plane)
        for i in range(4):
            row = _results(c0[i], c1[i], c2[i], c3[i], c4[i], c5[i])
            for j in range(4):
                if top + i < h and left + j < w:
                    place = ((sample * h + top + i) * w + left + j) * k + first + lane
                    value = row[j] + shift
                    if residual:
                        value = value + load(residual, place)
                    store(y, place, maximum(value, fill(floor)))


@stage
def _share(
    thread: int, plan: Any, pointers: Any, x_shape: Any, y_shape: Any, floor: float
) -> None:
    threads, tiles, block, splits, scratch_size, frames, thickness = plan
    x, u, bias, residual, y, scratch, flags = pointers
    frame_size = x_shape[1] * x_shape[2] * x_shape[3]
    channels, panels = thickness * x_shape[3], (y_shape[3] + PANEL - 1) // PANEL
    pad = (y_shape[1] - x_shape[1] + 2) // 2
    v_plane, m_plane = plane_size(block, channels), plane_size(block, PANEL)
    v = scratch + 4 * thread * scratch_size
    m = v + 4 * POINTS * v_plane
    tasks = (tiles + block - 1) // block * splits
    for task in range(thread * tasks // threads, (thread + 1) * tasks // threads):
        start, split = task // splits * block, task % splits
        count = min(block, tiles - start)
        rows = (count + ROWS - 1) // ROWS * ROWS
        for row in range(rows):
            tile = start + min(row, count - 1)
            frame = corner(tile, y_shape[1], y_shape[2])[0] % frames
            for layer in range(thickness):
                shift, target = (
                    layer - thickness // 2,
                    v + 4 * (row * channels + layer * x_shape[3]),
                )
                if not 0 <= frame + shift < frames:
                    _clear(target, x_shape[3], v_plane)
                    continue
                source = x + 4 * shift * frame_size
                transform_tile(source, x_shape, pad, tile, target, v_plane)
                if row < count and split == 0:
                    _flag_spoilt(source, x_shape, pad, tile, flags)
        for panel in range(split * panels // splits, (split + 1) * panels // splits):
            for point in range(POINTS):
                weights = u + 4 * (panel * POINTS + point) * channels * PANEL
                multiply(
                    v + 4 * point * v_plane,
                    weights,
                    m + 4 * point * m_plane,
                    rows,
                    channels,
                    channels,
                    1,
                )
            for row in range(count):
                _finish_tile(
                    m + 4 * row * PANEL,
                    m_plane,
                    start + row,
                    panel * PANEL,
                    y,
                    y_shape,
                    bias,
                    residual,
                    floor,
                )


@Kernel
def convolve(
    plan: Any, pointers: Any, x_shape: Any, y_shape: Any, floor: float
) -> None:
    for thread in prange(plan[0]):
        _share(int64(thread), plan, pointers, x_shape, y_shape, floor)


@inline
def _weights_row(w: int, row: int, step: int) -> Any:
    return _weights(
        load(w, 3 * row * step),
        load(w, (3 * row + 1) * step),
        load(w, (3 * row + 2) * step),
    )


@stage
def _transform_panel(w: int, u: int, channels: int, step: int) -> None:
    for offset in range(0, channels * PANEL, LANES):
        at = w + 4 * offset
        r0, r1, r2 = (
            _weights_row(at, 0, step),
            _weights_row(at, 1, step),
            _weights_row(at, 2, step),
        )
        for j in range(6):
            column = _weights(r0[j], r1[j], r2[j])
            for i in range(6):
                store(u, (6 * i + j) * step + offset, column[i])


@Kernel
def transform_weights(w: int, u: int, panels: int, channels: int) -> None:
    """From w[panels, 9, channels, PANEL] to u[panels, 36, channels, PANEL]."""
    step = channels * PANEL
    for panel in prange(panels):
        _transform_panel(
            w + 4 * 9 * step * int64(panel),
            u + 4 * POINTS * step * int64(panel),
            channels,
            step,
        )
