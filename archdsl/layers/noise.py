"""Layers that draw random numbers."""

from math import prod
from typing import ClassVar

from archdsl.layers.arguments import Probability
from archdsl.layers.base import Layer, Pointwise
from archdsl.layers.lowering import Formula, Module
from archdsl.layers.tensor import Layout, Tensor


class DO(Pointwise):
    """Dropout: in training, each value is zeroed with probability `p` and the rest scaled up."""

    positional = ("p",)
    aliases: ClassVar[tuple[str, ...]] = ("Dropout",)
    stem = "dropout"
    keeps = "nothing"

    p: Probability = 0.5

    def also_keeps(self, x: Tensor) -> int:
        return prod(x.shape) if self.p else 0

    def scratch(self, x: Tensor) -> int:
        return 0

    def module(self, x: Tensor) -> Module:
        return Module("nn.Dropout", self.p)


class ChannelDropout(Layer):
    """Dropout of whole channels: in training, a feature is zeroed at all the positions of a sample."""

    is_per_position = True
    reads_plain_as = Layout.FIRST
    positional = ("p",)
    stem = "dropout"
    keeps = "nothing"

    p: Probability = 0.5

    def check(self, x: Tensor) -> None:
        if x.is_map:
            self.require_map(x)

    def module(self, x: Tensor) -> Module:
        if x.layout is Layout.LAST:
            return Module("FeaturesLastDropout", self.p)
        return Module(f"nn.Dropout{x.rank}d" if x.is_map else "nn.Dropout", self.p)


class AlphaDropout(DO):
    """The dropout for `SELU`, which keeps the mean and the variance of its input."""

    aliases: ClassVar[tuple[str, ...]] = ()

    def module(self, x: Tensor) -> Module:
        return Module("nn.AlphaDropout", self.p)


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


Dropouts = DO | ChannelDropout | DropPath
"""The layers that do nothing in inference."""

LAYERS: tuple[type[Layer], ...] = (DO, ChannelDropout, AlphaDropout, DropPath, Noise)
