"""Layers with weights."""

from functools import reduce
from math import comb, sqrt
from typing import Any

import torch
from torch import nn

from archdsl.importing.readers.table import (
    READERS,
    Context,
    Reader,
    dropout_rate,
    features_last,
    reads,
    sizes_of,
    weights_of,
)
from archdsl.importing.trace import Lacking, Op, Value
from archdsl.layers import Layout

_TRIALS = 20_000


@reads("conv1d conv2d conv3d")
def _conv(
    c: Context,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Op:
    x = c.claiming(c.value(input, Layout.FIRST), weight.size(1) * groups)
    window = {
        "k": sizes_of(weight.shape[2:]),
        "s": sizes_of(stride),
        "p": sizes_of(padding),
        "d": sizes_of(dilation),
    }
    is_plain = bias is None and (window["p"], window["d"], *weight.shape[:2]) == (
        0,
        1,
        groups,
        1,
    )
    if is_plain and not c.is_learned(weight) and _is_binomial(weight):
        return _blur(c, x, weight.size(2), window["s"])
    arguments = {"out": len(weight), **window, "g": groups, "bias": bias is not None}
    return Op("Conv", arguments, [x], weights_of(c, weight=weight, bias=bias))


def _is_binomial(weight: torch.Tensor) -> bool:
    n = weight.size(2) - 1
    if n == 0 or len(set(weight.shape[2:])) > 1:
        return False
    row = weight.new_tensor([comb(n, i) / 2**n for i in range(n + 1)])
    return torch.allclose(
        weight, reduce(lambda grid, _: grid[..., None] * row, weight.shape[3:], row)
    )


def _blur(c: Context, x: Value, k: int, stride: Any) -> Op:
    """A blur pool's fixed filter, which a Conv would train, averages neighbours k - 1 times."""
    for _ in range(k - 2):
        smaller = x.tensor.resized(spatial=[n - 1 for n in x.tensor.spatial])
        x = c.inserted(Op("AP", {"k": 2, "s": 1}, [x]), smaller)
    return Op("AP", {"k": 2, "s": None if stride == 2 else stride}, [x])


@reads("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    c: Context,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Op:
    x = c.claiming(c.value(input, Layout.FIRST), len(weight))
    window = {
        "k": sizes_of(weight.shape[2:]),
        "s": sizes_of(stride),
        "p": sizes_of(padding),
        "op": sizes_of(output_padding),
        "d": sizes_of(dilation),
    }
    arguments = {
        "out": weight.size(1) * groups,
        **window,
        "g": groups,
        "bias": bias is not None,
    }
    return Op("ConvT", arguments, [x], weights_of(c, weight=weight, bias=bias))


@reads("linear")
def _linear(c: Context, input: Any, weight: Any, bias: Any = None) -> Op:
    x = c.claiming(features_last(c, input, "Linear"), weight.size(1))
    return Op(
        "Linear",
        {"out": len(weight), "bias": bias is not None},
        [x],
        weights_of(c, weight=weight, bias=bias),
    )


@reads("embedding")
def _embedding(
    c: Context,
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Op:
    if max_norm is not None or scale_grad_by_freq:
        raise Lacking("embedding with max_norm or scale_grad_by_freq")
    padding = None if padding_idx is None else padding_idx % len(weight)
    return Op(
        "Embed",
        {"vocab": len(weight), "dim": weight.size(1), "padding_idx": padding},
        [c.value(input)],
        weights_of(c, weight=weight),
    )


def _running_norm(kind: str) -> Reader:
    def read(
        c: Context,
        input: Any,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        training: Any = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        use_input_stats: bool = True,
    ) -> Op:
        uses_batch = training if kind == "BN" else use_input_stats
        if running_mean is not None and uses_batch != c.training:
            c.refuse(
                "this norm keeps its running statistics fixed in training"
                if c.training
                else "this norm updates its running statistics in inference",
                "Let it follow the model's mode for the import, and set its mode in the loaded model.",
            )
        # A module with momentum=None passes a factor that changes with each batch.
        is_cumulative = getattr(c.module, "momentum", momentum) is None
        weights = weights_of(
            c,
            weight=weight,
            bias=bias,
            running_mean=running_mean,
            running_var=running_var,
        )
        x = c.value(input, Layout.FIRST)
        x = c.claiming(x, len(next(iter(weights.values())))) if weights else x
        arguments = {
            "eps": eps,
            "momentum": None if is_cumulative else round(momentum, 12),
            "affine": weight is not None,
            "track_running_stats": running_mean is not None,
        }
        return Op(kind, arguments, [x], weights)

    return read


READERS |= {
    "batch_norm": _running_norm("BN"),
    "instance_norm": _running_norm("InstanceNorm"),
}


@reads("layer_norm")
def _layer_norm(
    c: Context,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Op:
    if len(normalized_shape) != 1:
        raise Lacking("layer norm over more than the features")
    x = c.claiming(features_last(c, input, "layer norm"), normalized_shape[0])
    arguments = {
        "eps": eps,
        "affine": weight is not None,
        "bias": bias is not None or weight is None,
    }
    return Op("LN", arguments, [x], weights_of(c, weight=weight, bias=bias))


@reads("rms_norm")
def _rms_norm(
    c: Context, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Op:
    x = c.claiming(features_last(c, input, "RMS norm"), normalized_shape[0])
    return Op(
        "RMSNorm",
        {"eps": eps, "affine": weight is not None},
        [x],
        weights_of(c, weight=weight),
    )


@reads("group_norm")
def _group_norm(
    c: Context,
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Op:
    x = c.value(input, Layout.FIRST)
    x = x if weight is None else c.claiming(x, len(weight))
    return Op(
        "GN",
        {"groups": num_groups, "eps": eps, "affine": weight is not None},
        [x],
        weights_of(c, weight=weight, bias=bias),
    )


def _drop_path(c: Context, module: Any, input: Any) -> Op:
    rate = getattr(module, "p", getattr(module, "drop_prob", 0)) or 0
    p = dropout_rate(c, rate, module.training)
    if c.training:
        # Only its name says what it is, so see that it drops single samples and scales up the rest.
        factors = module.forward(torch.ones(_TRIALS, *[1] * (input.dim() - 1)))
        kept = factors[factors != 0]
        spread = sqrt(_TRIALS * p * (1 - p))
        if abs(len(kept) - _TRIALS * (1 - p)) > 6 * spread + 1 or not torch.allclose(
            kept * (1 - p), torch.ones(())
        ):
            c.refuse(
                f"{type(module).__name__} does something else in training than the language's DropPath",
                'Use torchvision.ops.StochasticDepth(p, "row").',
            )
    return Op("DropPath", {"p": round(p, 4)}, [c.value(input)])


def read_module(
    c: Context, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Op | None:
    """The modules that are read whole: their insides are one kernel, or run only in training."""
    if type(module).__name__ in ("StochasticDepth", "DropPath"):
        return _drop_path(c, module, arguments[0])
    if not isinstance(module, nn.MultiheadAttention | nn.LSTM | nn.GRU):
        return None
    tensors = [
        each
        for each in (*arguments, *keywords.values())
        if isinstance(each, torch.Tensor | tuple)
    ]
    if not module.batch_first or any(each is not tensors[0] for each in tensors):
        raise Lacking(
            f"{type(module).__name__} with the batch second, a mask, another input or an initial state"
        )
    x = features_last(c, tensors[0], type(module).__name__)
    if not isinstance(module, nn.MultiheadAttention):
        if module.dropout:
            raise Lacking("dropout between the layers of an RNN")
        options: dict[str, Any] = {
            "hidden": module.hidden_size,
            "layers": module.num_layers,
            "bidirectional": module.bidirectional,
        }
        return Op(
            module.mode,
            options,
            [c.claiming(x, module.input_size)],
            dict(module.named_parameters()),
        )
    weights: dict[str, torch.Tensor] = {
        f"o_proj.{name}": each for name, each in module.out_proj.named_parameters()
    }
    for name, fused in module.named_parameters(recurse=False):
        weights |= {
            f"{part}_proj.{name.removeprefix('in_proj_')}": each
            for part, each in zip("qkv", fused.chunk(3))
        }
    options = {
        "heads": module.num_heads,
        "bias": module.in_proj_bias is not None,
        "dropout": dropout_rate(c, module.dropout, module.training),
    }
    return Op("Attention", options, [c.claiming(x, module.embed_dim)], weights)
