"""Faster forms of layers for training on the CPU. Each has the state of the layer that it replaces."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.runtime.tuning.cpu import buffers
from archdsl.runtime.tuning.cpu.selection import optional
from archdsl.runtime.tuning.eager import is_eager

_MANY_WEIGHTS = 1 << 21


def forms_of(layer: nn.Module) -> list[type[nn.Module]]:
    if type(layer) is nn.Linear:
        return [ConvolvingLinear] + [WideLinear] * (
            layer.weight.numel() >= _MANY_WEIGHTS
        )
    if type(layer) is nn.BatchNorm2d and layer.affine:
        return [OwnBatchNorm2d] * bool(optional("batch_norm"))
    if type(layer) is not nn.Conv2d or layer.kernel_size == (1, 1):
        return []
    winograd = optional("winograd")
    return [ChannelsFirstConv2d] + [WinogradConv2d] * bool(
        winograd and winograd.suits_winograd(layer)
    )


class ChannelsFirstConv2d(nn.Conv2d):
    """Where the weights outweigh the map, it is cheaper to rearrange the map than them."""

    def forward(self, x: Tensor) -> Tensor:
        if not (is_eager(x) and x.is_cpu and x.dim() == 4):
            return super().forward(x)
        y = super().forward(x.contiguous())
        return y.contiguous(memory_format=torch.channels_last)


class OwnBatchNorm2d(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Any:
        kernels = optional("batch_norm") if buffers.is_plain(x) else None
        if not (
            kernels
            and self.training
            and self.momentum is not None
            and all(map(buffers.is_plain, (self.weight, self.bias)))
            and x.is_contiguous(memory_format=torch.channels_last)
            and x.size(1) == self.num_features < x.numel()
        ):
            return super().forward(x)
        y, mean, variance = kernels.BatchNorm.apply(x, self.weight, self.bias, self.eps)
        if self.track_running_stats:
            held: Any = self
            pixels = x.numel() // self.num_features
            held.running_mean.lerp_(mean, self.momentum)
            held.running_var.lerp_(variance * pixels / (pixels - 1), self.momentum)
            held.num_batches_tracked += 1
        return y


class ConvolvingLinear(nn.Linear):
    """A linear layer as a 1×1 convolution, which reaches oneDNN where a matrix product would not."""

    def forward(self, x: Tensor) -> Tensor:
        if not (is_eager(x) and x.is_cpu and x.dim() > 1 and x.numel()):
            return super().forward(x)
        rows = x.reshape(1, 1, -1, x.size(-1)).permute(0, 3, 1, 2)
        y = F.conv2d(rows, self.weight[:, :, None, None], self.bias)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class WideLinear(nn.Linear):
    """A linear layer that reuses the memory of its weight's gradient.

    In a small batch, most of a wide layer's step goes to getting fresh pages for its weight's gradient.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (buffers.is_plain(x) and x.dim() == 2):
            return super().forward(x)
        y: Tensor = _WideLinear.apply(x, self.weight, self.bias)
        return y


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        # A gradient of the gradient cannot go through `out`.
        fresh = needs[1] and buffers.is_plain(gradient) and not torch.is_grad_enabled()
        out = buffers.empty(*weight.shape) if fresh else None
        return (
            gradient @ weight if needs[0] else None,
            torch.mm(gradient.T, x, out=out) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )


class WinogradConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        winograd = optional("winograd") if buffers.is_plain(self.weight) else None
        if not (
            winograd
            and winograd.takes(x, self.in_channels)
            and min(winograd.output_shape(self, x)) > 0
        ):
            return super().forward(x)
        y: Tensor = _Winograd.apply(x, self.weight, self.bias, self.padding[0])
        return y


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int
    ) -> Any:
        winograd = optional("winograd")
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        shift = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
        y, ctx.has_outliers = winograd.convolve(
            x, weight, winograd.winograd_weights(weight), shift, padding
        )
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        winograd = optional("winograd")
        (x, weight), needs, padding = (
            ctx.saved_tensors,
            list(ctx.needs_input_grad[:3]),
            ctx.padding,
        )
        # A gradient of the gradient needs operations that autograd knows.
        # An outlier in the input would reach the weights even from where the loss ignores it.
        if (
            torch.is_grad_enabled()
            or ctx.has_outliers
            or not (winograd and winograd.takes(gradient, len(weight)))
        ):
            window = [1, 1], [padding] * 2, [1, 1], False, [0, 0], 1
            return *torch.ops.aten.convolution_backward(
                gradient, x, weight, [len(weight)], *window, needs
            ), None
        for_x = None
        if needs[0]:
            turned, shift = weight.transpose(0, 1).flip(2, 3), x.new_zeros(x.size(1))
            for_x, _ = winograd.convolve(
                gradient, turned, winograd.winograd_weights(turned), shift, 2 - padding
            )
        for_weight = winograd.weight_gradient(x, gradient) if needs[1] else None
        return for_x, for_weight, gradient.sum((0, 2, 3)) if needs[2] else None, None
