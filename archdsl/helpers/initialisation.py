"""Ways to start a layer's weights. Each returns the layer, so that it wraps a constructor."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def initialise(module: AnyModule, fill: Callable[[Tensor], object]) -> AnyModule:
    """Fill the weights of a module, and zero its biases. Norms inside it stay as they are."""
    for name, parameter in module.named_parameters():
        if "bias" in name:
            nn.init.zeros_(parameter)
        elif "norm" not in name:
            fill(parameter)
    return module


def kaiming(module: AnyModule) -> AnyModule:
    fill = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")
    return initialise(module, fill)


def xavier(module: AnyModule) -> AnyModule:
    return initialise(module, nn.init.xavier_uniform_)


def normal(module: AnyModule, std: float) -> AnyModule:
    return initialise(module, partial(nn.init.normal_, std=std))


def zeros(module: AnyModule) -> AnyModule:
    return initialise(module, nn.init.zeros_)


def ones(module: AnyModule) -> AnyModule:
    return initialise(module, nn.init.ones_)


def trunc_normal(module: AnyModule, std: float) -> AnyModule:
    fill = partial(nn.init.trunc_normal_, std=std, a=-2 * std, b=2 * std)
    return initialise(module, fill)


def orthogonal(module: AnyModule) -> AnyModule:
    return initialise(module, nn.init.orthogonal_)
