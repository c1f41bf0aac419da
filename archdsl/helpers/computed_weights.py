"""Layers that are given their weight at each call: one for all samples, or one for each."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.helpers.same_padding import causal_margins, reach_of, same_margins


def new_bias(features: int, fan_in: int) -> nn.Parameter:
    """It starts as that of PyTorch's own layers does."""
    bound = 1 / math.sqrt(fan_in)
    return nn.Parameter(torch.empty(features).uniform_(-bound, bound))


def for_each_axis(value: int | Sequence[int], rank: int) -> list[int]:
    return [value] * rank if isinstance(value, int) else list(value)


def both_sides(padding: Sequence[int]) -> list[int]:
    """The argument of F.pad for a convolution's padding."""
    return [cells for cells in reversed(padding) for _ in range(2)]


class ComputedLinear(nn.Module):
    """A linear layer that owns only its bias."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.bias = new_bias(out_features, in_features) if bias else None

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = weight.to(x.dtype)
        if weight.dim() == 2:
            return F.linear(x, weight, self.bias)
        y = torch.einsum("b...i,boi->b...o", x, weight)
        return y if self.bias is None else y + self.bias


class ComputedConv(nn.Module):
    """A convolution that owns only its bias."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        same: bool = False,
        causal: bool = False,
        padding_mode: str | None = None,
    ) -> None:
        super().__init__()
        self.rank, self.groups = len(kernel_size), groups
        self.kernel_size = kernel_size
        self.stride = for_each_axis(stride, self.rank)
        self.padding = for_each_axis(padding, self.rank)
        self.dilation = for_each_axis(dilation, self.rank)
        self.same = same
        self.causal = causal
        self.padding_mode = padding_mode
        fan_in = in_channels // groups * math.prod(kernel_size)
        self.bias = new_bias(out_channels, fan_in) if bias else None

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        padding = self.padding
        if self.same:
            margins = same_margins(x, reach_of(self), self.stride)
            x = F.pad(x, margins, self.padding_mode or "constant")
        if self.causal:
            x = F.pad(x, causal_margins(self), self.padding_mode or "constant")
        if self.padding_mode:
            x = F.pad(x, both_sides(padding), self.padding_mode)
            padding = [0] * self.rank
        weight = weight.to(x.dtype)
        if weight.dim() == x.dim():
            convolve = (F.conv1d, F.conv2d, F.conv3d)[self.rank - 1]
            return convolve(
                x, weight, self.bias, self.stride, padding, self.dilation, self.groups
            )
        y = self.convolve_each_sample(F.pad(x, both_sides(padding)), weight)
        return y if self.bias is None else y + self.bias.view(-1, *[1] * self.rank)

    def convolve_each_sample(self, x: Tensor, weight: Tensor) -> Tensor:
        """As a product of matrices. A group for each sample would fix the batch size in ONNX."""
        for axis, (reach, step) in enumerate(zip(reach_of(self), self.stride), start=2):
            x = x.unfold(axis, reach, step)[..., :: self.dilation[axis - 2]]
        sizes = x.shape[2 : 2 + self.rank]
        # From [batch, channels, positions, kernel] to [batch, group, inputs, positions].
        patches = x.flatten(-self.rank).flatten(2, -2).mT
        patches = patches.unflatten(1, (self.groups, -1)).flatten(2, 3)
        y = weight.flatten(2).unflatten(1, (self.groups, -1)) @ patches
        return y.flatten(1, 2).reshape(x.size(0), weight.size(1), *sizes)
