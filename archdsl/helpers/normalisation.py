"""Norms over a feature axis that is not where PyTorch's own expect it, and the paper's LRN."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LocalResponseNorm(nn.Module):
    """x / (k + alpha * sum of x ** 2 over n neighbouring channels) ** beta.

    nn.LocalResponseNorm takes a mean where this takes a sum, so its alpha is n times larger.
    """

    def __init__(self, n: int, k: float, alpha: float, beta: float) -> None:
        super().__init__()
        self.n, self.k, self.alpha, self.beta = n, k, alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        margins = (0, 0) * (x.dim() - 2) + (self.n // 2, (self.n - 1) // 2)
        squares = F.pad(self.alpha * x * x, margins)
        windows = (squares[:, i : i + x.size(1)] for i in range(self.n))
        return x * (self.k + sum(windows)) ** -self.beta

    def extra_repr(self) -> str:
        return f"{self.n}, k={self.k}, alpha={self.alpha}, beta={self.beta}"


class ChannelsFirstLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ChannelsFirstRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class OffsetRMSNorm(nn.Module):
    """An RMS norm along `dim` that multiplies by offset + weight, which starts at 1."""

    def __init__(
        self, features: int, offset: float, eps: float | None = None, dim: int = -1
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((features,), 1.0 - offset))
        self.offset, self.eps, self.dim = float(offset), eps, dim

    def forward(self, x: Tensor) -> Tensor:
        # In 16 bits, adding the offset would round small weights away.
        dtype = torch.promote_types(x.dtype, torch.float32)
        factor = self.offset + self.weight.to(dtype)
        y = F.rms_norm(
            x.movedim(self.dim, -1).to(dtype), factor.shape, factor, self.eps
        )
        return y.movedim(-1, self.dim).to(x.dtype)


class FeaturesLastBatchNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view_as(x)


class FeaturesLastInstanceNorm(nn.InstanceNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1, -2).mT).mT.reshape_as(x)


class FeaturesLastGroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)
