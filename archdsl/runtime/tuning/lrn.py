"""A faster LRN, for any device, in inference and in training."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class BandedLRN(nn.Module):
    """LRN whose sum over neighbouring channels is one 1×1 convolution with a banded weight."""

    band: Tensor
    offset: Tensor

    def __init__(self, channels: int, plain: Any) -> None:
        super().__init__()
        band = (
            torch.ones(channels, channels)
            .triu(-(plain.n // 2))
            .tril((plain.n - 1) // 2)
        )
        self.register_buffer("band", band[:, :, None, None], persistent=False)
        self.register_buffer(
            "offset", torch.full((channels,), float(plain.k)), persistent=False
        )
        self.alpha, self.beta = plain.alpha, plain.beta

    def forward(self, x: Tensor) -> Tensor:
        total = F.conv2d(self.alpha * x * x, self.band, self.offset)
        if self.beta != 0.75:
            return x * total.pow(-self.beta)
        root = total.rsqrt()
        return x * root * root.sqrt()
