"""The gradient of a 3×3 convolution's weights, by Winograd's algorithm transposed.

Tiles of the output's gradient go through A, each point sums over all tiles, and the sums come
back through Gᵀ.
"""

from typing import Any

from numba import int64, prange

from archdsl.runtime.tuning.cpu.compiling import Kernel, inline, stage
from archdsl.runtime.tuning.cpu.vectors import LANES, PANEL, fill, load, store
from archdsl.runtime.tuning.cpu.winograd_kernels import (
    POINTS,
    ROWS,
    cells,
    corner,
    multiply,
    on_each_column,
    plane_size,
    transform_tile,
)


@inline
def _gradients(a: Any, b: Any, c: Any, d: Any) -> Any:
    """The transform of the output's gradient, A, along one axis."""
    p, q, r, s = a + c, b + d, a + 4 * c, 2 * b + 8 * d
    return a, p + q, p - q, r + s, r - s, d


@inline
def _kernels(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    """The transform back to 3×3 weights, Gᵀ, along one axis."""
    p, q = b + c, d + e
    return (
        0.25 * a - (1 / 6) * p + (1 / 24) * q,
        (1 / 6) * (c - b) + (1 / 12) * (d - e),
        (1 / 6) * (q - p) + f,
    )


@stage
def _transform_gradient(
    g: int, shape: Any, tile: int, first: int, target: int, plane: int
) -> None:
    _, h, w, k = shape
    sample, top, left = corner(tile, h, w)
    for lane in range(0, PANEL, LANES):
        # Lanes past the last filter repeat it; their sums are never read.
        at = g + 4 * (sample * h * w * k + min(first + lane, k - LANES))
        r0 = _gradients(*cells(at, top, left, h, w, k)[:4])
        r1 = _gradients(*cells(at, top + 1, left, h, w, k)[:4])
        r2 = _gradients(*cells(at, top + 2, left, h, w, k)[:4])
        r3 = _gradients(*cells(at, top + 3, left, h, w, k)[:4])
        for j in range(6):
            column = _gradients(r0[j], r1[j], r2[j], r3[j])
            for i in range(6):
                store(target, (6 * i + j) * plane + lane, column[i])


_kernels_columns = on_each_column(_kernels)


@stage
def _add_kernels(m: int, plane: int, total: int, step: int) -> None:
    for offset in range(0, step, LANES):
        c0, c1, c2, c3, c4, c5 = _kernels_columns(m + 4 * offset, plane)
        for i in range(3):
            row = _kernels(c0[i], c1[i], c2[i], c3[i], c4[i], c5[i])
            for j in range(3):
                place = (3 * i + j) * step + offset
                store(total, place, load(total, place) + row[j])


@stage
def _gradient_share(
    thread: int, plan: Any, pointers: Any, x_shape: Any, y_shape: Any
) -> None:
    threads, tiles, block, scratch_size = plan
    x, g, totals, scratch = pointers
    channels, panels = x_shape[3], (y_shape[3] + PANEL - 1) // PANEL
    pad, step = (y_shape[1] - x_shape[1] + 2) // 2, channels * PANEL
    # A row is a line longer than its channels, so that going down a column spreads over the cache.
    row_size = channels + LANES
    v_plane, d_plane, m_plane = (
        plane_size(block, row_size),
        plane_size(block, PANEL),
        plane_size(channels + ROWS, PANEL),
    )
    v = scratch + 4 * thread * scratch_size
    d = v + 4 * POINTS * v_plane
    m = d + 4 * POINTS * d_plane
    end = (thread + 1) * tiles // threads
    for start in range(thread * tiles // threads, end, block):
        count = min(block, end - start)
        for row in range(count):
            transform_tile(
                x, x_shape, pad, start + row, v + 4 * row * row_size, v_plane
            )
            for point in range(POINTS):
                store(v, point * v_plane + row * row_size + channels, fill(0))
        for panel in range(panels):
            for row in range(count):
                _transform_gradient(
                    g, y_shape, start + row, panel * PANEL, d + 4 * row * PANEL, d_plane
                )
            for point in range(POINTS):
                multiply(
                    v + 4 * point * v_plane,
                    d + 4 * point * d_plane,
                    m + 4 * point * m_plane,
                    channels,
                    count,
                    1,
                    row_size,
                )
            _add_kernels(
                m, m_plane, totals + 4 * 9 * step * (thread * panels + panel), step
            )


@Kernel
def weight_gradient(plan: Any, pointers: Any, x_shape: Any, y_shape: Any) -> None:
    """Adds to totals[threads, panels, 9, channels, PANEL]."""
    for thread in prange(plan[0]):
        _gradient_share(int64(thread), plan, pointers, x_shape, y_shape)
