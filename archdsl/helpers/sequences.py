"""Position encodings and the class token."""

import torch
from torch import Tensor, nn


class PositionEmbedding(nn.Module):
    """Adds a learned vector to each position."""

    def __init__(self, length: int, dim: int, *, exact: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(length, dim), std=0.02))
        self.length = length
        self.exact = exact

    def forward(self, x: Tensor) -> Tensor:
        fits = x.size(1) == self.length if self.exact else x.size(1) <= self.length
        torch._assert(
            fits, f"the position embedding was built for {self.length} tokens"
        )
        return x + self.weight[: x.size(1)]


class PrependToken(nn.Module):
    """Puts a learned class token before the others."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, dim))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.weight.expand(x.size(0), -1, -1), x], dim=1)


def sinusoids(values: Tensor, dim: int) -> Tensor:
    """The sine and cosine of each value at dim // 2 rates, shaped [..., dim // 2, 2]."""
    angles = values * 10000 ** -(torch.arange(0, dim, 2, device=values.device) / dim)
    return torch.stack([angles.sin(), angles.cos()], dim=-1)


def add_sinusoids(x: Tensor) -> Tensor:
    positions = torch.arange(x.size(1), device=x.device)[:, None]
    return x + sinusoids(positions, x.size(2)).flatten(1).to(x.dtype)


def encode_time_step(t: Tensor, dim: int) -> Tensor:
    encoded = sinusoids(t, dim).mT.flatten(1)
    return encoded.to(t.dtype) if t.is_floating_point() else encoded
