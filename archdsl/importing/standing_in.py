"""The copy of a model that the importer runs, so that the user's own is left as it was."""

import copy
import inspect
from collections.abc import Mapping

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from archdsl.importing.errors import ImportRefused
from archdsl.runtime.tracing.constants import number

_NUDGE = 0.05


def stand_in(model: nn.Module) -> nn.Module:
    """A copy in float32 for inference, in which no zero or one in the weights can hide a layer.

    It is on the CPU, where it shares the model's large matrices if it can, or else on the meta device.
    """
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ImportRefused(
            "the model has lazy layers without weights; run it once first"
        )
    is_meta = any(each.is_meta for each in model.parameters())
    usable = [
        each
        for each in model.parameters()
        if each.dim() > 1
        and each.is_cpu
        and each.dtype is torch.float32
        and not each.is_inference()
        and not is_meta
        and each.amin() != each.amax()
    ]
    # New parameters on the same memory, so that the model's own code cannot freeze or replace the originals.
    aliases = {
        id(each): nn.Parameter(each.detach(), each.requires_grad) for each in usable
    }
    twin = _copied(model, aliases)
    if not any(each.requires_grad for each in twin.parameters()):
        # It was frozen as a whole for inference, which says nothing about how it trains.
        twin.requires_grad_()
    shared, generator = set(map(id, aliases.values())), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in (
            twin.float().parameters()
            if is_meta
            else twin.to("cpu", torch.float32).parameters()
        ):
            if (
                id(parameter) not in shared
                and parameter.is_cpu
                and parameter.is_floating_point()
            ):
                parameter.add_(
                    torch.randn(parameter.shape, generator=generator), alpha=_NUDGE
                )
    twin.eval()
    return twin


def pass_by_name(model: nn.Module, names: list[str]) -> None:
    """Inputs go by name if `forward` has all their names, and otherwise in order."""
    if inspect.signature(model.forward).parameters.keys() >= set(names):
        model.register_forward_pre_hook(
            lambda _, inputs, __: ((), dict(zip(names, inputs))), with_kwargs=True
        )


def put_batch_first(model: nn.Module) -> None:
    """Let a model that takes and gives `[length, batch, …]` take and give `[batch, length, …]`."""
    batch = 0

    def before(
        _: nn.Module, inputs: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        nonlocal batch
        batch = len(inputs[0])
        return tuple(x.transpose(0, 1).contiguous() for x in inputs)

    def turned(y: torch.Tensor) -> torch.Tensor:
        is_sequence = y.shape[1:2] == (batch,) and (y.dim() > 2 or len(y) != batch)
        return y.transpose(0, 1) if is_sequence else y

    model.register_forward_pre_hook(before)
    model.register_forward_hook(
        lambda _, __, output: tree_map_only(torch.Tensor, turned, output)
    )


def second_copy(model: nn.Module) -> nn.Module:
    """A copy with the same tensors, but none of what one run may leave in a model for the next."""
    return _copied(
        model, {id(each): each for each in (*model.parameters(), *model.buffers())}
    )


def _copied(model: nn.Module, given: Mapping[int, torch.Tensor]) -> nn.Module:
    # The old weight_norm and pruning keep a computed weight, which cannot be copied as it is.
    computed = {
        id(each): each.detach()
        for module in model.modules()
        for each in vars(module).values()
        if isinstance(each, torch.Tensor) and not each.is_leaf
    }
    return copy.deepcopy(model, {**given, **computed})


def first_values(model: nn.Module) -> dict[str, str]:
    """How each parameter would start as a `Param`: at its one value if it has one, or else at random."""
    starts = {}
    for name, each in model.named_parameters(remove_duplicate=False):
        corner = each.detach()[(slice(64),) * each.dim()].flatten()
        is_uniform = not each.is_meta and len(corner) and (corner == corner[0]).all()
        starts[name] = f"{number(corner[0]):g}" if is_uniform else "normal(0.02)"
    return starts
