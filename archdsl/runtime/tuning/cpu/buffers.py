"""Float32 memory from NumPy, which asks for huge pages, so that a large block faults in far sooner."""

from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from archdsl.runtime.tuning.eager import is_eager

_LINE = 16
_LEAST_FOR_HUGE_PAGES = 1 << 20


def array(*shape: int) -> NDArray[np.float32]:
    """An array that starts on a cache line."""
    spare = np.empty(prod(shape) + _LINE, np.float32)
    start = -spare.ctypes.data // 4 % _LINE
    return spare[start : start + prod(shape)].reshape(shape)


def empty(*shape: int) -> torch.Tensor:
    if prod(shape) < _LEAST_FOR_HUGE_PAGES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.from_numpy(array(*shape))


def channels_last(batch: int, channels: int, *sizes: int) -> torch.Tensor:
    """An empty tensor with its channels last in memory.

    PyTorch sees no view in it: autograd forbids changing a view that a custom function has returned.
    """
    return torch.from_numpy(
        array(batch, *sizes, channels).transpose(0, -1, *range(1, len(sizes) + 1))
    )


def is_plain(x: torch.Tensor) -> bool:
    """Whether a tensor is float32 in the CPU's memory, and nothing is tracing or casting it."""
    return (
        is_eager(x)
        and not torch.is_autocast_enabled("cpu")
        and x.is_cpu
        and x.dtype is torch.float32
    )
