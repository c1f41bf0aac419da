"""Run the part of a net with the largest maps a few samples at a time.

A whole batch of them falls out of the cache, and past 32 MB the allocator gets each from the
system afresh, which costs as much as a convolution.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.tuning.program import Op, Program

_LARGEST_BYTES = 14 << 20


class Sliced(nn.Module):
    def __init__(self, part: nn.Module, samples: int) -> None:
        super().__init__()
        self.part, self.samples = part, samples

    def forward(self, *inputs: Tensor) -> Any:
        if len(inputs[0]) <= self.samples or any(
            len(x) != len(inputs[0]) for x in inputs
        ):
            return self.part(*inputs)
        results = [
            self.part(*pieces)
            for pieces in zip(*(x.split(self.samples) for x in inputs))
        ]
        return tuple(map(torch.cat, zip(*results)))


def plan(program: Program, batch: int, dtype: torch.dtype) -> tuple[list[Op], int]:
    """The leading operations to run in slices, and how many samples a slice has."""
    ops = list(program)
    if not all(map(_treats_samples_apart, ops)):
        return [], batch
    sizes = [prod(op.node.shape) * dtype.itemsize for op in ops if op.node]
    large = [
        position for position, size in enumerate(sizes) if batch * size > _LARGEST_BYTES
    ]
    if not large or batch == 1:
        return [], batch
    # The part ends where nothing large is still needed, so that only small tensors are joined.
    end = max(
        large[-1],
        *(ops.index(user) for position in large for user in ops[position].users),
    )
    return ops[: end + 1], max(_LARGEST_BYTES // max(sizes), 1)


def _treats_samples_apart(op: Op) -> bool:
    if not op.is_built_in:
        return False
    return op.kind != "BN" or getattr(op.module, "running_mean", None) is not None
