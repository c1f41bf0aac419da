"""The form for training: the model's own structure and tensors, with faster layers in it."""

import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from archdsl.graph import Node
from archdsl.runtime import examples, precision
from archdsl.runtime.building import Origin, classes_of
from archdsl.runtime.misfitting import ORIGIN
from archdsl.runtime.tuning.choices import Choices
from archdsl.runtime.tuning.cpu import selection, trainable
from archdsl.runtime.tuning.eager import is_eager
from archdsl.runtime.tuning.layout import channels_last_devices
from archdsl.runtime.tuning.lrn import BandedLRN
from archdsl.runtime.tuning.rewrites import spell_out_padding


def for_training(model: nn.Module, origin: Origin, batch: int) -> nn.Module:
    # Hooks are carried over as they are: a copy of one would report to a copy of its owner.
    hooks = [
        hook
        for module in model.modules()
        for name, table in vars(module).items()
        if name.endswith("hooks")
        for hook in table.values()
    ]
    fast = copy.deepcopy(
        model,
        {id(each): each for each in (*model.parameters(), *model.buffers(), *hooks)},
    )
    fast.apply(spell_out_padding)
    device, dtype = examples.placement(model)
    modules, now, choices = dict(fast.named_modules()), classes_of(fast), Choices()
    to_channels_last = partial(_to_channels_last, channels_last_devices(model))
    for node in origin.graph.nodes:
        module = modules.get(node.module)
        if (
            module is None
            or not node.is_first_run
            or now[node.module] != origin.classes.get(node.module)
        ):
            continue
        if node.kind == "LRN" and node.x.rank == 2:
            _become(module, BandedLRN(node.x.features, module).to(device, dtype))
        elif device.type == "cpu" and dtype is torch.float32:
            for layer in (
                module.children()
                if node.kind == "Attention" and not node.input_names
                else [module]
            ):
                _select(layer, node, batch, choices)
        if node.kind in ("Conv", "ConvT") and node.x.rank == 2:
            module.register_forward_pre_hook(to_channels_last)
    choices.save()
    fast.register_forward_hook(_to_contiguous, prepend=True)
    # Its layers are no longer those of the spec, so it cannot be optimised again; the original can.
    del vars(fast)[ORIGIN]
    return fast


def _become(module: nn.Module, other: nn.Module) -> None:
    """Change a module in place, so that its hooks and its place in the model stay."""
    module.__class__ = type(other)
    for name, buffer in other.named_buffers():
        module.register_buffer(name, buffer, persistent=False)


def _select(layer: nn.Module, node: Node, batch: int, choices: Choices) -> None:
    classes = trainable.forms_of(layer)
    if not (classes and node.x.is_batched):
        return
    shape = (batch * node.x.copies, *node.x.shape)
    if isinstance(layer, nn.Linear) and shape[-1] != layer.in_features:
        return

    @cache
    def example() -> Tensor:
        return selection.random_input(
            shape, torch.float32, not isinstance(layer, nn.Linear)
        )

    def step(cls: type[nn.Module]) -> list[Tensor | None]:
        twin, x = copy.copy(layer), example().detach().requires_grad_()
        twin.__class__, twin.training = cls, True
        twin._buffers = copy.deepcopy(layer._buffers)
        twin._parameters = {
            name: each if each is None else nn.Parameter(each.detach())
            for name, each in layer._parameters.items()
        }
        with torch.enable_grad(), precision.full():
            y = twin.forward(x)
            # Not y itself, along which a norm has next to no gradient.
            y.backward(y.detach().relu())
        return [y.detach(), x.grad, *(each.grad for each in twin.parameters())]

    ways = {
        cls.__name__: partial(lambda cls: cls, cls) for cls in (type(layer), *classes)
    }
    _, layer.__class__ = choices.fastest(
        ("training", repr(layer), shape), ways, step, 5e-5
    )


def _to_channels_last(
    devices: set[str], module: nn.Module, inputs: tuple[Any, ...]
) -> tuple[Any, ...] | None:
    """Make a convolution's input channels-last. Its output then is too, so later ones copy nothing."""
    x = inputs[0] if len(inputs) == 1 else None
    if x is None or not (is_eager(x) and x.dim() == 4 and x.device.type in devices):
        return None
    return (x.to(memory_format=torch.channels_last),)


def _to_contiguous(module: nn.Module, inputs: Any, output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.contiguous, output)
