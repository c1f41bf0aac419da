"""Attention in one pass over each block of queries. Importing this needs the `fast` extra.

The scores are held transposed, with a vector of queries for each key. The softmax then runs
down the keys, and never has to add a vector's lanes.
"""

from collections.abc import Callable
from math import ceil, inf
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numba import int64, prange
from torch import Tensor, nn

from archdsl.runtime.tuning.cpu import buffers, compiling
from archdsl.runtime.tuning.cpu.compiling import Kernel, inline, stage
from archdsl.runtime.tuning.cpu.vectors import (
    LANES,
    PANEL,
    broadcast_panel,
    clamp,
    exp,
    fill,
    fill_panel,
    load_first,
    load_panel,
    maximum,
    number_at,
    store,
    store_number,
)
from archdsl.runtime.tuning.cpu.winograd_kernels import ROWS, multiply

is_forked = compiling.is_forked

_LOWEST = torch.finfo(torch.float32).min
_LEAST_QUERIES, _MOST_KEYS = PANEL // 4, 4096


class _Job(NamedTuple):
    threads: int
    scratch: int
    scratch_size: int
    batch: int
    heads: int
    group: int
    """The heads that share their keys and values."""
    queries: int
    keys: int
    features: int
    is_causal: bool
    scale: float


@inline
def _head(x: Any, sample: int, head: int) -> int:
    """Each tensor is its address and the strides of its four axes."""
    address: int = x[0] + 4 * (sample * x[1] + head * x[2])
    return address


@stage
def _copy_rows(source: int, stride: int, target: int, rows: int, width: int) -> None:
    for row in range(rows):
        for at in range(0, width, LANES):
            given = load_first(source, row * stride + at, width - at, fill(0))
            store(target, row * width + at, given)


@stage
def _softmax(
    scores: int, keys: int, bias: int, key_stride: int, query_stride: int, count: int
) -> Any:
    """Exponentiates in place, and returns what to multiply by. A query without keys gives 0."""
    top, zero = fill_panel(_LOWEST), fill_panel(0)
    for key in range(keys):
        row = load_panel(scores, key * PANEL)
        if bias:
            at = key * key_stride
            row = row + (
                load_first(bias, at, count, zero)
                if query_stride
                else broadcast_panel(bias, at)
            )
            store(scores, key * PANEL, row)
        top = maximum(top, row)
    total = zero
    for key in range(keys):
        share = exp(load_panel(scores, key * PANEL) - top)
        total = total + share
        store(scores, key * PANEL, share)
    return 1 / clamp(total, 1, inf)


@stage
def _share(thread: int, job: _Job, q: Any, k: Any, v: Any, bias: Any, y: Any) -> None:
    width, blocks = job.features, (job.queries + PANEL - 1) // PANEL
    keys = job.scratch + 4 * thread * job.scratch_size
    room = ((job.keys + ROWS) * width // LANES + 2) * LANES
    values, turned = keys + 4 * room, keys + 8 * room
    scores = turned + 4 * (width + ROWS) * PANEL
    tasks, copied = job.batch * job.heads * blocks, -1
    for task in range(
        thread * tasks // job.threads, (thread + 1) * tasks // job.threads
    ):
        sample, head = divmod(task // blocks, job.heads)
        if copied != task // blocks // job.group:
            copied, shared = task // blocks // job.group, head // job.group
            _copy_rows(_head(k, sample, shared), k[3], keys, job.keys, width)
            _copy_rows(_head(v, sample, shared), v[3], values, job.keys, width)
        first = task % blocks * PANEL
        count, given = min(PANEL, job.queries - first), _head(q, sample, head)
        for query in range(PANEL):
            row = (first + min(query, count - 1)) * q[3]
            for at in range(width):
                store_number(
                    turned, at * PANEL + query, job.scale * number_at(given, row + at)
                )
        seen = min(first + count, job.keys) if job.is_causal else job.keys
        multiply(keys, turned, scores, seen, width, width, 1)
        for key in range(first, seen if job.is_causal else 0):
            for query in range(key - first):
                store_number(scores, key * PANEL + query, -inf)
        added = _head(bias, sample, head) + 4 * first * bias[3] if bias[0] else 0
        factor = _softmax(scores, seen, added, bias[4], bias[3], count)
        multiply(values, scores, turned, width, seen, 1, width)
        for at in range(width):
            store(turned, at * PANEL, factor * load_panel(turned, at * PANEL))
        result = _head(y, sample, head)
        for query in range(count):
            for at in range(width):
                store_number(
                    result,
                    (first + query) * y[3] + at,
                    number_at(turned, at * PANEL + query),
                )


@Kernel
def _attend(job: _Job, q: Any, k: Any, v: Any, bias: Any, y: Any) -> None:
    for thread in prange(job.threads):
        _share(int64(thread), job, q, k, v, bias, y)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """As PyTorch's `scaled_dot_product_attention`. None for a call that the kernel does not take."""
    is_plain = all(
        buffers.is_plain(x) and x.dim() == 4 and x.stride(3) == 1 and x.numel()
        for x in (q, k, v)
    )
    if (
        not is_plain
        or dropout_p
        or (is_causal and attn_mask is not None)
        or is_forked()
    ):
        return None
    (batch, heads, queries, features), (_, shared, keys, _) = q.shape, k.shape
    fits = k.shape == v.shape == (batch, shared, keys, features) and keys <= _MOST_KEYS
    if not fits or (heads % shared if enable_gqa else heads != shared):
        return None
    bias = None
    if attn_mask is not None:
        bias = _by_key(attn_mask).expand(batch, heads, queries, keys)
    y = buffers.empty(batch, queries, heads, features).transpose(1, 2)
    threads, rows = compiling.threads(), keys + features + 2 * ROWS
    size = ceil((rows * (2 * features + PANEL)) / LANES + 4) * LANES
    scratch = buffers.empty(threads, size)
    sizes = batch, heads, heads // shared, queries, keys, features
    scale = features**-0.5 if scale is None else float(scale)
    _attend(
        _Job(threads, scratch.data_ptr(), size, *sizes, bool(is_causal), scale),
        *(
            (0,) * 5 if x is None else (x.data_ptr(), *x.stride())
            for x in (q, k, v, bias, y)
        ),
    )
    return y


def _by_key(mask: Tensor) -> Tensor:
    """What a mask adds to the scores, with the queries of each key side by side."""
    bias = torch.where(mask, 0.0, -inf) if mask.dtype is torch.bool else mask
    return bias.float().mT.contiguous().mT


class _Values(Tensor):
    """Brings the attention that it is the values of to this kernel, through a layer's own code."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        q, k, v = args[0], args[1], args[2].as_subclass(Tensor)
        is_worthwhile = q.size(-2) >= _LEAST_QUERIES
        y = attention(q, k, v, **kwargs or {}) if is_worthwhile else None
        return func(q, k, v, **kwargs or {}) if y is None else y


class _Marking(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.as_subclass(_Values)


class Attending(nn.Module):
    """The function `attend` on this kernel."""

    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        self.plain = plain

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor, **named: Tensor
    ) -> Any:
        return self.plain(q, k, v.as_subclass(_Values), *rest, **named)


def mark_values(layer: Any) -> None:
    """Put an `Attention` layer on this kernel."""
    layer.v_proj = nn.Sequential(layer.v_proj, _Marking())
