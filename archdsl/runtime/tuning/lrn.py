"""A faster LRN for the CPU, in inference and in training."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl.helpers.normalisation import LocalResponseNorm
from archdsl.runtime.tuning.eager import is_eager


class BandedLRN(LocalResponseNorm):
    """LRN whose sum over neighbouring channels is one 1×1 convolution with a banded weight."""

    band: Tensor
    offset: Tensor

    def __init__(self, channels: int, plain: Any) -> None:
        super().__init__(plain.n, plain.k, plain.alpha, plain.beta)
        band = (
            torch.ones(channels, channels)
            .triu(-(plain.n // 2))
            .tril((plain.n - 1) // 2)
        )
        self.register_buffer("band", band[:, :, None, None], persistent=False)
        self.register_buffer(
            "offset", torch.full((channels,), float(plain.k)), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        if not (is_eager(x) and x.is_cpu and x.dim() == 4):
            return super().forward(x)
        total = F.conv2d(self.alpha * x * x, self.band, self.offset)
        # Zero times infinity is NaN, so one square that overflows spoils every channel's sum.
        if not total[:, 0].isfinite().all():
            return super().forward(x)
        if self.beta != 0.75:
            return x * total.pow(-self.beta)
        root = total.rsqrt()
        return x * root * root.sqrt()
