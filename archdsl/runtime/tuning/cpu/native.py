"""Layers that run on our own Numba kernels. Importing this needs the `fast` extra."""

from math import ceil, inf
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numba import int64
from torch import Tensor, nn

from archdsl.layers.window import Window
from archdsl.runtime.tuning.cpu import buffers, compiling, winograd_gradient
from archdsl.runtime.tuning.cpu import winograd_kernels as winograd
from archdsl.runtime.tuning.cpu.vectors import (
    LANES,
    PANEL,
    fill,
    lane_sum,
    load,
    maximum,
    prefetch,
    store,
)
from archdsl.runtime.tuning.fused import Fused, Prepared

_SMALL_WEIGHTS = 128 * 128
_WINDOWS_AT_ONCE = 2048
_MOST_ROWS = 8
_AHEAD = 32 * LANES

is_forked = compiling.is_forked


def takes(x: Tensor, channels: int) -> bool:
    """Whether the kernels may read a tensor through its pointer."""
    return (
        buffers.is_plain(x)
        and x.dim() == 4
        and x.size(1) == channels
        and x.numel() > 0
        and not is_forked()
    )


def suits_winograd(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.dilation, conv.groups)
        == ((3, 3), (1, 1), (1, 1), 1)
        and (conv.padding in ((0, 0), (1, 1)) and conv.padding_mode == "zeros")
        and conv.in_channels % LANES == conv.out_channels % LANES == 0
        and conv.weight.dtype is torch.float32
    )


