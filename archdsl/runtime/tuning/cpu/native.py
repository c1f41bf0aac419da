"""Layers whose time goes into reading memory, on kernels that read it once. It needs the `fast` extra."""

from itertools import count
from math import inf, sqrt
from typing import Any

import numba
import numpy as np
import psutil
import torch
from numba import float32, int64
from torch import Tensor, nn

from archdsl.layers.window import Window
from archdsl.runtime.tuning.cpu import buffers, compiling
from archdsl.runtime.tuning.cpu.vectors import (
    LANES,
    PANEL,
    fill,
    fill_panel,
    lane_sum,
    load,
    load_first,
    load_halves,
    maximum,
    prefetch,
    store_first,
)

_MOST_ROWS = 8
_CALLS_WORTH_A_COPY = 4
_AHEAD = 32 * LANES

is_forked = compiling.is_forked


def form_of(module: nn.Module) -> nn.Module:
    """The module itself, unless it has a kernel here. Those always win, and so are not timed."""
    forms = (form(module) for form in (MaxPool, OnePassRMSNorm) if form.suits(module))
    return next(forms, module)


@compiling.inline
def _span(cell: int, axis: int, window: Any, size: int) -> Any:
    kernel, stride, padding = window[axis], window[3 + axis], window[6 + axis]
    return range(
        max(cell * stride - padding, 0), min(cell * stride - padding + kernel, size)
    )


