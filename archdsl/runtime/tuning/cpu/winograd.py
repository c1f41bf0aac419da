"""Convolutions by Winograd's transforms. Importing this needs the `fast` extra."""

from math import ceil, inf, prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.runtime.tuning.cpu import buffers, compiling, winograd_gradient
from archdsl.runtime.tuning.cpu import winograd_kernels as kernels
from archdsl.runtime.tuning.cpu.vectors import (
    LANES,
    PANEL,
)
from archdsl.runtime.tuning.fused import Fused, Prepared

_SMALL_WEIGHTS = 128 * 128
_WINDOWS_AT_ONCE = 2048

is_forked = compiling.is_forked


def takes(x: Tensor, channels: int, rank: int = 2) -> bool:
    """Whether the kernels may read a tensor through its pointer."""
    return (
        buffers.is_plain(x)
        and x.dim() == rank + 2
        and x.size(1) == channels
        and x.numel() > 0
        and not is_forked()
    )


def suits_winograd(conv: Any) -> bool:
    return (
        type(conv) in (nn.Conv2d, nn.Conv3d)
        and ({*conv.kernel_size}, {*conv.stride, *conv.dilation, conv.groups})
        == ({3}, {1})
        and conv.padding in ((0, 0), (1, 1), (1, 1, 1))
        and conv.padding_mode == "zeros"
        and conv.in_channels % LANES == conv.out_channels % LANES == 0
        and conv.weight.dtype is torch.float32
    )


def winograd_weights(weight: Tensor) -> Tensor:
    if weight.dim() == 5:
        weight = weight.transpose(1, 2).flatten(1, 2)
    filters, channels = weight.shape[:2]
    if filters % PANEL:
        weight = F.pad(weight, (0,) * 7 + (-filters % PANEL,))
    by_panel = weight.unflatten(0, (-1, PANEL)).permute(0, 3, 4, 2, 1).contiguous()
    transformed = buffers.empty(len(by_panel), kernels.POINTS, channels, PANEL)
    kernels.transform_weights(
        by_panel.data_ptr(), transformed.data_ptr(), len(by_panel), channels
    )
    return transformed


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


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
    *outer, height, width, _ = x.shape
    frames, thickness = (x.size(1), 3) if x.dim() == 5 else (1, 1)
    channels, sizes = (
        thickness * x.size(-1),
        (height + 2 * padding - 2, width + 2 * padding - 2),
    )
    result = buffers.channels_last(len(x), filters, *outer[1:], *sizes)
    y = result.movedim(1, -1)
    residual = None if residual is None else _channels_last(residual)
    tiles = prod(outer) * ceil(sizes[0] / 4) * ceil(sizes[1] / 4)

    # Each block reads all the weights, so large weights want large blocks; small blocks stay in cache.
    most = 24 if channels * filters <= _SMALL_WEIGHTS else 66
    splits = min(len(transformed), max(threads // ceil(tiles / most), 1))
    blocks = ceil(ceil(tiles / most) * splits / threads) * threads // splits
    block = ceil(tiles / blocks / kernels.ROWS) * kernels.ROWS
    scratch = buffers.empty(
        threads, kernels.POINTS * (block * (channels + PANEL) + 2 * LANES)
    )
    spoilt = np.zeros(y.shape[:-1], np.bool_)
    pointers = tuple(
        0 if each is None else each.data_ptr()
        for each in (x, transformed, bias, residual, y, scratch)
    )
    kernels.convolve(
        (threads, tiles, block, splits, scratch.size(1), frames, thickness),
        (*pointers, spoilt.ctypes.data),
        (prod(outer), *x.shape[-3:]),
        (prod(outer), *y.shape[-3:]),
        0.0 if relu else -inf,
    )
    if not spoilt.any():
        return result, False
    windows = F.pad(x, (0, 0) + (padding,) * 2 * (x.dim() - 2))
    for axis in range(1, x.dim() - 1):
        windows = windows.unfold(axis, 3, 1)
    matrix = weight.movedim(1, -1).flatten(1)
    for places in torch.from_numpy(spoilt).nonzero().split(_WINDOWS_AT_ONCE):
        at = places.unbind(1)
        exact = F.linear(windows.movedim(x.dim() - 1, -1)[at].flatten(1), matrix, bias)
        exact = exact if residual is None else exact + residual[at]
        y[at] = exact.relu_() if relu else exact
    return result, True


def weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of a 3×3 convolution's weight, from its input and its output's gradient."""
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
        + (channels + kernels.ROWS) * PANEL
        + 3 * LANES
    )
    scratch = buffers.empty(threads, kernels.POINTS * planes)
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
        shape, rank = output_shape(conv, x), len(conv.kernel_size)
        fits = residual is None or (
            takes(residual, shape[1], rank) and residual.shape == shape
        )
        if not (takes(x, conv.in_channels, rank) and fits and min(shape) > 0):
            return self.plain.forward(x, residual)
        relu = self.plain.activation_name == "relu"
        transformed, bias = self.prepared
        y, _ = convolve(
            x, conv.weight, transformed, bias, conv.padding[0], residual, relu
        )
        return y if relu else self.plain.activate(y)
