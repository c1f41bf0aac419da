"""Tell an ordinary call from one that PyTorch is tracing or transforming.

Kernels that read a tensor's memory are invisible to PyTorch. A trace would record their
result as a constant, and a derivative through them would be zero.
"""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_eager(x: object) -> bool:
    """Whether `x` is a dense tensor with its own memory, whose operations simply run."""
    return (
        not torch.compiler.is_compiling()
        and isinstance(x, Tensor)
        and type(x) in (Tensor, nn.Parameter)
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and forward_ad._current_level < 0
        and torch._C._has_storage(x)
    )