@compiling.stage
def _pool_line(
    x: int, y: int, line: int, x_shape: Any, y_shape: Any, window: Any
) -> None:
    _, depth, height, width, channels = x_shape
    sample, frame = divmod(line // y_shape[2], y_shape[1])
    for column in range(y_shape[3]):
        for channel in range(0, channels, PANEL):
            best, left = fill_panel(-inf), channels - channel
            for d in _span(frame, 0, window, depth):
                for i in _span(line % y_shape[2], 1, window, height):
                    row = ((sample * depth + d) * height + i) * width
                    for j in _span(column, 2, window, width):
                        cell = load_first(x, (row + j) * channels + channel, left, best)
                        best = maximum(best, cell)
            store_first(
                y, (line * y_shape[3] + column) * channels + channel, left, best
            )


@compiling.Kernel
def _max_pool(x: int, y: int, x_shape: Any, y_shape: Any, window: Any) -> None:
    for line in numba.prange(y_shape[0] * y_shape[1] * y_shape[2]):
        _pool_line(x, y, int64(line), x_shape, y_shape, window)


class MaxPool(nn.Module):
    """PyTorch's also works out where each maximum was, which inference never needs."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.plain, self.rank = plain, 2 if type(plain) is nn.MaxPool2d else 3
        self.window = Window.of(
            self.rank,
            plain.kernel_size,
            plain.stride,
            plain.padding,
            ceil=plain.ceil_mode,
        )
        # A map is one frame of a volume.
        reach, stride, padding, _ = self.window
        self._numbers = (
            (1, *reach)[-3:] + (1, *stride)[-3:] + (0, *(padding or ()))[-3:]
        )

    @staticmethod
    def suits(pool: Any) -> bool:
        is_pool = type(pool) in (nn.MaxPool2d, nn.MaxPool3d)
        return is_pool and pool.dilation == 1 and not pool.return_indices

    def forward(self, x: Tensor) -> Any:
        is_plain = buffers.is_plain(x) and x.dim() == self.rank + 2 and x.numel()
        if (
            not is_plain
            or is_forked()
            or min(sizes := self.window.slide(tuple(x.shape[2:]))) < 1
        ):
            return self.plain(x)
        x = x.movedim(1, -1).contiguous()
        y = buffers.empty(len(x), *sizes, x.size(-1))
        shapes = ((len(x), *(1, *each.shape[1:])[-4:]) for each in (x, y))
        _max_pool(x.data_ptr(), y.data_ptr(), *shapes, self._numbers)
        return y.movedim(-1, 1)


@compiling.stage
def _normalise_row(x: int, weight: int, y: int, width: int, eps: float) -> None:
    squares = zero = fill(0)
    for at in range(0, width, LANES):
        given = load_first(x, at, width - at, zero)
        squares = squares + given * given
    scale = float32(1 / sqrt(lane_sum(squares) / width + eps))
    for at in range(0, width, LANES):
        scaled = scale * load_first(x, at, width - at, zero)
        store_first(
            y, at, width - at, scaled * load_first(weight, at, width - at, zero)
        )


@compiling.Kernel
def _rms_norm(x: int, weight: int, y: int, rows: int, width: int, eps: float) -> None:
    for row in numba.prange(rows):
        start = 4 * int64(row) * width
        _normalise_row(x + start, weight, y + start, width, eps)


class OnePassRMSNorm(nn.Module):
    """PyTorch's takes five passes on the CPU."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.plain = plain
        self._eps = (
            torch.finfo(torch.float32).eps if plain.eps is None else float(plain.eps)
        )
        self._weight = plain.weight.detach()

    @staticmethod
    def suits(norm: Any) -> bool:
        weight = norm.weight if type(norm) is nn.RMSNorm else None
        return (
            weight is not None and buffers.is_plain(weight) and weight.stride() == (1,)
        )

    def forward(self, x: Tensor) -> Any:
        width = len(self._weight)
        if (
            not (x.dtype is torch.float32 and x.is_cpu and x.shape[-1:] == (width,))
            or is_forked()
        ):
            return self.plain(x)
        x = x.contiguous()
        y = torch.empty_like(x)
        _rms_norm(
            x.data_ptr(),
            self._weight.data_ptr(),
            y.data_ptr(),
            x.numel() // width,
            width,
            self._eps,
        )
        return y


@compiling.Kernel
def _upper_halves(bits: Any, halves: Any, lost: Any) -> None:
    for row in numba.prange(len(bits)):
        seen = 0
        for at in range(bits.shape[1]):
            halves[row, at] = bits[row, at] >> 16
            seen |= bits[row, at]
        lost[row] = seen & 0xFFFF


def _as_halves(weight: Tensor) -> Any:
    """A weight in half the bytes, if that loses nothing, as when it was published in bfloat16."""
    bits = weight.numpy().view(np.uint32)
    if (
        bits[0] & 0xFFFF
    ).any() or 2 * weight.nbytes > psutil.virtual_memory().available:
        return None
    halves, lost = np.empty(bits.shape, np.uint16), np.empty(len(bits), np.uint16)
    _upper_halves(bits, halves, lost)
    return None if lost.any() else halves


@compiling.inline
def _weights_at(weight: int, is_halved: bool, at: int) -> Any:
    prefetch(weight, (at >> is_halved) + _AHEAD)
    return load_halves(weight, at) if is_halved else load(weight, at)


@compiling.Kernel
def _row_products(
    x: int, weight: int, is_halved: bool, bias: Any, y: Any, width: int, threads: int
) -> None:
    rows, outputs = y.shape
    # Each thread reads four runs of memory at once, which is faster than one.
    run = (outputs + 4 * threads - 1) // (4 * threads)
    for thread in numba.prange(threads):
        for step in range(run):
            a = min(int64(thread) * 4 * run + step, outputs - 1)
            b, c = min(a + run, outputs - 1), min(a + 2 * run, outputs - 1)
            d = min(a + 3 * run, outputs - 1)
            for row in range(rows):
                sum_a = sum_b = sum_c = sum_d = fill(0)
                for at in range(0, width, LANES):
                    given = load(x, row * width + at)
                    sum_a = sum_a + given * _weights_at(
                        weight, is_halved, a * width + at
                    )
                    sum_b = sum_b + given * _weights_at(
                        weight, is_halved, b * width + at
                    )
                    sum_c = sum_c + given * _weights_at(
                        weight, is_halved, c * width + at
                    )
                    sum_d = sum_d + given * _weights_at(
                        weight, is_halved, d * width + at
                    )
                y[row, a] = lane_sum(sum_a) + bias[a]
                y[row, b] = lane_sum(sum_b) + bias[b]
                y[row, c] = lane_sum(sum_c) + bias[c]
                y[row, d] = lane_sum(sum_d) + bias[d]


class Streamed(nn.Module):
    """A linear layer for a few rows, whose time goes into reading its weight. `others` takes more rows."""

    def __init__(self, linear: nn.Linear, others: nn.Module) -> None:
        super().__init__()
        self.others = others
        # Held, so that the memory that the kernel reads stays.
        self._weight = linear.weight.detach()
        bias = (
            self._weight.new_zeros(len(self._weight))
            if linear.bias is None
            else linear.bias
        )
        self._bias = bias.numpy(force=True)
        self._calls = count(1)
        self._halves: Any = None

    @staticmethod
    def suits(linear: nn.Linear) -> bool:
        weight = linear.weight
        is_plain = weight.dtype is torch.float32 and weight.is_contiguous()
        return is_plain and weight.is_cpu and weight.size(1) % LANES == 0

    def forward(self, x: Tensor) -> Any:
        (outputs, width), (*leading, features) = self._weight.shape, x.shape
        rows = x.numel() // width
        is_plain = x.dtype is torch.float32 and x.is_cpu and features == width
        if not (is_plain and 0 < rows <= _MOST_ROWS) or is_forked():
            return self.others(x)
        x, y = x.contiguous(), np.empty((rows, outputs), np.float32)
        if next(self._calls) == _CALLS_WORTH_A_COPY:
            halves = _as_halves(self._weight)
            self._halves = None if halves is None else torch.from_numpy(halves)
        is_halved = self._halves is not None
        weight = self._halves.data_ptr() if is_halved else self._weight.data_ptr()
        _row_products(
            x.data_ptr(), weight, is_halved, self._bias, y, width, compiling.threads()
        )
        return torch.from_numpy(y.reshape(*leading, outputs))
