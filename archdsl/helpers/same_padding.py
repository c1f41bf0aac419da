"""Padding that PyTorch's layers lack: TensorFlow's `same` at any stride, and `causal`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def same_margins(x: Tensor, reach: Sequence[int], stride: Sequence[int]) -> list[int]:
    """The argument of F.pad that gives ceil(size / stride). An odd cell goes at the end."""
    margins: list[int] = []
    for size, cells, step in zip(x.shape[2:], reach, stride):
        total = max((size + step - 1) // step * step - step + cells - size, 0)
        margins = [total // 2, total - total // 2, *margins]
    return margins


def reach_of(conv: Any) -> list[int]:
    """The cells that a kernel spans on each axis."""
    return [d * (k - 1) + 1 for k, d in zip(conv.kernel_size, conv.dilation)]


def pad_for(conv: Any, x: Tensor) -> Tensor:
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    return F.pad(x, same_margins(x, reach_of(conv), conv.stride), mode)


def causal_margins(conv: Any) -> list[int]:
    """The argument of F.pad that lets no output see a later cell."""
    return [cells for reach in reversed(reach_of(conv)) for cells in (reach - 1, 0)]


def pad_start(conv: Any, x: Tensor) -> Tensor:
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    return F.pad(x, causal_margins(conv), mode)


class CausalConv1d(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad_start(self, x))


class CausalConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad_start(self, x))


class CausalConv3d(nn.Conv3d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad_start(self, x))


class SameConv1d(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad_for(self, x))


class SameConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad_for(self, x))


class SameConv3d(nn.Conv3d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad_for(self, x))


def transpose_same(conv: Any, function: Any, x: Tensor) -> Tensor:
    """A transposed convolution that gives size * stride. An odd cell is cut from the end."""
    surplus = [reach - step for reach, step in zip(reach_of(conv), conv.stride)]
    missing = [max(-cells, 0) for cells in surplus]
    y: Tensor = function(
        x, conv.weight, conv.bias, conv.stride, 0, missing, conv.groups, conv.dilation
    )
    for axis, (cells, step) in enumerate(zip(surplus, conv.stride), start=2):
        y = y.narrow(axis, max(cells, 0) // 2, x.size(axis) * step)
    return y


class SameConvTranspose1d(nn.ConvTranspose1d):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return transpose_same(self, F.conv_transpose1d, x)


class SameConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return transpose_same(self, F.conv_transpose2d, x)


class SameConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return transpose_same(self, F.conv_transpose3d, x)


class SamePool(nn.Module):
    def __init__(self, kernel_size: Sequence[int], stride: Sequence[int]) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride

    def pool(self, function: Any, x: Tensor, fill: float) -> Tensor:
        x = F.pad(x, same_margins(x, self.kernel_size, self.stride), value=fill)
        pooled: Tensor = function(x, self.kernel_size, self.stride)
        return pooled


class SameMaxPool(SamePool):
    def forward(self, x: Tensor) -> Tensor:
        function = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(self.stride) - 1]
        return self.pool(function, x, -torch.inf)


class SameAvgPool(SamePool):
    """The padding does not count towards the mean."""

    def forward(self, x: Tensor) -> Tensor:
        function = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(self.stride) - 1]
        return self.pool(function, x, 0) / self.pool(
            function, torch.ones_like(x[:1, :1]), 0
        )
