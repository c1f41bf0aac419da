"""Small layers that act on one tensor."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FlattenLinear(nn.Linear):
    """A linear layer over all the values of a feature map."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1))


class StochasticDepth(nn.Module):
    """In training, zeroes each whole sample with probability p."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        ones = x.new_ones((x.size(0),) + (1,) * (x.dim() - 1))
        return x * F.dropout(ones, self.p)


class FeaturesLastDropout(nn.Dropout1d):
    """In training, zeroes each feature at all the positions of a sample."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1, -2).mT).mT.reshape_as(x)


class FeaturesLastPReLU(nn.PReLU):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view_as(x)


class LayerScale(nn.Module):
    """A learned factor for each feature along `dim`."""

    def __init__(self, features: int, value: float, dim: int = -1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((features,), float(value)))
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return (x.movedim(self.dim, -1) * self.weight).movedim(-1, self.dim)


class FixedAffine(nn.Module):
    """A fixed x * mul + add, with a value for each feature along `dim`."""

    mul: Tensor
    add: Tensor

    def __init__(
        self, mul: float | Sequence[float], add: float | Sequence[float], dim: int = -1
    ) -> None:
        super().__init__()
        dtype = torch.get_default_dtype()
        self.register_buffer("mul", torch.tensor(mul, dtype=dtype), persistent=False)
        self.register_buffer("add", torch.tensor(add, dtype=dtype), persistent=False)
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return (x.movedim(self.dim, -1) * self.mul + self.add).movedim(-1, self.dim)


def center_crop(x: Tensor, size: Sequence[int]) -> Tensor:
    for axis, cells in enumerate(size, start=2):
        x = x.narrow(axis, (x.size(axis) - cells) // 2, cells)
    return x
