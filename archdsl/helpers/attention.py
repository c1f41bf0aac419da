"""Attention on PyTorch's fused kernel.

What the kernel lacks is added by functions that take its arguments and wrap it, so that a
net's source holds only those that it uses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.helpers.normalisation import OffsetRMSNorm
from archdsl.helpers.rotary import (
    llama3_rates,
    longrope_rates,
    rotary_rates,
    rotate,
    rotate_interleaved,
    rotate_start,
    yarn_rates,
)


def zero_if_no_keys(y: Tensor, mask: Tensor) -> Tensor:
    """Kernels and ONNX differ on a query whose keys are all masked. Here it gives 0."""
    return y.masked_fill(~mask.any(dim=-1, keepdim=True), 0)


def earlier_keys(q: Tensor) -> Tensor:
    """The causal mask, for where the kernel's own cannot be used."""
    positions = torch.arange(q.size(-2), device=q.device)
    return positions[:, None] >= positions


def windowed_attention(
    attention: Callable[..., Tensor],
    window: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Each query sees the keys that are fewer than `window` positions away."""
    if q.size(-2) <= window:
        return attention(q, k, v, attn_mask=attn_mask, is_causal=is_causal, **options)
    near = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device)
    near = near.triu(1 - window).tril(0 if is_causal else window - 1)
    mask = near if attn_mask is None else near & attn_mask
    return zero_if_no_keys(attention(q, k, v, attn_mask=mask, **options), mask)


def biased_attention(
    attention: Callable[..., Tensor],
    bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Adds `bias` to the scores. Its first axis is the batch, and the rest broadcast."""
    bias = bias[(slice(None),) + (None,) * (4 - bias.dim())].to(q.dtype)
    mask = earlier_keys(q) if is_causal else attn_mask
    if mask is not None:
        bias = torch.where(mask, bias, -torch.inf)
    y = attention(q, k, v, attn_mask=bias, **options)
    return zero_if_no_keys(y, bias != -torch.inf)


def softcapped_attention(
    cap: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with its scores squashed to within ±cap, which the fused kernel cannot do."""
    if enable_gqa:
        k, v = (t.repeat_interleave(q.size(1) // t.size(1), dim=1) for t in (k, v))
    scores = cap * torch.tanh(q @ k.mT * ((scale or q.size(-1) ** -0.5) / cap))
    mask = earlier_keys(q) if is_causal else attn_mask
    if mask is not None:
        # Finite, so that a query without keys makes no NaN in the gradients.
        lowest = torch.finfo(scores.dtype).min
        if mask.is_floating_point():
            scores = (scores + mask).clamp(min=lowest)
        else:
            scores = torch.where(mask, scores, lowest)
    return F.dropout(scores.softmax(dim=-1), dropout_p, training=dropout_p > 0) @ v


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attention over the last two axes of tensors of one rank, whose other axes broadcast.

    The fused kernel takes four axes, so all before the heads are folded into the batch.
    """
    # With one more axis after the batch, even a batch of matrices has heads.
    q_shape, k_shape, v_shape = [t[:, None].shape for t in (q, k, v)]
    outer = torch.broadcast_shapes(q_shape[:-3], k_shape[:-3], v_shape[:-3])
    kv_heads = max(k_shape[-3], v_shape[-3])
    heads = max(q_shape[-3], kv_heads)

    def folded(t: Tensor, heads: int = -1) -> Tensor:
        t = t[(None,) * (q.dim() - t.dim())]
        return t[:, None].expand(*outer, heads, -1, -1).flatten(0, -4)

    attention = F.scaled_dot_product_attention
    if kv_heads != heads:
        attention = partial(attention, enable_gqa=True)
    if bias is not None:
        attention = partial(biased_attention, attention, folded(bias))
    if mask is not None:
        mask = folded(mask != 0)
        if is_causal:
            mask = mask & earlier_keys(q)
    y = attention(
        folded(q, heads),
        folded(k, kv_heads),
        folded(v, kv_heads),
        attn_mask=mask,
        is_causal=is_causal and mask is None,
        **options,
    )
    if mask is not None:
        y = zero_if_no_keys(y, mask)
    return y.reshape(*outer, *y.shape[1:])[:, 0]


class MultiHeadAttention(nn.Module):
    """Attends over all positions of a features-last tensor."""

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        head_size: int | None = None,
        kv_heads: int | None = None,
        context_dim: int | None = None,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        rope: float | None = None,
        rope_dim: int | None = None,
        rope_gain: float = 1.0,
        interleaved: bool = False,
        rope_factor: float = 1.0,
        llama3: tuple[float, int, float, float] | None = None,
        yarn: tuple[float, float, float] | None = None,
        longrope: tuple[int, Sequence[float], Sequence[float]] | None = None,
        bias: bool = True,
        without_bias: Sequence[str] = (),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.head_dim = head_size or dim // heads
        self.grouped = kv_heads not in (None, heads)
        self.causal = causal
        self.window = window
        self.scale = scale
        self.softcap = softcap
        self.qk_norm = norm_eps is not None
        self.rope = rope
        self.rope_dim = rope_dim
        self.rope_gain = rope_gain
        self.interleaved = interleaved
        self.rope_factor = rope_factor
        self.llama3 = llama3
        self.yarn = yarn
        self.longrope = longrope
        self.dropout = dropout
        q_dim = heads * head_size if head_size else dim
        kv_dim = kv_heads * self.head_dim if kv_heads else q_dim
        self.q_proj = nn.Linear(dim, q_dim, bias=bias)
        self.k_proj = nn.Linear(context_dim or dim, kv_dim, bias=bias)
        self.v_proj = nn.Linear(context_dim or dim, kv_dim, bias=bias)
        self.o_proj = nn.Linear(q_dim, dim, bias=bias)
        if without_bias:
            for name in without_bias:
                self.get_submodule(name).register_parameter("bias", None)
        if self.qk_norm:
            norm = (
                partial(OffsetRMSNorm, offset=norm_offset)
                if norm_offset
                else nn.RMSNorm
            )
            self.q_norm = norm(self.head_dim, eps=norm_eps)
            self.k_norm = norm(self.head_dim, eps=norm_eps)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.flatten(1, -2).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def forward(
        self,
        x: Tensor,
        *,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        score_bias: Tensor | None = None,
    ) -> Tensor:
        q = self.split_heads(self.q_proj(x))
        k = self.split_heads(self.k_proj(context if context is not None else x))
        v = self.split_heads(self.v_proj(context if context is not None else x))
        if self.qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        if self.rope is not None:
            rates = rotary_rates(
                q[..., : self.rope_dim] if self.rope_dim else q, self.rope
            )
            if self.rope_factor != 1:
                rates = rates / self.rope_factor
            if self.llama3:
                rates = llama3_rates(rates, *self.llama3)
            if self.yarn:
                rates = yarn_rates(rates, *self.yarn)
            if self.longrope:
                rates = longrope_rates(rates, q, *self.longrope)
            rotation = rotate_interleaved if self.interleaved else rotate
            if self.rope_dim:
                rotation = partial(rotate_start, rotation, gain=self.rope_gain)
            q = rotation(q, rates)
            k = rotation(k, rates)
        if mask is not None:
            mask = mask.flatten(1).unflatten(1, (1, -1, k.size(2))) != 0
            if self.causal:
                mask = mask & earlier_keys(q)
        attention = F.scaled_dot_product_attention
        if self.softcap is not None:
            attention = partial(softcapped_attention, self.softcap)
        if score_bias is not None:
            attention = partial(biased_attention, attention, score_bias)
        if self.window is not None:
            attention = partial(windowed_attention, attention, self.window)
        y = attention(
            q,
            k,
            v,
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal and mask is None,
            scale=self.scale,
            enable_gqa=self.grouped,
        )
        if mask is not None:
            y = zero_if_no_keys(y, mask)
        y = y.transpose(1, 2).flatten(2).unflatten(1, x.shape[1:-1])
        return self.o_proj(y)
