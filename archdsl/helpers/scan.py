"""Linear recurrences."""

import torch
from torch import Tensor


def scan_in_pairs(a: Tensor, b: Tensor) -> Tensor:
    """`scan` in few operations: joins each two steps into one, and scans those."""
    length, pairs = b.size(1), b.size(1) // 2
    if length == 1:
        return b
    a_even, a_odd, b_even, b_odd = a[:, 0::2], a[:, 1::2], b[:, 0::2], b[:, 1::2]
    # Kept finite, so that a state of 0 stays 0.
    largest = torch.finfo(a.dtype).max
    joined = (a_odd * a_even[:, :pairs]).clamp(-largest, largest)
    odd = scan_in_pairs(joined, a_odd * b_even[:, :pairs] + b_odd)
    before = torch.cat([torch.zeros_like(b[:, :1]), odd], dim=1)
    even = a_even * before[:, : length - pairs] + b_even
    both = torch.stack([even[:, :pairs], odd], dim=2).flatten(1, 2)
    return torch.cat([both, even[:, pairs:]], dim=1) if length % 2 else both


def scan(a: Tensor, b: Tensor) -> Tensor:
    """h[t] = a[t] * h[t - 1] + b[t] along axis 1, from zero. The state has at least 32 bits."""
    a, b = torch.broadcast_tensors(a, b)
    dtype = torch.promote_types(b.dtype, torch.float32)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        # A recorded loop would hold an operation for every step.
        return scan_in_pairs(a.to(dtype), b.to(dtype)).to(b.dtype)
    state, states = torch.zeros_like(b[:, 0], dtype=dtype), []
    for a_now, b_now in zip(a.unbind(1), b.unbind(1)):
        state = torch.addcmul(b_now, a_now, state)
        states.append(state.to(b.dtype))
    return torch.stack(states, dim=1)


def matrix_scan(a: Tensor, b: Tensor) -> Tensor:
    """h[t] = a[t] @ h[t - 1] + b[t] along axis 1, from zero. The state has at least 32 bits."""
    leading = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*leading, -1, -1), b.expand(*leading, -1, -1)
    dtype = torch.promote_types(b.dtype, torch.float32)
    state, states = torch.zeros_like(b[:, 0], dtype=dtype), []
    for a_now, b_now in zip(a.unbind(1), b.unbind(1)):
        state = a_now.to(dtype) @ state + b_now
        states.append(state.to(b.dtype))
    return torch.stack(states, dim=1)
