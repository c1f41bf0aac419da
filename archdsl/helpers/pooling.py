"""Pools over the positions that a mask keeps. Where it keeps none, they give 0."""

import torch
from torch import Tensor, nn


class MaskedPool(nn.Module):
    """`dim` is the axis of the features."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def filled(self, x: Tensor, mask: Tensor, value: float) -> tuple[Tensor, Tensor]:
        """The tokens of x with `value` in those that are left out, and which of them are kept."""
        kept = mask.flatten(1)[..., None] != 0
        return x.movedim(self.dim, -1).flatten(1, -2).masked_fill(~kept, value), kept


class MaskedMean(MaskedPool):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x, kept = self.filled(x, mask, 0)
        # A sum or a count could overflow 16 bits.
        share = kept.to(x.dtype).mean(dim=1)
        return x.mean(dim=1) / share.masked_fill(share == 0, 1)


class MaskedMax(MaskedPool):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x, kept = self.filled(x, mask, -torch.inf)
        return x.amax(dim=1).masked_fill(~kept.any(dim=1), 0)


class MaskedSum(MaskedPool):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x, _ = self.filled(x, mask, 0)
        return x.sum(dim=1)
