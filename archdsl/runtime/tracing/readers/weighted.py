"""Readers of the functions that take weights."""

from functools import reduce
from math import comb
from typing import Any

import torch

from archdsl.graph import Value
from archdsl.layers import Layout
from archdsl.layers.activation import PReLU
from archdsl.layers.convolution import Conv, ConvT
from archdsl.layers.embedding import Embed
from archdsl.layers.linear import Linear
from archdsl.layers.normalisation import BN, GN, LN, InstanceNorm, RMSNorm, RunningNorm
from archdsl.layers.pooling import AP
from archdsl.runtime.tracing import mistakes, repairs
from archdsl.runtime.tracing.operands import (
    Samples,
    features_last,
    operand,
    shared,
    view_of,
)
from archdsl.runtime.tracing.readers.table import reads, sizes_of
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import Blame, Unreadable, lacking
from archdsl.runtime.tracing.views import Batch, View


def is_own(r: Recording, tensor: Any) -> bool:
    """Whether a layer can hold a tensor: one of the `state_dict`, at most reshaped or transposed."""
    if tensor is None:
        return True
    if not r.is_stored(tensor):
        if isinstance(tensor, torch.nn.Parameter):
            raise mistakes.unregistered(r, tensor)
        return False
    owner = r.owner(tensor)
    is_transposed = tensor.dim() == 2 and tensor.stride() == owner.stride()[::-1]
    is_whole = (
        tensor.numel() == owner.numel() and tensor.requires_grad == owner.requires_grad
    )
    return tensor is owner or (is_whole and (tensor.is_contiguous() or is_transposed))


def _require_own(r: Recording, *tensors: Any) -> None:
    if not all([is_own(r, each) for each in tensors]):  # noqa: C419
        raise lacking("such layer with computed weights")


def _require_both(weight: Any, bias: Any) -> None:
    if (weight is None) != (bias is None):
        raise lacking("such norm with only one of its weight and its bias")


def with_channels(r: Recording, samples: Samples, channels: int) -> Samples:
    x = samples.x
    item = x.tensor.reshaped(x.shape[samples.each :])
    if item.shape[0] == channels:
        return samples
    why = mistakes.wrong_channels(r, item, channels)
    if samples.each or samples.was_last or not x.tensor.is_batched:
        raise why
    x = x if x.tensor.layout is Layout.FIRST else r.read_as(x, Layout.FIRST)
    return samples._replace(x=repairs.claiming(r, x, channels, why))


def with_features(r: Recording, tensor: Any, features: int) -> tuple[Value, Batch]:
    view = view_of(r, tensor)
    if tensor.size(-1) == features:
        return features_last(r, tensor)
    x = r.settled(view)
    if not x.shape:
        raise lacking("layer that works along the batch")
    why = mistakes.wrong_features(r, x.tensor, features, x.tensor.is_map)
    if x.tensor.is_map:
        raise why
    x = r.read_as(x, Layout.LAST) if x.tensor.layout is Layout.PLAIN else x
    return repairs.claiming(r, x, features, why), view.batch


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
) -> View:
    samples = with_channels(r, Samples.of(r, input), weight.size(1) * groups)
    if samples.was_last:
        _warn_if_embedded(r, input)
    k, s, p, d = map(sizes_of, (weight.shape[2:], stride, padding, dilation))
    is_plain = bias is None and (p, d, *weight.shape[:2]) == (0, 1, groups, 1)
    if (
        is_plain
        and not (weight.requires_grad or r.is_stored(weight))
        and _is_binomial(weight)
    ):
        return _blur(samples, weight.size(2), s)
    _require_own(r, bias)
    is_held = is_own(r, weight)
    named = {} if is_held else {"weight": shared(r, weight)}
    y = samples.apply(
        Conv,
        named,
        out=len(weight),
        k=k,
        s=s,
        p=p,
        d=d,
        g=groups,
        bias=bias is not None,
    )
    return samples.result(r.weighted(y, weight=weight if is_held else None, bias=bias))


def _warn_if_embedded(r: Recording, input: Any) -> None:
    x = view_of(r, input).base
    while isinstance(x, Value) and x.producer and x.producer.kind == "DO":
        x = x.producer.inputs[0]
    if isinstance(x, Value) and x.producer and x.producer.kind == "Embed":
        positions, features = x.shape[0], x.shape[-1]
        r.warn(
            f"{r.layer} takes the {positions} positions of an embedding for its channels, "
            f"and slides along the {features} features",
            f"Build it for {features} channels, and give it x.transpose(1, 2).",
        )


def _is_binomial(weight: torch.Tensor) -> bool:
    n = weight.size(2) - 1
    if n == 0 or len(set(weight.shape[2:])) > 1 or weight.is_meta:
        return False
    row = weight.new_tensor([comb(n, i) / 2**n for i in range(n + 1)])
    return torch.allclose(
        weight, reduce(lambda grid, _: grid[..., None] * row, weight.shape[3:], row)
    )


