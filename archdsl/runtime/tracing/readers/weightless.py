"""Readers of pools, activations and other functions of one tensor."""

from typing import Any

from archdsl.layers import Layer, Layout, activation, pooling
from archdsl.layers.arguments import per_axis
from archdsl.layers.noise import DO, AlphaDropout, ChannelDropout, Noise
from archdsl.layers.normalisation import LRN
from archdsl.layers.rearrange import PixelShuffle, PixelUnshuffle, Unfold
from archdsl.layers.resize import Pad, Up
from archdsl.runtime.tracing.operands import Samples, operand, view_of
from archdsl.runtime.tracing.readers.table import dropout_rate, reads, sizes_of
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.sizes import follows_input, plain, symbolic
from archdsl.runtime.tracing.trace import lacking
from archdsl.runtime.tracing.views import View
from archdsl.symbols import same


def _on_map(r: Recording, kind: type[Layer], input: Any, /, **arguments: Any) -> View:
    samples = Samples.of(r, input)
    return samples.result(samples.apply(kind, **arguments))


def _on_values(
    r: Recording, kind: type[Layer], input: Any, /, **arguments: Any
) -> View:
    x, batch = operand(r, input)
    is_random = kind is Noise or arguments.get("p")
    if is_random and batch.dim is not None and not x.tensor.is_batched:
        raise lacking("noise that differs between samples on a tensor that does not")
    return r.view(r.apply(kind, [x], **arguments), batch)


@reads("local_response_norm")
def _lrn(r: Recording, input: Any, size: int, alpha: float, **options: Any) -> View:
    return _on_map(
        r, LRN, input, n=size, alpha=float(f"{alpha / size:.12g}"), **options
    )


def _pool(
    r: Recording,
    kind: type[pooling.Pool],
    input: Any,
    kernel: Any,
    stride: Any,
    **options: Any,
) -> View:
    k, s = sizes_of(kernel), sizes_of(stride or kernel)
    positions = view_of(r, input).shape[2:]
    if follows_input(k) and same(
        symbolic(per_axis(k, len(positions))), symbolic(positions)
    ):
        whole = pooling.AdaptiveMP if kind is pooling.MP else pooling.AdaptiveAP
        return _on_map(r, whole, input, size=1)
    return _on_map(r, kind, input, k=k, s=None if s == k else s, **options)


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
) -> View:
    if sizes_of(dilation) != 1:
        raise lacking("dilated pool")
    return _pool(
        r, pooling.MP, input, kernel_size, stride, p=sizes_of(padding), ceil=ceil_mode
    )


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
) -> View:
    if divisor_override is not None:
        raise lacking("average pool with divisor_override")
    options = {"p": sizes_of(padding), "ceil": ceil_mode}
    if not count_include_pad and options["p"] != 0:
        options["count_include_pad"] = False
    return _pool(r, pooling.AP, input, kernel_size, stride, **options)


@reads(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", pooling.AdaptiveAP
)
@reads(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", pooling.AdaptiveMP
)
def _adaptive(kind: Any, r: Recording, input: Any, output_size: Any, **_: Any) -> View:
    if isinstance(output_size, list | tuple):
        own = view_of(r, input).shape[2:]
        output_size = [
            old if new is None else new for new, old in zip(output_size, own)
        ]
    return _on_map(r, kind, input, size=sizes_of(output_size))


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
) -> View:
    """Reads a function that works on each value alone.

    `fields` has the layer's name for each of the function's arguments.
    """
    given = dict(zip(fields, args)) | named
    return _on_values(r, kind, input, **{fields[name]: given[name] for name in given})


_WITHOUT_ARGUMENTS = (
    "ReLU ReLU6 SELU SiLU Mish Hardswish Hardsigmoid Sigmoid Tanh Softsign"
)
for _kind in _WITHOUT_ARGUMENTS.split():
    reads(_kind.lower(), getattr(activation, _kind), {})(_pointwise)
reads("log_sigmoid", activation.LogSigmoid, {})(_pointwise)


@reads("softplus")
def _softplus(
    r: Recording, input: Any, beta: float = 1.0, threshold: float = 20
) -> View:
    if threshold != 20:
        raise lacking("softplus with another threshold than 20")
    return _on_values(r, activation.Softplus, input, beta=beta)


