"""The rotary position encoding, and the published ways to stretch it to longer sequences."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def rotary_rates(x: Tensor, base: float) -> Tensor:
    """The angle by which each pair of features turns from one position to the next."""
    half = x.size(-1) // 2
    return base ** -(torch.arange(half, device=x.device) / half)


def llama3_rates(
    rates: Tensor, factor: float, length: int, low: float, high: float
) -> Tensor:
    """Slows the pairs that turn under `low` times in `length`, and keeps those over `high`."""
    turns = rates * length / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return rates * (kept + (1 - kept) / factor)


def yarn_rates(rates: Tensor, factor: float, first: float, last: float) -> Tensor:
    """Keeps the pairs up to number `first`, and slows those from number `last`."""
    pairs = torch.arange(rates.size(0), device=rates.device)
    slowed = ((pairs - first) / (last - first)).clamp(0, 1)
    return rates * (1 - slowed + slowed / factor)


def longrope_rates(
    rates: Tensor, x: Tensor, length: int, short: Sequence[float], long: Sequence[float]
) -> Tensor:
    """Slows each pair by its own factor: from `long` if x has over `length` positions."""
    return rates / rates.new_tensor(long if x.size(-2) > length else short)


def rotary_waves(x: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    angles = torch.arange(x.size(-2), device=x.device)[:, None] * rates
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotate(x: Tensor, rates: Tensor) -> Tensor:
    """The rotary position encoding, pairing the two halves of the features."""
    cos, sin = rotary_waves(x, rates)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rotate_interleaved(x: Tensor, rates: Tensor) -> Tensor:
    """The rotary position encoding, pairing neighbouring features."""
    cos, sin = rotary_waves(x, rates)
    even, odd = x[..., 0::2], x[..., 1::2]
    pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return pairs.flatten(-2)


def rotate_start(
    rotation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    rates: Tensor,
    gain: float = 1.0,
) -> Tensor:
    """Rotates and scales two features for each rate, and passes the rest."""
    dim = 2 * rates.size(0)
    return torch.cat([gain * rotation(x[..., :dim], rates), x[..., dim:]], dim=-1)