def _blur(samples: Samples, k: int, stride: Any) -> View:
    """A blur pool's fixed filter averages neighbours k - 1 times."""
    for _ in range(k - 2):
        samples = samples._replace(x=samples.apply(AP, k=2, s=1))
    return samples.result(samples.apply(AP, k=2, s=None if stride == 2 else stride))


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
) -> View:
    samples = with_channels(r, Samples.of(r, input), len(weight))
    _require_own(r, weight, bias)
    k, s, p, d = map(sizes_of, (weight.shape[2:], stride, padding, dilation))
    out, op = weight.size(1) * groups, sizes_of(output_padding)
    y = samples.apply(
        ConvT, out=out, k=k, s=s, p=p, d=d, op=op, g=groups, bias=bias is not None
    )
    return samples.result(r.weighted(y, weight=weight, bias=bias))


@reads("linear")
def _linear(r: Recording, input: Any, weight: Any, bias: Any = None) -> View:
    out, features = weight.shape
    x, batch = with_features(r, input, features)
    is_held = is_own(r, weight)
    _require_own(r, bias)
    named = {} if is_held else {"weight": shared(r, weight)}
    y = r.apply(Linear, [x], named, out=out, bias=bias is not None)
    return r.view(r.weighted(y, weight=weight if is_held else None, bias=bias), batch)


@reads("embedding")
def _embedding(
    r: Recording, input: Any, weight: Any, padding_idx: Any = None, **options: Any
) -> View:
    _require_own(r, weight)
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise TypeError(options)
    if not weight.requires_grad and r.importing:
        raise lacking("frozen embedding")
    padding = None if padding_idx is None else padding_idx % len(weight)
    view = view_of(r, input)
    # Positions often come with a batch of one, which the result gets back.
    ones = (
        0 if view.is_batched else next((at for at, a in enumerate(view.axes) if a), 0)
    )
    x = r.settled(view := view.with_axes(view.axes[ones:]))
    y = r.apply(Embed, [x], vocab=len(weight), dim=weight.size(1), padding_idx=padding)
    return r.view(r.weighted(y, weight=weight), view.batch).padded(input.dim() + 1)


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
) -> View:
    uses_batch = training if kind is BN else use_input_stats
    if running_mean is not None and uses_batch != r.training:
        raise Unreadable(
            f"{r.layer} keeps its running statistics fixed in training"
            if r.training
            else f"{r.layer} updates its running statistics in inference",
            "Let it follow the model's mode for the import, and set its mode in the loaded model.",
            Blame.MISTAKE,
        )
    _require_own(r, weight, bias, running_mean, running_var)
    _require_both(weight, bias)
    if running_mean is None and not view_of(r, input).is_batched:
        raise lacking("norm of a weight")
    samples = Samples.of(r, input)
    if (sized := running_mean if weight is None else weight) is not None:
        samples = with_channels(r, samples, len(sized))
    if samples.each and input.dim() == 2:
        x = (
            samples.x
            if samples.x.tensor.layout is Layout.LAST
            else r.read_as(samples.x, Layout.LAST)
        )
        samples = samples._replace(x=x, each=False)
    # A module with momentum=None passes a factor that changes with each batch.
    is_cumulative = getattr(r.module, "momentum", momentum) is None
    y = samples.apply(
        kind,
        eps=eps,
        momentum=None if is_cumulative else round(momentum, 12),
        affine=weight is not None,
        track_running_stats=running_mean is not None,
    )
    statistics = {"running_mean": running_mean, "running_var": running_var}
    return samples.result(r.weighted(y, weight=weight, bias=bias, **statistics))


@reads("layer_norm")
def _layer_norm(
    r: Recording,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> View:
    (features,) = normalized_shape
    _require_own(r, weight, bias)
    if weight is None and bias is not None:
        raise TypeError(bias)
    x, batch = with_features(r, input, features)
    affine = weight is not None
    y = r.apply(LN, [x], eps=eps, affine=affine, bias=bias is not None or not affine)
    return r.view(r.weighted(y, weight=weight, bias=bias), batch)


@reads("rms_norm")
def _rms_norm(
    r: Recording, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> View:
    (features,) = normalized_shape
    _require_own(r, weight)
    x, batch = with_features(r, input, features)
    y = r.apply(RMSNorm, [x], eps=eps, affine=weight is not None)
    return r.view(r.weighted(y, weight=weight), batch)


@reads("group_norm")
def _group_norm(
    r: Recording,
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> View:
    _require_own(r, weight, bias)
    _require_both(weight, bias)
    samples = Samples.of(r, input)
    samples = samples if weight is None else with_channels(r, samples, len(weight))
    y = samples.apply(GN, groups=num_groups, eps=eps, affine=weight is not None)
    return samples.result(r.weighted(y, weight=weight, bias=bias))


@reads("prelu")
def _prelu(r: Recording, input: Any, weight: Any) -> View:
    _require_own(r, weight)
    if weight.numel() == 1:
        x, batch = operand(r, input)
        return r.view(r.weighted(r.apply(PReLU, [x]), weight=weight), batch)
    samples = with_channels(r, Samples.of(r, input), len(weight))
    if samples.x.tensor.layout is Layout.PLAIN and not samples.each:
        samples = samples._replace(x=r.read_as(samples.x, Layout.FIRST))
    return samples.result(
        r.weighted(samples.apply(PReLU, per_feature=True), weight=weight)
    )
