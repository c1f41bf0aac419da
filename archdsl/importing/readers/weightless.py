"""Pools, activations and other functions of one tensor."""

from typing import Any

from archdsl.importing.readers.table import (
    READERS,
    Context,
    Reader,
    dropout_rate,
    reads,
    sizes_of,
    weights_of,
)
from archdsl.importing.trace import Lacking, Op
from archdsl.layers import Layout
from archdsl.layers.arguments import per_axis
from archdsl.layers.lowering import compact


@reads("local_response_norm")
def _lrn(
    c: Context,
    input: Any,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
) -> Op:
    return Op(
        "LRN",
        {"n": size, "k": k, "alpha": float(f"{alpha / size:.12g}"), "beta": beta},
        [c.value(input, Layout.FIRST)],
    )


def _pool_window(kernel: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    k, s = sizes_of(kernel), sizes_of(stride or kernel)
    return {"k": k, "s": None if s == k else s, "p": sizes_of(padding), "ceil": ceil}


@reads("max_pool1d max_pool2d max_pool3d")
def _max_pool(
    c: Context,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Op:
    if sizes_of(dilation) != 1:
        raise Lacking("dilated pool")
    return Op(
        "MP",
        _pool_window(kernel_size, stride, padding, ceil_mode),
        [c.value(input, Layout.FIRST)],
    )


@reads("avg_pool1d avg_pool2d avg_pool3d")
def _avg_pool(
    c: Context,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Op:
    arguments, x = (
        _pool_window(kernel_size, stride, padding, ceil_mode),
        c.value(input, Layout.FIRST),
    )
    if divisor_override is not None:
        raise Lacking("average pool with divisor_override")
    if not count_include_pad and arguments["p"] != 0:
        arguments["count_include_pad"] = False
    return Op("AP", arguments, [x])


def _adaptive(kind: str) -> Reader:
    def read(
        c: Context, input: Any, output_size: Any, return_indices: bool = False
    ) -> Op:
        return Op(kind, {"size": sizes_of(output_size)}, [c.value(input, Layout.FIRST)])

    return read


def _reduction(whole: str, keeping: str | None = None) -> Reader:
    def read(c: Context, input: Any, dim: Any = None, keepdim: bool = False) -> Op:
        x = c.value(input)
        axes = {
            axis % input.dim()
            for axis in per_axis(tuple(dim) if isinstance(dim, list) else dim, 1)
            if axis is not None
        }
        features = x.tensor.feature_axis % input.dim()
        if (
            axes != set(range(1, input.dim())) - {features}
            or not axes
            or (keepdim and not (keeping and x.tensor.is_map))
        ):
            raise Lacking("reduction over other axes than all the positions")
        return (
            Op(keeping, {"size": 1}, [x]) if keepdim and keeping else Op(whole, {}, [x])
        )

    return read


for _rank in (1, 2, 3):
    READERS |= {
        f"adaptive_avg_pool{_rank}d": _adaptive("AdaptiveAP"),
        f"adaptive_max_pool{_rank}d": _adaptive("AdaptiveMP"),
    }
READERS |= {
    "mean": _reduction("GAP", "AdaptiveAP"),
    "amax": _reduction("GMP", "AdaptiveMP"),
    "sum": _reduction("GSP"),
}


def _plain(kind: str) -> Reader:
    return lambda c, input, inplace=False: Op(kind, {}, [c.value(input)])


READERS |= {
    kind.lower(): _plain(kind)
    for kind in (
        "ReLU",
        "ReLU6",
        "SiLU",
        "Mish",
        "Hardswish",
        "Hardsigmoid",
        "Sigmoid",
        "Tanh",
        "Abs",
        "Exp",
    )
}


@reads("leaky_relu")
def _leaky_relu(
    c: Context, input: Any, negative_slope: float = 0.01, inplace: bool = False
) -> Op:
    return Op("LeakyReLU", {"slope": negative_slope}, [c.value(input)])


@reads("elu")
def _elu(c: Context, input: Any, alpha: float = 1.0, inplace: bool = False) -> Op:
    return Op("ELU", {"alpha": alpha}, [c.value(input)])


@reads("gelu")
def _gelu(c: Context, input: Any, approximate: str = "none") -> Op:
    return Op("GELU", {"approx": approximate}, [c.value(input)])


@reads("dropout")
def _dropout(
    c: Context, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Op:
    return Op("DO", {"p": dropout_rate(c, p, training)}, [c.value(input)])


@reads("neg")
def _negative(c: Context, input: Any) -> Op:
    return Op("Affine", {"mul": -1, "add": 0}, [c.value(input)])


READERS["randn_like"] = _plain("Noise")


@reads("hardtanh clamp")
def _clamp(
    c: Context,
    input: Any,
    min_val: Any = None,
    max_val: Any = None,
    inplace: bool = False,
    **bounds: Any,
) -> Op:
    kind = {(0, 6): "ReLU6", (0, None): "ReLU"}.get(
        (bounds.get("min", min_val), bounds.get("max", max_val))
    )
    if kind is None:
        raise Lacking("clamp but those of ReLU and ReLU6")
    return Op(kind, {}, [c.value(input)])


@reads("prelu")
def _prelu(c: Context, input: Any, weight: Any) -> Op:
    if weight.numel() != 1:
        raise Lacking("PReLU with a slope for each feature")
    return Op("PReLU", {}, [c.value(input)], weights_of(c, weight=weight))


def _softmax(kind: str) -> Reader:
    def read(c: Context, input: Any, dim: int | None = None, **_: Any) -> Op:
        x = c.value(input)
        if (
            1 if dim is None else dim
        ) % input.dim() != x.tensor.feature_axis % input.dim():
            raise Lacking("softmax over another axis than the features")
        return Op(kind, {}, [x])

    return read


READERS |= {"softmax": _softmax("Softmax"), "log_softmax": _softmax("LogSoftmax")}


@reads("pad")
def _pad(
    c: Context, input: Any, pad: Any, mode: str = "constant", value: Any = None
) -> Op:
    x = c.value(input, Layout.FIRST)
    pairs = list(zip(pad[::2], pad[1::2]))
    if (value and any(pad)) or min(pad) < 0 or any(map(any, pairs[x.tensor.rank :])):
        raise Lacking(
            "padding of the channels, by a negative amount, or with another value than 0"
        )
    pairs = [*pairs, *[(0, 0)] * x.tensor.rank][: x.tensor.rank]
    sides = tuple(compact(pair) for pair in reversed(pairs))
    n = compact(sides) if all(isinstance(each, int) for each in sides) else sides
    return Op("Pad", {"n": n, "mode": "zeros" if mode == "constant" else mode}, [x])


@reads("interpolate")
def _interpolate(
    c: Context,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    **options: Any,
) -> Op:
    x = c.value(input, Layout.FIRST)
    if options.get("antialias") or mode in ("area", "nearest-exact"):
        raise Lacking("such mode of resizing")
    scales = (
        per_axis(sizes_of(scale_factor), x.tensor.rank)
        if size is None
        else [
            new / old
            for new, old in zip(
                per_axis(sizes_of(size), x.tensor.rank), x.tensor.spatial
            )
        ]
    )
    scale = compact(tuple(int(each) if each == int(each) else each for each in scales))
    return Op(
        "Up", {"scale": scale, "mode": mode, "align_corners": bool(align_corners)}, [x]
    )
