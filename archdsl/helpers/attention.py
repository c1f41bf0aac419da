"""Multi-head attention on PyTorch's fused kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def rotate(x: Tensor, base: float) -> Tensor:
    """The rotary position encoding, pairing the two halves of each head."""
    length, half = x.size(-2), x.size(-1) // 2
    rates = base ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def zero_if_no_keys(y: Tensor, mask: Tensor) -> Tensor:
    """Kernels and ONNX differ on a query whose keys are all masked. Here it gives 0."""
    return y.masked_fill(~mask.any(dim=-1, keepdim=True), 0)


class MultiHeadAttention(nn.Module):
    """Attends over all positions of a features-last tensor."""

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        context_dim: int | None = None,
        causal: bool = False,
        rope: float | None = None,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.head_dim = dim // heads
        self.grouped = kv_heads not in (None, heads)
        self.kv_dim = kv_heads and kv_heads * self.head_dim
        self.causal = causal
        self.rope = rope
        self.dropout = dropout
        self.q_proj = nn.Linear(dim, dim, bias=bias)
        self.k_proj = nn.Linear(context_dim or dim, self.kv_dim or dim, bias=bias)
        self.v_proj = nn.Linear(context_dim or dim, self.kv_dim or dim, bias=bias)
        self.o_proj = nn.Linear(dim, dim, bias=bias)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.flatten(1, -2).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def forward(
        self, x: Tensor, *, context: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        q = self.split_heads(self.q_proj(x))
        k = self.split_heads(self.k_proj(context if context is not None else x))
        v = self.split_heads(self.v_proj(context if context is not None else x))
        if self.rope is not None:
            q = rotate(q, self.rope)
            k = rotate(k, self.rope)
        if mask is not None:
            mask = mask.flatten(1)[:, None, None] != 0
            if self.causal:
                mask = mask.expand(-1, -1, q.size(2), -1).tril()
        y = F.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal and mask is None,
            enable_gqa=self.grouped,
        )
        if mask is not None:
            y = zero_if_no_keys(y, mask)
        return self.o_proj(y.transpose(1, 2).reshape_as(x))
