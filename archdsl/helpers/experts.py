"""A sparse mixture of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class MixtureOfExperts(nn.Module):
    """Sends each position to its best `top_k` experts, and adds their weighted results."""

    def __init__(
        self,
        gate: nn.Module,
        experts: Sequence[nn.Module],
        top_k: int,
        normalise: bool = True,
    ) -> None:
        super().__init__()
        self.gate = gate
        self.experts = nn.ModuleList(experts)
        self.top_k = top_k
        self.normalise = normalise

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        # At least float32, so that 16-bit rounding does not choose the experts.
        precise = torch.promote_types(x.dtype, torch.float32)
        shares, chosen = self.gate(tokens).softmax(-1, precise).topk(self.top_k)
        if self.normalise:
            shares = shares / shares.sum(-1, keepdim=True)
        rows, results = [], []
        for number, expert in enumerate(self.experts):
            row, rank = torch.where(chosen == number)
            result = expert(tokens[row])
            rows.append(row)
            results.append(result * shares[row, rank, None].to(result.dtype))
        mixed = torch.cat(results)
        y = mixed.new_zeros(tokens.size(0), mixed.size(1))
        return y.index_add(0, torch.cat(rows), mixed).unflatten(0, x.shape[:-1])
