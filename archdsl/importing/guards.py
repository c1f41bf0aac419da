"""What a model can do, beside its operations, that a trace would miss."""

from collections.abc import Iterable

import torch

from archdsl.importing.readers.table import Context

_DRAWS = (
    "rand",
    "randn",
    "randint",
    "randperm",
    "bernoulli",
    "uniform",
    "normal",
    "multinomial",
)


def check_constant(
    c: Context, function: str, reads_data: bool, tensors: list[torch.Tensor]
) -> None:
    """A value that does not come from the input is taken as fixed, so it must be."""
    if function.strip("_").removesuffix("_like") in _DRAWS:
        c.refuse(
            "the model draws random numbers here, which a spec would hold as constants",
            'Use nn.Dropout, or torchvision.ops.StochasticDepth(p, "row") to skip a branch.',
        )
    in_place = function.endswith("_") and not function.endswith("__")
    writes = in_place or function in ("__set__", "__setitem__")
    if (reads_data or writes) and tensors and c.is_learned(tensors[0]):
        c.refuse(
            "the model reads or changes a parameter's values as it runs",
            "Do that in the training loop instead.",
        )


def check_gradient(c: Context, tensors: list[torch.Tensor]) -> None:
    # PyTorch also turns gradients off inside the forward of an autograd.Function.
    if (
        c.training
        and not torch.is_grad_enabled()
        and any(each.requires_grad for each in tensors)
    ):
        c.refuse(
            "this runs under no_grad or in an autograd.Function, but a spec has the usual gradients",
            "Import it as ordinary operations, and freeze weights in the loaded model. "
            "For checkpoint, pass use_reentrant=False.",
        )


def overlapping(
    tensor: torch.Tensor, others: Iterable[torch.Tensor]
) -> list[torch.Tensor]:
    """The other tensors that change when this one is changed in place."""
    storage = tensor.untyped_storage()
    views = [
        each
        for each in others
        if each is not tensor
        and each.untyped_storage().data_ptr() == storage.data_ptr()
    ]
    if not views:
        return []
    changed = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=torch.bool)

    def cells(view: torch.Tensor) -> torch.Tensor:
        return changed.as_strided(view.shape, view.stride(), view.storage_offset())

    cells(tensor).fill_(True)
    return [each for each in views if cells(each).any()]
