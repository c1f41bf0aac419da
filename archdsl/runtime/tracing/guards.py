"""Notice what a model does beside its operations, which a graph cannot hold."""

from collections.abc import Mapping
from typing import Any

import torch

from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing.recording import Recording

_DRAWS = "rand randn randint randperm bernoulli uniform normal multinomial".split()  # noqa: SIM905
_READS_DATA = """__bool__ __int__ __float__ __index__ __array__ item tolist numpy equal allclose
    is_nonzero""".split()  # noqa: SIM905
_ASSIGNS = """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __iand__
    __ior__""".split()  # noqa: SIM905


def writes(function: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call changes its first argument in place."""
    is_marked = function.endswith("_") and not function.endswith("__")
    return is_marked or function in _ASSIGNS or bool(kwargs.get("inplace"))


def check(
    r: Recording, function: str, tensors: list[torch.Tensor], on_input: bool
) -> None:
    """`on_input` says whether any of the tensors comes from the model's input."""
    touches_values = function in (*_READS_DATA, "__set__") or writes(function, {})
    if on_input and function == "register_hook":
        r.miss(
            "a hook on this tensor may change its gradient", "Remove it for the import."
        )
    elif on_input and function in _READS_DATA:
        r.miss(
            "the model reads a tensor's values, as in control flow that depends on data",
            "Move that out of the model, into the code that calls it.",
        )
    elif not on_input and function.strip("_").removesuffix("_like") in _DRAWS:
        r.miss(
            "the model draws random numbers here, which a spec would hold as constants",
            'Use nn.Dropout, or torchvision.ops.StochasticDepth(p, "row") to skip a branch.',
        )
    elif touches_values and tensors and r.is_learned(tensors[0]):
        r.miss(
            "the model reads or changes a parameter's values as it runs",
            "Do that in the training loop instead.",
        )


def note_gradient(r: Recording, tensors: list[torch.Tensor]) -> None:
    # PyTorch also turns gradients off inside the forward of an autograd.Function.
    is_off = r.training and not torch.is_grad_enabled()
    if is_off and any(each.requires_grad for each in tensors):
        r.trace.without_gradient.append(r.place())


def note_write(r: Recording, tensor: torch.Tensor) -> None:
    """Mark the other traced tensors that have changed with this one."""
    storage = storage_of(tensor)
    views = [x for x in r.traced if x is not tensor and storage_of(x) == storage]
    if not views:
        return
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    changed = torch.zeros(size, dtype=torch.bool)

    def cells(view: torch.Tensor) -> torch.Tensor:
        return changed.as_strided(view.shape, view.stride(), view.storage_offset())

    cells(tensor).fill_(True)
    r.overwritten.update((each, r.place()) for each in views if cells(each).any())
