"""A convolution or linear layer together with the sum and the activation that follow it."""

from functools import cached_property
from typing import Any

from torch import Tensor, nn


class Fused(nn.Module):
    """`activation(layer(x) + residual)`. This is the plain form, which faster ones stand in for."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.adds = False
        self.activation: nn.Module | None = None
        self.activation_name = "none"

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y: Tensor = self.layer(x)
        return self.activate(y if residual is None else y + residual)

    def activate(self, y: Tensor) -> Tensor:
        if self.activation_name == "relu":
            return y.relu_()
        return y if self.activation is None else self.activation(y)

    def extra_repr(self) -> str:
        return f"adds={self.adds}"


class Preactivated(nn.Module):
    """`layer(relu(norm(x)))`, for a layer without padding. A kernel can do all three in one pass."""

    def __init__(self, norm: Any, layer: Any) -> None:
        super().__init__()
        self.norm, self.layer = norm, layer

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return self.layer(self.norm(x).relu_(), residual)

    def gain_and_shift(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return gain, norm.bias - gain * norm.running_mean


class Prepared(nn.Module):
    """A faster form of `plain` that needs its weights rearranged. It falls back on `plain`."""

    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        self.plain = plain

    def prepare(self) -> Any:
        raise NotImplementedError

    @cached_property
    def prepared(self) -> Any:
        return self.prepare()

    def __getstate__(self) -> dict[str, Any]:
        # The arrangement depends on the machine, and may not even be a tensor that can be saved.
        return {name: value for name, value in vars(self).items() if name != "prepared"}
