"""Picking values along an axis."""

import torch
from torch import Tensor


def gather(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """Like `take_along_dim`, but a place that is out of range is an error and does not wrap."""
    index = torch.where(index < 0, index + x.size(dim), index)
    shapes = (t.narrow(dim, 0, 1).shape for t in (x, index))
    sizes = list(torch.broadcast_shapes(*shapes))
    sizes[dim] = -1
    return x.expand(sizes).gather(dim, index.expand(sizes))
