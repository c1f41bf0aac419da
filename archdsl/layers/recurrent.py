"""Recurrent layers."""

from math import prod
from typing import Any, ClassVar

from archdsl import limits
from archdsl.layers.arguments import Count, Flag, Initialiser
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.lowering import Module, unless
from archdsl.layers.tensor import Layout, Shape, Tensor
from archdsl.symbols import choose, known


class Recurrent(Layer):
    reads_plain_as = Layout.LAST
    positional = ("hidden",)
    gates: ClassVar[int]

    hidden: Count
    layers: Count = 1
    bidirectional: Flag = False
    last: Flag = False
    init: Initialiser = None

    def _width(self) -> Any:
        return choose(self.bidirectional, 2 * self.hidden, self.hidden)

    def check(self, x: Tensor) -> None:
        self.require_features_last(x, ranks=[1])
        if known(self.layers) and self.layers > limits.RECURRENT_LAYERS:
            message = f"{self.kind} has {self.layers} layers: the limit is {limits.RECURRENT_LAYERS:,}"
            raise Misfit("limit", message, result=self.output(x))

    def output(self, x: Tensor) -> Tensor:
        return Tensor((self._width(),)) if self.last else x.resized(self._width())

    def weights(self, x: Tensor) -> dict[str, Shape]:
        rows = self.gates * self.hidden
        weights: dict[str, Shape] = {}
        for layer in range(self.layers):
            for suffix in [f"l{layer}", f"l{layer}_reverse"][: 1 + self.bidirectional]:
                weights[f"weight_ih_{suffix}"] = (
                    rows,
                    self._width() if layer else x.features,
                )
                weights[f"weight_hh_{suffix}"] = (rows, self.hidden)
                weights[f"bias_ih_{suffix}"] = weights[f"bias_hh_{suffix}"] = (rows,)
        return weights

    def macs(self, x: Tensor) -> int:
        return x.positions * sum(
            prod(shape) for shape in self.weights(x).values() if len(shape) == 2
        )

    def also_keeps(self, x: Tensor) -> int:
        return int((self.gates + 2) * self.layers * x.positions * self._width())

    def footprint(self, x: Tensor) -> None:
        return None

    def arithmetic(self, x: Tensor) -> str:
        gates = (
            f"{1 + self.bidirectional}×{self.gates}"
            if self.bidirectional
            else self.gates
        )
        first, deeper = (
            f"{gates}×({fan_in}+{self.hidden}+2)×{self.hidden}"
            for fan_in in (x.features, self._width())
        )
        return first if self.layers == 1 else f"{first} + {self.layers - 1}×{deeper}"

    def module(self, x: Tensor) -> Module:
        return Module(
            f"Final{self.kind}" if self.last else f"Sequence{self.kind}",
            x.features,
            self.hidden,
            num_layers=unless(1, self.layers),
            batch_first=True,
            bidirectional=unless(False, self.bidirectional),
        ).starting(self.init)


class LSTM(Recurrent):
    """An LSTM over tokens. It gives `hidden` features for each token and direction.

    With `last=true` it gives a vector: the final hidden state of each direction.
    """

    gates = 4


class GRU(Recurrent):
    """A GRU over tokens, with the arguments and outputs of `LSTM`."""

    gates = 3


LAYERS: tuple[type[Layer], ...] = (LSTM, GRU)
