"""What equations need beyond PyTorch's own functions."""

import torch
from torch import Tensor, nn


def float_dtype(module: nn.Module) -> torch.dtype:
    """The dtype of a module's weights."""
    weight = next(module.parameters(), None)
    return torch.get_default_dtype() if weight is None else weight.dtype


def loaded(buffer: Tensor, name: str) -> Tensor:
    """A buffer that starts as NaN, and gets its values from a checkpoint."""
    has_values = ~buffer.flatten()[0].isnan()
    message = f"the buffer {name} has no values: load the weights first"
    # A failed assertion on a GPU would spoil the process's CUDA context.
    if not buffer.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(has_values, message)
    elif not has_values:
        raise RuntimeError(message)
    return buffer
