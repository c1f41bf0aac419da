"""Readers of pools, activations and other functions of one tensor."""

from math import inf
from typing import Any

from archdsl.graph import Node, Value
from archdsl.layers import Layer, Layout, activation, pooling
from archdsl.layers.arguments import per_axis
from archdsl.layers.linear import Affine
from archdsl.layers.lowering import compact
from archdsl.layers.noise import DO, AlphaDropout, ChannelDropout, Noise
from archdsl.layers.normalisation import LRN, L2Norm
from archdsl.layers.rearrange import PixelUnshuffle, Unfold
from archdsl.layers.resize import Pad, Up
from archdsl.runtime.tracing.readers.table import dropout_rate, reads, sizes_of
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import lacking


@reads("local_response_norm")
def _lrn(r: Recording, input: Any, size: int, alpha: float, **options: Any) -> Node:
    layer = LRN(n=size, alpha=float(f"{alpha / size:.12g}"), **options)
    return Node(layer, [r.value(input, Layout.FIRST)])


def _window(kernel: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    k, s = sizes_of(kernel), sizes_of(stride or kernel)
    return {"k": k, "s": None if s == k else s, "p": sizes_of(padding), "ceil": ceil}


@reads("max_pool1d max_pool2d max_pool3d")
def _max_pool(
    r: Recording,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    if sizes_of(dilation) != 1:
        raise lacking("dilated pool")
    layer = pooling.MP(**_window(kernel_size, stride, padding, ceil_mode))
    return Node(layer, [r.value(input, Layout.FIRST)])


@reads("avg_pool1d avg_pool2d avg_pool3d")
def _avg_pool(
    r: Recording,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Node:
    if divisor_override is not None:
        raise lacking("average pool with divisor_override")
    arguments = _window(kernel_size, stride, padding, ceil_mode)
    if not count_include_pad and arguments["p"] != 0:
        arguments["count_include_pad"] = False
    return Node(pooling.AP(**arguments), [r.value(input, Layout.FIRST)])


@reads(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", pooling.AdaptiveAP
)
@reads(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", pooling.AdaptiveMP
)
def _adaptive(kind: Any, r: Recording, input: Any, output_size: Any, **_: Any) -> Node:
    return Node(kind(size=sizes_of(output_size)), [r.value(input, Layout.FIRST)])


@reads("mean", pooling.GAP, pooling.AdaptiveAP)
@reads("amax", pooling.GMP, pooling.AdaptiveMP)
@reads("sum", pooling.GSP, None)
def _reduction(
    pool: type[Layer],
    with_keepdim: type[pooling.AdaptivePool] | None,
    r: Recording,
    input: Any,
    dim: Any = None,
    keepdim: bool = False,
) -> Node:
    x = r.value(input)
    axes = {axis % input.dim() for axis in per_axis(dim, 1) if axis is not None}
    positions = set(range(1, input.dim())) - {x.tensor.feature_axis % input.dim()}
    if axes and axes == positions:
        if not keepdim:
            return Node(pool(), [x])
        if with_keepdim and x.tensor.is_map:
            return Node(with_keepdim(size=1), [x])
    raise lacking("reduction over other axes than all the positions")


@reads("randn_like", Noise, {})
@reads("leaky_relu", activation.LeakyReLU, {"negative_slope": "slope"})
@reads("elu", activation.ELU, {"alpha": "alpha"})
@reads("celu", activation.CELU, {"alpha": "alpha"})
@reads("gelu", activation.GELU, {"approximate": "approx"})
def _pointwise(
    kind: type[Layer],
    fields: dict[str, str],
    r: Recording,
    input: Any,
    *args: Any,
    inplace: bool = False,
    **named: Any,
) -> Node:
    """`fields` has the layer's name for each of the function's arguments."""
    given = dict(zip(fields, args)) | named
    return Node(kind(**{fields[name]: given[name] for name in given}), [r.value(input)])


_WITHOUT_ARGUMENTS = (
    "ReLU ReLU6 SELU SiLU Mish Hardswish Hardsigmoid Sigmoid Tanh Softsign Abs Exp"
)
for _kind in _WITHOUT_ARGUMENTS.split():
    reads(_kind.lower(), getattr(activation, _kind), {})(_pointwise)
reads("log_sigmoid", activation.LogSigmoid, {})(_pointwise)


@reads("softplus")
def _softplus(
    r: Recording, input: Any, beta: float = 1.0, threshold: float = 20
) -> Node:
    if threshold != 20:
        raise lacking("softplus with another threshold than 20")
    return Node(activation.Softplus(beta=beta), [r.value(input)])


@reads("dropout", DO)
@reads("alpha_dropout", AlphaDropout)
def _dropout(
    kind: type[DO],
    r: Recording,
    input: Any,
    p: float = 0.5,
    training: bool = True,
    **_: Any,
) -> Node:
    return Node(kind(p=dropout_rate(r, p, training)), [r.value(input)])


@reads("dropout1d", [3])
@reads("dropout2d", [2, 3, 4])
@reads("dropout3d", [5])
def _channel_dropout(
    dims: list[int], r: Recording, input: Any, p: float, training: bool, **_: Any
) -> Node:
    """With other numbers of axes than `dims`, PyTorch takes the batch for the channels."""
    if input.dim() not in dims:
        raise lacking("channel dropout of another rank than its input")
    layer = ChannelDropout(p=dropout_rate(r, p, training))
    return Node(layer, [r.value(input, Layout.FIRST)])


@reads("neg")
def _negative(r: Recording, input: Any) -> Node:
    return Node(Affine(mul=-1, add=0), [r.value(input)])


@reads("hardtanh", (-1, 1))
@reads("clamp clip", (None, None))
def _clamp(
    defaults: tuple[Any, Any], r: Recording, input: Any, *args: Any, **named: Any
) -> Node:
    low, high = (*args, *defaults[len(args) :])[:2]
    low = named.get("min", named.get("min_val", low))
    high = named.get("max", named.get("max_val", high))
    if kind := {(0, 6): activation.ReLU6, (0, None): activation.ReLU}.get((low, high)):
        return Node(kind(), [r.value(input)])
    is_fixed = all(isinstance(bound, int | float) for bound in (low, high))
    if not (is_fixed and -inf < low < high < inf):
        raise lacking("clamp but that of ReLU, and those between two numbers")
    return Node(activation.Hardtanh(low=low, high=high), [r.value(input)])


def _along_features(r: Recording, input: Any, dim: int, what: str) -> Value:
    x = r.value(input)
    if (dim - x.tensor.feature_axis) % input.dim():
        raise lacking(f"{what} over another axis than the features")
    return x


@reads("softmax", activation.Softmax)
@reads("log_softmax", activation.LogSoftmax)
def _softmax(kind: Any, r: Recording, input: Any, dim: Any = None, **_: Any) -> Node:
    x = _along_features(r, input, 1 if dim is None else dim, "softmax")
    return Node(kind(), [x])


@reads("glu")
def _glu(r: Recording, input: Any, dim: int = -1) -> Node:
    return Node(activation.GLU(), [_along_features(r, input, dim, "GLU")])


@reads("normalize")
def _normalize(
    r: Recording, input: Any, p: float, dim: int, eps: float, out: Any = None
) -> Node:
    if p != 2 or out is not None:
        raise lacking("normalisation by another norm than the Euclidean")
    return Node(L2Norm(eps=eps), [_along_features(r, input, dim, "normalisation")])


@reads("pixel_unshuffle")
def _pixel_unshuffle(r: Recording, input: Any, downscale_factor: int) -> Node:
    return Node(PixelUnshuffle(r=downscale_factor), [_image(r, input)])


@reads("unfold")
def _unfold(r: Recording, input: Any, kernel_size: Any, **window: Any) -> Node:
    """F.unfold, which passes all three by name. The method of that name takes other arguments."""
    s, p, d = (sizes_of(window[name]) for name in ("stride", "padding", "dilation"))
    return Node(Unfold(k=sizes_of(kernel_size), s=s, p=p, d=d), [_image(r, input)])


def _image(r: Recording, input: Any) -> Value:
    if input.dim() != 4:
        raise lacking("such rearrangement of a tensor that is not a batch of images")
    return r.value(input, Layout.FIRST)


@reads("pad")
def _pad(
    r: Recording, input: Any, pad: Any, mode: Any = "constant", value: Any = None
) -> Node:
    x = r.value(input, Layout.FIRST)
    pairs = list(zip(pad[::2], pad[1::2]))
    if (value and any(pad)) or min(pad) < 0 or any(map(any, pairs[x.tensor.rank :])):
        raise lacking(
            "padding of the channels, by a negative amount, or with another value than 0"
        )
    pairs = [*pairs, *[(0, 0)] * x.tensor.rank][: x.tensor.rank]
    sides = tuple(compact(pair) for pair in reversed(pairs))
    n = compact(sides) if all(isinstance(each, int) for each in sides) else sides
    return Node(Pad(n=n, mode="zeros" if mode == "constant" else mode), [x])


@reads("interpolate")
def _interpolate(
    r: Recording, input: Any, size: Any, scale_factor: Any, mode: Any, **options: Any
) -> Node:
    x = r.value(input, Layout.FIRST)
    if options.get("antialias") or mode in ("area", "nearest-exact"):
        raise lacking("such mode of resizing")
    scales, spatial = per_axis(scale_factor, x.tensor.rank), x.tensor.spatial
    if size is not None:
        scales = tuple(n / old for n, old in zip(per_axis(size, len(spatial)), spatial))
    scale = compact(tuple(int(each) if each == int(each) else each for each in scales))
    corners = bool(options.get("align_corners"))
    return Node(Up(scale=scale, mode=mode, align_corners=corners), [x])
