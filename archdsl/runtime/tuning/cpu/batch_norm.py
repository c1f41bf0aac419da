"""Batch norm in training, on channels-last maps. Importing this needs the `fast` extra."""

from typing import Any

import torch
from numba import int64, prange
from torch import Tensor

from archdsl.runtime.tuning.cpu import buffers, compiling
from archdsl.runtime.tuning.cpu.compiling import Kernel, stage
from archdsl.runtime.tuning.cpu.vectors import LANES, fill, load_first, store_first

is_forked = compiling.is_forked

# Sums over this many pixels are made apart, which keeps their rounding small.
_PIXELS = 64


@stage
def _visit(part: int, pointers: Any, pixels: int, channels: int, writes: bool) -> None:
    a, x, vectors, out = pointers
    zero = fill(0)
    for channel in range(0, channels, LANES):
        left = channels - channel
        mean = load_first(vectors, channel, left, zero)
        p = load_first(vectors, channels + channel, left, zero)
        q = load_first(vectors, 2 * channels + channel, left, zero)
        r = load_first(vectors, 3 * channels + channel, left, zero)
        total = products = zero
        for pixel in range(part * _PIXELS, min((part + 1) * _PIXELS, pixels)):
            at = pixel * channels + channel
            centred = load_first(x, at, left, zero) - mean
            value = p * load_first(a, at, left, zero) + q * centred + r
            if writes:
                store_first(out, at, left, value)
            total, products = total + value, products + value * centred
        if not writes:
            store_first(out, 2 * part * channels + channel, left, total)
            store_first(out, (2 * part + 1) * channels + channel, left, products)


@Kernel
def _pass(pointers: Any, pixels: int, channels: int, writes: bool) -> None:
    for part in prange((pixels + _PIXELS - 1) // _PIXELS):
        _visit(int64(part), pointers, pixels, channels, writes)


def _combined(a: Tensor, x: Tensor, *vectors: Tensor, sums: bool = False) -> Tensor:
    """v = p·a + q·(x − mean) + r, for each channel's mean, p, q and r; or the sums of v and v·(x − mean)."""
    (batch, channels, height, width), stacked = x.shape, torch.stack(vectors)
    pixels = batch * height * width
    if sums:
        out = buffers.empty(-(-pixels // _PIXELS), 2, channels)
    else:
        out = buffers.channels_last(batch, channels, height, width)
    _pass(
        tuple(each.data_ptr() for each in (a, x, stacked, out)),
        pixels,
        channels,
        not sums,
    )
    return out.sum(0) if sums else out


class BatchNorm(torch.autograd.Function):
    """Gives the normalised map, and the batch's mean and variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        zero, one, pixels = (
            torch.zeros_like(bias),
            torch.ones_like(bias),
            x.numel() // len(bias),
        )
        mean = _combined(x, x, zero, one, zero, zero, sums=True)[0] / pixels
        variance = _combined(x, x, mean, zero, one, zero, sums=True)[1] / pixels
        scale = (variance + eps).rsqrt()
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.mark_non_differentiable(mean, variance)
        ctx.eps = eps
        return _combined(x, x, mean, zero, weight * scale, bias), mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Any:
        x, weight, mean, scale = ctx.saved_tensors
        # A gradient of the gradient needs operations that autograd knows.
        if torch.is_grad_enabled() or is_forked() or not buffers.is_plain(gradient):
            statistics = None, None, mean, scale, True, ctx.eps
            wanted = list(ctx.needs_input_grad[:3])
            return *torch.ops.aten.native_batch_norm_backward(
                gradient, x, weight, *statistics, wanted
            ), None
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        zero, pixels = torch.zeros_like(mean), x.numel() // len(mean)
        total, products = _combined(gradient, x, mean, zero + 1, zero, zero, sums=True)
        gain = weight * scale
        slope, shift = -gain * scale**2 * products / pixels, -gain * total / pixels
        return (
            _combined(gradient, x, mean, gain, slope, shift),
            products * scale,
            total,
            None,
        )
