"""PyTorch's functions that the language lacks, in terms of those that it has."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing.readers.indexing import ALL, by_dimension
from archdsl.runtime.tracing.readers.table import decomposes, listed_sizes
from archdsl.runtime.tracing.sizes import plain
from archdsl.runtime.tracing.trace import lacking

_IN_ONE_LINE: dict[str, Callable[..., Any]] = {
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "log1p": lambda x: (1 + x).log(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "expm1": lambda x: x.exp() - 1,
    "sign sgn": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "tan": lambda x: x.sin() / x.cos(),
    "outer ger": lambda a, b: a[:, None] * b[None, :],
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "copy": lambda x, source, **_: source.expand_as(x),
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "any": lambda x, *args, **named: (x != 0).sum(*args, **named) > 0,
    "all": lambda x, *args, **named: (x == 0).sum(*args, **named) == 0,
    "argmin": lambda x, *args, **named: (-x).argmax(*args, **named),
    "std": lambda x, *args, **named: x.var(*args, **named).sqrt(),
    "tanhshrink": lambda x: x - x.tanh(),
    "softmin": lambda x, dim, **_: (-x).softmax(dim),
    "threshold": lambda x, bound, value, **_: torch.where(x > bound, x, value),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
}
for _name, _function in _IN_ONE_LINE.items():
    decomposes(_name)(_function)


@decomposes("div")
def _divide(a: Tensor, b: Tensor | float, rounding_mode: str) -> Tensor:
    return (a / b).long().to(a.dtype)


@decomposes("addmm baddbmm")
def _add_product(
    input: Tensor, *args: Tensor, beta: float = 1, alpha: float = 1, **named: Tensor
) -> Tensor:
    left, right = *args, *named.values()
    if (beta, alpha, input.dim(), right.dim()) == (1, 1, 1, 2):
        return F.linear(left, right.T, input)
    product = left @ right * alpha
    return product + beta * input if beta else product


@decomposes("clamp clip")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else torch.maximum(x, torch.as_tensor(min))
    return x if max is None else torch.minimum(x, torch.as_tensor(max))


@decomposes("var")
def _variance(
    x: Tensor,
    dim: Any = None,
    unbiased: Any = True,
    keepdim: bool = False,
    **named: Any,
) -> Tensor:
    count = math.prod(
        x.size(at) for at in (range(x.dim()) if dim is None else listed_sizes((dim,)))
    )
    lost = int(named.get("correction", unbiased))
    return x.var(dim, correction=0, keepdim=keepdim) * (count / (count - lost))


@decomposes("var_mean", torch.var)
@decomposes("std_mean", torch.std)
def _with_mean(spread: Any, x: Tensor, dim: Any, **named: Any) -> tuple[Tensor, Tensor]:
    return spread(x, dim, **named), x.mean(dim, keepdim=named.get("keepdim", False))


@decomposes("norm")
def _norm(
    x: Tensor, p: float, dim: Any = None, keepdim: bool = False, **_: Any
) -> Tensor:
    if math.isinf(p):
        return x.abs().amax(dim, keepdim=keepdim)
    return x.abs().pow(p).sum(dim, keepdim=keepdim).pow(1 / p)


@decomposes("normalize")
def _normalize(x: Tensor, p: float, dim: int, eps: float, out: None = None) -> Tensor:
    length: Tensor = x.norm(p, dim, keepdim=True)
    return x / length.clamp(min=eps)


@decomposes("cosine_similarity")
def _cosine(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    return (_normalize(x1, 2, dim, eps) * _normalize(x2, 2, dim, eps)).sum(dim)


@decomposes("weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [at for at in range(v.dim()) if at != dim]
    length: Tensor = v.norm(2, others, keepdim=True)
    return v * (g / length)


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    spread = x.var(dims, correction=0, keepdim=True)
    return (x - x.mean(dims, keepdim=True)) * (spread + eps).rsqrt()


def _affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, after: int = 0
) -> Tensor:
    """A norm's gain and shift. `after` counts the dimensions behind those of the weights."""
    spread: Any = ..., *[None] * after
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


