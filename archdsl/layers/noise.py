"""Layers that draw random numbers."""

from math import prod

from archdsl.layers.arguments import Probability
from archdsl.layers.base import Layer, Pointwise
from archdsl.layers.lowering import Formula, Module
from archdsl.layers.tensor import Tensor


class DO(Pointwise):
    """Dropout: in training, each value is zeroed with probability `p` and the rest scaled up."""

    positional = ("p",)
    aliases = ("Dropout",)
    stem = "dropout"
    keeps = "nothing"

    p: Probability = 0.5

    def also_keeps(self, x: Tensor) -> int:
        return prod(x.shape) if self.p else 0

    def scratch(self, x: Tensor) -> int:
        return 0

    def module(self, x: Tensor) -> Module:
        return Module("nn.Dropout", self.p)


class DropPath(Pointwise):
    """Stochastic depth: in training, each whole sample is zeroed with probability `p`."""

    positional = ("p",)
    stem = "drop_path"
    needs_batch = True
    keeps = "nothing"

    p: Probability

    def module(self, x: Tensor) -> Module:
        return Module("StochasticDepth", self.p)


class Noise(Pointwise):
    """Standard normal noise shaped like the current tensor, in training and in inference."""

    def formula(self, x: Tensor) -> Formula:
        return Formula("torch.randn_like({0})")


LAYERS: tuple[type[Layer], ...] = (DO, DropPath, Noise)
