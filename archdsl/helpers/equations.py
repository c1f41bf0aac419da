"""What equations need beyond PyTorch's own functions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def float_dtype(module: nn.Module) -> torch.dtype:
    """The dtype of a module's weights."""
    weight = next(module.parameters(), None)
    return torch.get_default_dtype() if weight is None else weight.dtype


def is_blank(buffer: Tensor) -> Tensor:
    """Until it is loaded, a buffer holds NaN or the lowest integer."""
    first = buffer.flatten()[0]
    if buffer.is_floating_point():
        return first.isnan()
    return first == torch.iinfo(first.dtype).min


def loaded(buffer: Tensor, name: str, source: str = "the weights") -> Tensor:
    """A buffer that gets its values from a checkpoint."""
    has_values = ~is_blank(buffer)
    message = f"the buffer {name} has no values: load {source} first"
    # A failed assertion on a GPU would spoil the process's CUDA context.
    if not buffer.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(has_values, message)
    elif not has_values:
        raise RuntimeError(message)
    return buffer


def within(x: Tensor, first: int, low: Sequence[int], high: Sequence[float]) -> Tensor:
    """`x`, if the sizes of its axes from `first` on are between these bounds."""
    for size, least, most in zip(x.shape[first:], low, high):
        message = f"this net takes only sizes from {least} to {most} here"
        torch._assert(least <= size <= most, message)
    return x