@decomposes("layer_norm")
def _layer_norm(
    x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    if len(shape) == 1 and not (weight is bias is None):
        return _affine(F.layer_norm(x, shape, eps=eps), weight, bias)
    return _affine(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias)


@decomposes("rms_norm")
def _rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    power = (x**2).mean(list(range(-len(shape), 0)), keepdim=True)
    return _affine(
        x * (power + (eps or torch.finfo(x.dtype).eps)).rsqrt(), weight, None
    )


@decomposes("batch_norm")
def _batch_norm(
    x: Tensor,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    **options: Any,
) -> Tensor:
    """A batch norm in plain operations, as models use on a batch of one to standardise a weight."""
    after, eps = x.dim() - 2, options["eps"]
    if mean is None and len(x) == 1:
        return _affine(
            _standardised(x, list(range(2, x.dim())), eps), weight, bias, after
        )
    if weight is bias is None:
        raise lacking("batch norm with computed statistics")
    return _affine(F.batch_norm(x, mean, variance, **options), weight, bias, after)


@decomposes("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    return _affine(F.group_norm(x, groups, eps=eps), weight, bias, x.dim() - 2)


@decomposes("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or weight.dim() != 2:
        return _affine(x @ weight.t(), None, bias)
    return F.linear(x, weight) + bias


@decomposes("embedding")
def _embedding(
    ids: Tensor, weight: Tensor, padding_idx: Any = None, **options: Any
) -> Tensor:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise lacking("embedding with max_norm or scale_grad_by_freq")
    if padding_idx is not None and weight.requires_grad:
        raise lacking("embedding with padding_idx and computed weights")
    return weight[ids]


@decomposes("tril", torch.ge)
@decomposes("triu", torch.le)
def _triangle(keeps: Any, x: Tensor, diagonal: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return torch.where(keeps(rows[:, None] + diagonal, columns[None, :]), x, 0).to(
        x.dtype
    )


@decomposes("eye")
def _eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    return torch.arange(n)[:, None] == torch.arange(m or n)[None, :]


@decomposes("linspace")
def _linspace(start: float, end: float, steps: int, **options: Any) -> Tensor:
    return torch.arange(steps) * ((end - start) / (steps - 1)) + start


@decomposes("meshgrid")
def _meshgrid(*given: Any, indexing: str | None = None) -> list[Tensor]:
    rows = listed_sizes(given)
    order = [1, 0, *range(2, len(rows))] if indexing == "xy" else list(range(len(rows)))
    shape = [rows[at].size(0) for at in order]
    return [
        row.view([-1 if at == own else 1 for at in order]).expand(shape)
        for own, row in enumerate(rows)
    ]


@decomposes("broadcast_tensors")
def _broadcast(*tensors: Tensor) -> list[Tensor]:
    total = reduce(torch.add, map(torch.zeros_like, tensors))
    return [each.expand_as(total) for each in tensors]


@decomposes("diff")
def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None) -> Tensor:
    x = x if prepend is None else torch.cat([prepend, x], dim)
    for _ in range(n):
        count = x.size(dim) - 1
        x = torch.sub(x.narrow(dim, 1, count), x.narrow(dim, 0, count))
    return x


@decomposes("channel_shuffle native_channel_shuffle")
def _shuffle(x: Tensor, groups: int) -> Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).flatten(1, 2)


@decomposes("unfold")
def _windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    dim = dimension % x.dim()
    starts = torch.arange(0, x.size(dim) - size + 1, step)
    places = starts[:, None] + torch.arange(size)[None, :]
    index: Any = *[ALL] * dim, places
    return x[index].movedim(dim + 1, -1)


@decomposes("pad")
def _pad(x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "constant":
        raise lacking(f"{mode} padding of these dimensions")
    for back, sides in enumerate(zip(pad[::2], pad[1::2]), 1):
        cuts = [-min(plain(cells), 0) for cells in sides]
        if any(cuts):
            x = x.narrow(-back, cuts[0], x.size(-back) - sum(cuts))
        before, after = (
            [
                x.new_full(
                    (*x.shape[:-back], n, *x.shape[x.dim() - back + 1 :]), value or 0
                )
            ]
            if plain(n) > 0
            else []
            for n in sides
        )
        x = torch.cat([*before, x, *after], -back)
    return x


@decomposes("setitem")
def _assign(x: Tensor, index: Any, value: Any) -> Tensor:
    """What an assignment to a mask or a slice leaves, as a new tensor."""
    if getattr(index, "dtype", None) is torch.bool and not getattr(value, "ndim", 0):
        return torch.where(index[(..., *[None] * (x.dim() - index.dim()))], value, x)
    items = by_dimension(index, x.dim())
    if not all(isinstance(each, int | slice) for each in items):
        raise lacking("assignment to places that a tensor gives")
    old = x[tuple(items)]
    if torch.is_tensor(value) and storage_of(value) == storage_of(x):
        if _cells(value) != _cells(old):
            raise lacking("assignment from one part of a tensor to another")
        # The end of `x[:, :2] += y`, which has changed x already.
        return x
    new = (
        value.to(x.dtype).expand_as(old)
        if torch.is_tensor(value)
        else torch.full_like(old, value)
    )
    for dim, item in enumerate(items):
        new = new.unsqueeze(dim) if isinstance(item, int) else new
    return _replaced(x, items, new, 0)


def _cells(x: Tensor) -> tuple[object, ...]:
    return plain(tuple(x.shape)), x.stride(), x.storage_offset()


def _replaced(x: Tensor, items: list[Any], new: Tensor, dim: int) -> Tensor:
    if dim == x.dim():
        return new
    item = items[dim]
    item = slice(item, item + 1 or None) if isinstance(item, int) else item
    if item.step not in (None, 1):
        raise lacking("assignment to a slice with a step")
    leading = (ALL,) * dim
    parts = [_replaced(x[(*leading, item)], items, new, dim + 1)]
    if item.start is not None and x[(*leading, slice(plain(item.start)))].numel():
        parts.insert(0, x[(*leading, slice(item.start))])
    if item.stop is not None and len(range(plain(x.size(dim)))[plain(item.stop) :]):
        parts.append(x[(*leading, slice(item.stop, None))])
    return torch.cat(parts, dim)


@decomposes("multi_head_attention_forward")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor | None,
    bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    **options: Any,
) -> Tensor:
    """`MultiheadAttention` in plain operations, for uses that the `Attention` layer does not cover."""
    if add_zero_attn or bias_k is not None:
        raise lacking("attention with added keys")
    own = [options[f"{name}_proj_weight"] for name in "qkv"]
    weights = own if weight is None else weight.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    q, k, v = (
        F.linear(*each).unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)
        for each in zip((query, key, value), weights, biases)
    )
    mask, padding = options["attn_mask"], options["key_padding_mask"]
    masks = [] if padding is None else [padding[:, None, None]]
    if mask is not None:
        masks.append(mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask)
    scores = [
        x if x.is_floating_point() else torch.where(x, -math.inf, 0.0) for x in masks
    ]
    y = F.scaled_dot_product_attention(
        q,
        k,
        v,
        reduce(torch.add, scores) if scores else None,
        dropout * options["training"],
    )
    return F.linear(y.permute(2, 0, 1, 3).flatten(2), out_weight, out_bias)