def winograd_weights(weight: Tensor) -> Tensor:
    filters, channels = weight.shape[:2]
    if filters % PANEL:
        weight = F.pad(weight, (0,) * 7 + (-filters % PANEL,))
    by_panel = weight.unflatten(0, (-1, PANEL)).permute(0, 3, 4, 2, 1).contiguous()
    transformed = buffers.empty(len(by_panel), winograd.POINTS, channels, PANEL)
    winograd.transform_weights(
        by_panel.data_ptr(), transformed.data_ptr(), len(by_panel), channels
    )
    return transformed


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def convolve(
    x: Tensor,
    weight: Tensor,
    transformed: Tensor,
    bias: Tensor,
    padding: int,
    residual: Tensor | None = None,
    relu: bool = False,
) -> tuple[Tensor, bool]:
    """The convolution, and whether outliers in `x` made some of it be computed directly.

    `transformed` is `winograd_weights(weight)`, and `residual` has the output's shape.
    """
    x, filters, threads = _channels_last(x), len(bias), compiling.threads()
    batch, height, width, channels = x.shape
    # Not a view to PyTorch: autograd forbids changing a view that a custom function has returned.
    result = torch.from_numpy(
        buffers.array(
            batch, height + 2 * padding - 2, width + 2 * padding - 2, filters
        ).transpose(0, 3, 1, 2)
    )
    y = result.permute(0, 2, 3, 1)
    residual = None if residual is None else _channels_last(residual)
    tiles = batch * ceil(y.size(1) / 4) * ceil(y.size(2) / 4)

    # Each block reads all the weights, so large weights want large blocks; small blocks stay in cache.
    most = 24 if channels * filters <= _SMALL_WEIGHTS else 66
    splits = min(len(transformed), max(threads // ceil(tiles / most), 1))
    blocks = ceil(ceil(tiles / most) * splits / threads) * threads // splits
    block = ceil(tiles / blocks / winograd.ROWS) * winograd.ROWS
    scratch = buffers.empty(
        threads, winograd.POINTS * (block * (channels + PANEL) + 2 * LANES)
    )
    spoilt = np.zeros(y.shape[:3], np.bool_)
    pointers = tuple(
        0 if each is None else each.data_ptr()
        for each in (x, transformed, bias, residual, y, scratch)
    )
    winograd.convolve(
        (threads, tiles, block, splits, scratch.size(1)),
        (*pointers, spoilt.ctypes.data),
        tuple(x.shape),
        tuple(y.shape),
        0.0 if relu else -inf,
    )
    if not spoilt.any():
        return result, False
    windows = F.pad(x, (0, 0) + (padding,) * 4).unfold(1, 3, 1).unfold(2, 3, 1)
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    for places in torch.from_numpy(spoilt).nonzero().split(_WINDOWS_AT_ONCE):
        at = places.unbind(1)
        exact = F.linear(windows.movedim(3, -1)[at].flatten(1), matrix, bias)
        exact = exact if residual is None else exact + residual[at]
        y[at] = exact.relu_() if relu else exact
    return result, True


def weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """That of a 3×3 convolution's weight, from its input and its output's gradient."""
    x, gradient, threads = (
        _channels_last(x),
        _channels_last(gradient),
        compiling.threads(),
    )
    (batch, height, width, filters), channels = gradient.shape, x.size(3)
    tiles = batch * ceil(height / 4) * ceil(width / 4)
    block = min(
        ceil(tiles / threads), 64 if channels * filters <= _SMALL_WEIGHTS else 128
    )
    planes = (
        block * (channels + LANES + PANEL)
        + (channels + winograd.ROWS) * PANEL
        + 3 * LANES
    )
    scratch = buffers.empty(threads, winograd.POINTS * planes)
    totals = buffers.empty(
        threads, ceil(filters / PANEL), 3, 3, channels, PANEL
    ).zero_()
    pointers = tuple(each.data_ptr() for each in (x, gradient, totals, scratch))
    winograd_gradient.weight_gradient(
        (threads, tiles, block, scratch.size(1)),
        pointers,
        tuple(x.shape),
        tuple(gradient.shape),
    )
    return totals.sum(0).permute(0, 4, 3, 1, 2).flatten(0, 1)[:filters]


def output_shape(conv: Any, x: Tensor) -> tuple[int, ...]:
    return (
        len(x),
        conv.out_channels,
        *(size + 2 * conv.padding[0] - 2 for size in x.shape[2:]),
    )


class Winograd(Prepared):
    plain: Fused

    @staticmethod
    def suits(fused: Fused) -> bool:
        return suits_winograd(fused.layer)

    def prepare(self) -> tuple[Tensor, Tensor]:
        conv: Any = self.plain.layer
        bias = (
            conv.weight.new_zeros(conv.out_channels)
            if conv.bias is None
            else conv.bias.detach()
        )
        return winograd_weights(conv.weight.detach()), bias

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        conv: Any = self.plain.layer
        shape = output_shape(conv, x)
        fits = residual is None or (
            takes(residual, shape[1]) and residual.shape == shape
        )
        if not (takes(x, conv.in_channels) and fits and min(shape) > 0):
            return self.plain.forward(x, residual)
        relu = self.plain.activation_name == "relu"
        transformed, bias = self.prepared
        y, _ = convolve(
            x, conv.weight, transformed, bias, conv.padding[0], residual, relu
        )
        return y if relu else self.plain.activate(y)


@compiling.Kernel
def _max_pool(
    x: int, y: int, x_shape: Any, y_shape: Any, kernel: Any, stride: Any, padding: Any
) -> None:
    _, height, width, channels = x_shape
    batch, down, across, _ = y_shape
    for line in numba.prange(batch * down):
        sample, top = int64(line) // down, int64(line) % down * stride[0] - padding[0]
        for column in range(across):
            left = column * stride[1] - padding[1]
            for channel in range(0, channels, LANES):
                best = fill(-inf)
                for i in range(max(top, 0), min(top + kernel[0], height)):
                    for j in range(max(left, 0), min(left + kernel[1], width)):
                        best = maximum(
                            best,
                            load(
                                x,
                                ((sample * height + i) * width + j) * channels
                                + channel,
                            ),
                        )
                store(y, (int64(line) * across + column) * channels + channel, best)


class MaxPool(nn.Module):
    """PyTorch's also works out where each maximum was, which inference never needs."""

    def __init__(self, plain: nn.MaxPool2d, channels: int) -> None:
        super().__init__()
        self.plain, self.channels = plain, channels
        self.window = Window.of(
            2, plain.kernel_size, plain.stride, plain.padding, ceil=plain.ceil_mode
        )

    @staticmethod
    def suits(pool: nn.Module | None, channels: int) -> bool:
        return (
            type(pool) is nn.MaxPool2d
            and pool.dilation == 1
            and not pool.return_indices
            and channels % LANES == 0
        )

    def forward(self, x: Tensor) -> Tensor:
        if (
            not takes(x, self.channels)
            or min(sizes := self.window.slide(tuple(x.shape[2:]))) < 1
        ):
            pooled: Tensor = self.plain(x)
            return pooled
        x = _channels_last(x)
        y = buffers.empty(len(x), *sizes, self.channels)
        _max_pool(
            x.data_ptr(),
            y.data_ptr(),
            tuple(x.shape),
            tuple(y.shape),
            *self.window[:3],
        )
        return y.permute(0, 3, 1, 2)


@compiling.Kernel
def _row_products(
    x: int, weight: int, bias: Any, y: Any, width: int, threads: int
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
                    for output in (a, b, c, d):
                        prefetch(weight, output * width + at + _AHEAD)
                    sum_a = sum_a + given * load(weight, a * width + at)
                    sum_b = sum_b + given * load(weight, b * width + at)
                    sum_c = sum_c + given * load(weight, c * width + at)
                    sum_d = sum_d + given * load(weight, d * width + at)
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
        pointers = x.data_ptr(), self._weight.data_ptr()
        _row_products(*pointers, self._bias, y, width, compiling.threads())
        return torch.from_numpy(y.reshape(*leading, outputs))
