"""What equations need beyond PyTorch's own functions."""

import torch
from torch import Tensor, nn


def float_dtype(module: nn.Module) -> torch.dtype:
    """The dtype of a module's weights."""
    weight = next(module.parameters(), None)
    return torch.get_default_dtype() if weight is None else weight.dtype


def loaded(buffer: Tensor, name: str) -> Tensor:
    """A buffer that starts as NaN, and gets its values from a checkpoint."""
    is_real = not (buffer.is_meta or torch.compiler.is_compiling())
    if is_real and buffer.flatten()[0].isnan():
        raise RuntimeError(f"the buffer {name} has no values: load the weights first")
    return buffer
