"""Notice what a model does beside its operations, which a graph cannot hold."""

from collections.abc import Mapping
from typing import Any

import torch

from archdsl.runtime.examples import results, storage_of
from archdsl.runtime.tracing import frames, mistakes, sizes
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import Unreadable

_DRAWS = "rand randn randint randperm bernoulli uniform normal multinomial".split()  # noqa: SIM905
READS_DATA = """__bool__ __int__ __float__ __index__ __array__ item tolist numpy equal allclose
    is_nonzero __contains__""".split()  # noqa: SIM905
TESTS = ("__bool__", "__contains__")
_ASSIGNS = """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __iand__
    __ior__""".split()  # noqa: SIM905


def writes(function: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call changes its first argument in place."""
    is_marked = function.endswith("_") and not function.endswith("__")
    return is_marked or function in _ASSIGNS or bool(kwargs.get("inplace"))


def check(r: Recording, function: str, tensors: list[torch.Tensor]) -> None:
    views = [r.traced[each] for each in tensors if each in r.traced]
    reads = function in READS_DATA
    changes = function == "__set__" or writes(function, {})
    if function == "register_hook":
        what = "a hook on this tensor may change its gradient"
        r.miss(Unreadable(what, "Remove it for the import."))
    elif (reads or changes) and any(map(r.is_stored, tensors[:1])):
        what = "the model reads or changes a parameter's values as it runs"
        cure = "Do that in the training loop instead."
        r.miss(Unreadable(what, cure))
    elif reads and any(view.base in r.learned for view in views):
        r.miss(BRANCHES)
    elif reads and any(view.base in r.from_input for view in views):
        if function in TESTS:
            r.trace.mask_tests[frames.models_line()] = r.place()
        else:
            r.miss(BRANCHES)
    elif reads and tensors[0] in r.drawn:
        r.miss(mistakes.DRAWS, r.drawn[tensors[0]])


BRANCHES = Unreadable(
    "the model reads a tensor's values, as in control flow that depends on data",
    "Move that out of the model, into the code that calls it.",
)


def note_draws(
    r: Recording, function: str, args: Any, outputs: list[torch.Tensor]
) -> None:
    """Mark what comes from random numbers alone. `rand() < 0`, for a rate of 0, does not."""
    is_drawn = function.strip("_").removesuffix("_like") in _DRAWS
    earlier = [r.drawn[each] for each in results(args) if each in r.drawn]
    is_never = function.strip("_") == "lt" and not results(args[1:]) and args[1] == 0
    if (is_drawn or earlier) and not is_never:
        r.drawn.update((each, (earlier or [r.place()])[0]) for each in outputs)


def note_length_test(r: Recording, function: str, args: Any) -> None:
    """A model may compare a length that it holds in a tensor, as in `positions.max() + 1 > 4096`."""
    match args:
        case [torch.Tensor() as x, int() | float() as bound] if (
            x.numel() == 1 and x in r.traced
        ):
            if (
                r.is_constant(r.traced[x])
                and r.traced[x].base in r.sized
                and not x.is_meta
            ):
                r.trace.guards += sizes.guards_of(
                    function.strip("_"), x.item(), sizes.plain(bound)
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
    for each in views:
        if not cells(each).any():
            continue
        if r.is_constant(r.traced[each]) and tensor not in r.traced:
            # It is read again from its new values.
            del r.traced[each]
        else:
            r.overwritten[each] = r.place()
