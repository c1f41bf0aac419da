"""Readers of the functions that take weights."""

from functools import reduce
from math import comb
from typing import Any

import torch

from archdsl.graph import Node, Value
from archdsl.layers import Layout
from archdsl.layers.activation import PReLU
from archdsl.layers.convolution import Conv, ConvT
from archdsl.layers.embedding import Embed
from archdsl.layers.linear import Linear
from archdsl.layers.normalisation import BN, GN, LN, InstanceNorm, RMSNorm, RunningNorm
from archdsl.layers.pooling import AP
from archdsl.runtime.tracing.readers.table import features_last, reads, sizes_of
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import Unreadable, lacking


@reads("conv1d conv2d conv3d")
def _conv(
    r: Recording,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    x = r.claiming(r.value(input, Layout.FIRST), weight.size(1) * groups)
    k, s, p, d = map(sizes_of, (weight.shape[2:], stride, padding, dilation))
    is_plain = bias is None and (p, d, *weight.shape[:2]) == (0, 1, groups, 1)
    if is_plain and not r.is_learned(weight) and _is_binomial(weight):
        return _blur(r, x, weight.size(2), s)
    layer = Conv(out=len(weight), k=k, s=s, p=p, d=d, g=groups, bias=bias is not None)
    return r.weighted(layer, x, weight=weight, bias=bias)


def _is_binomial(weight: torch.Tensor) -> bool:
    n = weight.size(2) - 1
    if n == 0 or len(set(weight.shape[2:])) > 1:
        return False
    row = weight.new_tensor([comb(n, i) / 2**n for i in range(n + 1)])
    return torch.allclose(
        weight, reduce(lambda grid, _: grid[..., None] * row, weight.shape[3:], row)
    )


def _blur(r: Recording, x: Value, k: int, stride: Any) -> Node:
    """A blur pool's fixed filter, which a Conv would train, averages neighbours k - 1 times."""
    for _ in range(k - 2):
        x = r.add(Node(pool := AP(k=2, s=1), [x]), pool.output(x.tensor))
    return Node(AP(k=2, s=None if stride == 2 else stride), [x])


@reads("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    r: Recording,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Node:
    x = r.claiming(r.value(input, Layout.FIRST), len(weight))
    k, s, p, d = map(sizes_of, (weight.shape[2:], stride, padding, dilation))
    out, op = weight.size(1) * groups, sizes_of(output_padding)
    layer = ConvT(out=out, k=k, s=s, p=p, d=d, op=op, g=groups, bias=bias is not None)
    return r.weighted(layer, x, weight=weight, bias=bias)


@reads("linear")
def _linear(r: Recording, input: Any, weight: Any, bias: Any = None) -> Node:
    x = features_last(r, input, "Linear", weight.size(1))
    layer = Linear(out=len(weight), bias=bias is not None)
    return r.weighted(layer, x, weight=weight, bias=bias)


@reads("embedding")
def _embedding(
    r: Recording, input: Any, weight: Any, padding_idx: Any = None, **options: Any
) -> Node:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise lacking("embedding with max_norm or scale_grad_by_freq")
    padding = None if padding_idx is None else padding_idx % len(weight)
    layer = Embed(vocab=len(weight), dim=weight.size(1), padding_idx=padding)
    return r.weighted(layer, r.value(input), weight=weight)


@reads("batch_norm", BN)
@reads("instance_norm", InstanceNorm)
def _running_norm(
    kind: type[RunningNorm],
    r: Recording,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    use_input_stats: bool = True,
) -> Node:
    uses_batch = training if kind is BN else use_input_stats
    if running_mean is not None and uses_batch != r.training:
        raise Unreadable(
            "this norm keeps its running statistics fixed in training"
            if r.training
            else "this norm updates its running statistics in inference",
            "Let it follow the model's mode for the import, and set its mode in the loaded model.",
        )
    x = r.value(input, Layout.FIRST)
    if (sized := running_mean if weight is None else weight) is not None:
        x = r.claiming(x, len(sized))
    # A module with momentum=None passes a factor that changes with each batch.
    is_cumulative = getattr(r.module, "momentum", momentum) is None
    layer = kind(
        eps=eps,
        momentum=None if is_cumulative else round(momentum, 12),
        affine=weight is not None,
        track_running_stats=running_mean is not None,
    )
    statistics = {"running_mean": running_mean, "running_var": running_var}
    return r.weighted(layer, x, weight=weight, bias=bias, **statistics)


@reads("layer_norm")
def _layer_norm(
    r: Recording,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Node:
    if len(normalized_shape) != 1:
        raise lacking("layer norm over more than the features")
    x = features_last(r, input, "layer norm", normalized_shape[0])
    affine = weight is not None
    layer = LN(eps=eps, affine=affine, bias=bias is not None or not affine)
    return r.weighted(layer, x, weight=weight, bias=bias)


@reads("rms_norm")
def _rms_norm(
    r: Recording, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Node:
    x = features_last(r, input, "RMS norm", *normalized_shape)
    return r.weighted(RMSNorm(eps=eps, affine=weight is not None), x, weight=weight)


@reads("group_norm")
def _group_norm(
    r: Recording,
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Node:
    x = r.value(input, Layout.FIRST)
    x = x if weight is None else r.claiming(x, len(weight))
    layer = GN(groups=num_groups, eps=eps, affine=weight is not None)
    return r.weighted(layer, x, weight=weight, bias=bias)


@reads("prelu")
def _prelu(r: Recording, input: Any, weight: Any) -> Node:
    if weight.numel() == 1:
        return r.weighted(PReLU(), r.value(input), weight=weight)
    x = r.claiming(r.value(input, Layout.FIRST), len(weight))
    return r.weighted(PReLU(per_feature=True), x, weight=weight)
