"""Recurrent layers that return one tensor, and can skip the steps that a mask leaves out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def final_states(rnn: nn.RNNBase, hidden: Tensor) -> Tensor:
    """The last layer's final hidden state in each direction."""
    return hidden[-1 - rnn.bidirectional :].transpose(0, 1).flatten(1)


def run_masked(rnn: nn.RNNBase, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and final states of the steps where `mask` is not 0. Other outputs are 0.

    Each direction runs by itself, with its own steps sorted to the front. A packed sequence
    would do that too, but cannot be exported, and cannot be empty.
    """
    kept = mask.flatten(1)[..., None] != 0
    steps = torch.arange(x.size(1), device=x.device)[:, None]
    directions = [steps, steps.flip(0)] if rnn.bidirectional else [steps]
    orders = [
        torch.where(kept, each, each + x.size(1)).argsort(dim=1) for each in directions
    ]
    zeros = x.new_zeros(1, x.size(0), rnn.hidden_size)
    start = (zeros, zeros) if rnn.mode == "LSTM" else zeros
    kernel, weights = getattr(torch, rnn.mode.lower()), iter(rnn.all_weights)
    # The kernel's settings: biases, layers, dropout, training, bidirectional, batch first.
    settings = True, 1, 0.0, rnn.training, False, True
    x = x.masked_fill(~kept, 0)
    for layer in range(rnn.num_layers):
        x = F.dropout(x, rnn.dropout, rnn.training and layer > 0)
        runs = [
            kernel(x.gather(1, order.expand_as(x)), start, next(weights), *settings)[0]
            for order in orders
        ]
        unsorted = [
            run.gather(1, order.argsort(dim=1).expand_as(run))
            for run, order in zip(runs, orders)
        ]
        x = torch.cat(unsorted, dim=-1).masked_fill(~kept, 0)
    is_last = steps == kept.sum(dim=1, keepdim=True) - 1
    return x, torch.cat(runs, dim=-1).masked_fill(~is_last, 0).sum(dim=1)


class SequenceLSTM(nn.LSTM):
    """Returns the outputs alone."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return super().forward(x)[0]


class FinalLSTM(nn.LSTM):
    """Returns the final states alone."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        _, (hidden, _) = super().forward(x)
        return final_states(self, hidden)


class MaskedSequenceLSTM(nn.LSTM):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return run_masked(self, x, mask)[0]


class MaskedFinalLSTM(nn.LSTM):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return run_masked(self, x, mask)[1]


class SequenceGRU(nn.GRU):
    """Returns the outputs alone."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return super().forward(x)[0]


class FinalGRU(nn.GRU):
    """Returns the final states alone."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        _, hidden = super().forward(x)
        return final_states(self, hidden)


class MaskedSequenceGRU(nn.GRU):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return run_masked(self, x, mask)[0]


class MaskedFinalGRU(nn.GRU):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return run_masked(self, x, mask)[1]


class SequenceRNN(nn.RNN):
    """Returns the outputs alone."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return super().forward(x)[0]


class FinalRNN(nn.RNN):
    """Returns the final states alone."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        _, hidden = super().forward(x)
        return final_states(self, hidden)


class MaskedSequenceRNN(nn.RNN):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return run_masked(self, x, mask)[0]


class MaskedFinalRNN(nn.RNN):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return run_masked(self, x, mask)[1]
