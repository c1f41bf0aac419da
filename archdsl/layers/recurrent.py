"""Recurrent layers."""

from math import prod
from typing import Any, ClassVar, Literal

from archdsl import limits
from archdsl.layers.arguments import Count, Flag, Initialiser, Probability
from archdsl.layers.axis_maps import AxisMap, Last, Running
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.lowering import Module, unless
from archdsl.layers.pooling import check_mask
from archdsl.layers.tensor import Layout, Shape, Tensor
from archdsl.symbols import choose, known, same


class Recurrent(Layer):
    reads_plain_as = Layout.LAST
    positional = ("hidden",)
    named_inputs = optional_inputs = ("mask",)
    gates: ClassVar[int]

    hidden: Count
    layers: Count = 1
    bidirectional: Flag = False
    last: Flag = False
    dropout: Probability = 0
    init: Initialiser = None

    def _width(self) -> Any:
        return choose(self.bidirectional, 2 * self.hidden, self.hidden)

    def check(self, x: Tensor, mask: Tensor | None = None) -> None:
        self.require_features_last(x, ranks=[1])
        if known(self.layers) and self.layers > limits.RECURRENT_LAYERS:
            message = f"{self.kind} has {self.layers} layers: the limit is {limits.RECURRENT_LAYERS:,}"
            raise Misfit("limit", message, result=self.output(x))
        if mask:
            check_mask(self.kind, x, mask, self.output(x))
        if same(self.layers, 1) and known(self.dropout) and self.dropout:
            message = f"`dropout` of {self.kind} acts between layers, so it has no use with layers=1"
            raise Misfit("value", message, "put DO(p) after it", self.output(x))

    def output(self, x: Tensor, **_: Tensor) -> Tensor:
        return Tensor((self._width(),)) if self.last else x.resized(self._width())

    def weights(self, x: Tensor, **_: Tensor) -> dict[str, Shape]:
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

    def macs(self, x: Tensor, **_: Tensor) -> int:
        return x.positions * sum(
            prod(shape) for shape in self.weights(x).values() if len(shape) == 2
        )

    def also_keeps(self, x: Tensor, **_: Tensor) -> int:
        return int((self.gates + 2) * self.layers * x.positions * self._width())

    def axis_maps(self, x: Tensor, mask: Tensor | None = None) -> list[AxisMap]:
        if self.bidirectional:
            return []
        steps = Last() if self.last else Running(0)
        return [(steps, None), *([(steps,)] if mask else [])]

    def footprint(self, x: Tensor, **_: Tensor) -> None:
        return None

    def arithmetic(self, x: Tensor, **_: Tensor) -> str:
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

    def module(self, x: Tensor, mask: Tensor | None = None) -> Module:
        target = f"Final{self.kind}" if self.last else f"Sequence{self.kind}"
        return Module(
            f"Masked{target}" if mask else target,
            x.features,
            self.hidden,
            num_layers=unless(1, self.layers),
            **self._options(),
            batch_first=True,
            dropout=unless(0, self.dropout),
            bidirectional=unless(False, self.bidirectional),
        ).starting(self.init)

    def _options(self) -> dict[str, Any]:
        return {}


class LSTM(Recurrent):
    """An LSTM over tokens. It gives `hidden` features for each token and direction.

    With `last=true` it gives a vector: the final hidden state of each direction. `dropout` acts
    between its `layers`. `mask` has one value for each token. Those where it is 0 are skipped and
    give zeros, so padding on either side changes nothing.
    """

    gates = 4


class GRU(Recurrent):
    """A GRU over tokens, with the arguments and outputs of `LSTM`."""

    gates = 3


class RNN(Recurrent):
    """Elman's RNN, `h = nonlinearity(W·x + U·h + b)`, with the arguments and outputs of `LSTM`."""

    gates = 1

    nonlinearity: Literal["tanh", "relu"] = "tanh"

    def _options(self) -> dict[str, Any]:
        return {"nonlinearity": unless("tanh", self.nonlinearity)}


LAYERS: tuple[type[Layer], ...] = (LSTM, GRU, RNN)