@reads("dropout", DO)
@reads("alpha_dropout", AlphaDropout)
def _dropout(
    kind: type[DO],
    r: Recording,
    input: Any,
    p: float = 0.5,
    training: bool = True,
    **options: Any,
) -> View:
    training = options.get("train", training)
    return _on_values(r, kind, input, p=dropout_rate(r, p, training))


@reads("dropout1d", [3])
@reads("dropout2d", [2, 3, 4])
@reads("dropout3d", [5])
def _channel_dropout(
    dims: list[int], r: Recording, input: Any, p: float, training: bool, **_: Any
) -> View:
    """Reads a dropout of whole channels.

    With other numbers of axes than `dims`, PyTorch takes the batch for the channels.
    """
    if input.dim() not in dims:
        raise lacking("channel dropout of another rank than its input")
    return _on_map(r, ChannelDropout, input, p=dropout_rate(r, p, training))


@reads("pixel_shuffle", PixelShuffle)
@reads("pixel_unshuffle", PixelUnshuffle)
def _pixels(
    kind: type[Layer], r: Recording, input: Any, *given: int, **named: int
) -> View:
    (factor,) = *given, *named.values()
    return _on_map(r, kind, input, r=factor)


@reads("unfold")
def _unfold(r: Recording, input: Any, kernel_size: Any, **window: Any) -> View:
    """F.unfold, which passes all three by name. The method of that name takes other arguments."""
    s, p, d = (sizes_of(window[name]) for name in ("stride", "padding", "dilation"))
    samples = Samples.of(r, input)
    patches = samples.apply(Unfold, k=sizes_of(kernel_size), s=s, p=p, d=d)
    return r.view(patches, samples.view.batch).padded(len(samples.view.axes) - 1)


@reads("pad")
def _pad(
    r: Recording, input: Any, pad: Any, mode: Any = "constant", value: Any = None
) -> View:
    # Older models hold the numbers in tensors.
    pad = [view_of(r, cells).base for cells in pad]
    if not (any(pad) or follows_input(pad)):
        return view_of(r, input)
    pairs = [*zip(pad[::2], pad[1::2]), *[(0, 0)] * input.dim()][: input.dim()][::-1]
    is_used = [any(pair) or follows_input(pair) for pair in pairs]
    if min(plain(pad)) < 0 or value or is_used[0]:
        raise TypeError(pad)
    if not is_used[1] and 2 < input.dim() <= 5:
        mode = "zeros" if mode == "constant" else mode
        return _on_map(r, Pad, input, n=_sides(pairs[2:]), mode=mode)
    x, batch = operand(r, input, Layout.LAST)
    if is_used[-1] or mode != "constant" or batch.dim != 0:
        raise TypeError(pad)
    x = r.read_as(x, Layout.LAST) if x.tensor.layout is Layout.PLAIN else x
    return r.view(r.apply(Pad, [x], n=_sides(pairs[not batch.is_folded : -1])), batch)


def _sides(pairs: list[Any]) -> Any:
    sides = tuple(map(sizes_of, pairs))
    return sizes_of(sides) if all(isinstance(each, int) for each in sides) else sides


@reads("interpolate")
def _interpolate(
    r: Recording, input: Any, size: Any, scale_factor: Any, mode: Any, **options: Any
) -> View:
    positions = view_of(r, input).shape[2:]
    rank = len(positions)
    size, scale = (
        tuple(each) if isinstance(each, list) else each for each in (size, scale_factor)
    )
    if size is not None and same(symbolic(per_axis(size, rank)), symbolic(positions)):
        return view_of(r, input)
    if mode == "area" and size is not None:
        return _on_map(r, pooling.AdaptiveAP, input, size=sizes_of(size))
    if options.get("antialias") or mode in ("area", "nearest-exact"):
        raise lacking("such mode of resizing")
    arguments = {"mode": mode, "align_corners": bool(options.get("align_corners"))}
    if size is not None:
        sizes = per_axis(size, rank)
        scale = tuple(plain(new) // plain(old) for new, old in zip(sizes, positions))
        scaled = tuple(old * times for old, times in zip(positions, scale))
        if not (follows_input(sizes) and same(symbolic(sizes), symbolic(scaled))):
            return _on_map(r, Up, input, size=sizes_of(size), **arguments)
    scales = (
        int(n) if n == int(n) and not follows_input(n) else n
        for n in per_axis(scale, rank)
    )
    return _on_map(r, Up, input, scale=sizes_of(tuple(scales)), **arguments)
