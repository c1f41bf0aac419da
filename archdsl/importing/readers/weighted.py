"""Layers with weights."""

from typing import Any

import torch
from torch import nn

from archdsl.importing.readers.table import (
    READERS,
    Context,
    Reader,
    features_last,
    reads,
    sizes_of,
    weights_of,
)
from archdsl.importing.trace import Lacking, Op
from archdsl.layers import Layout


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
    arguments = {"out": len(weight), **window, "g": groups, "bias": bias is not None}
    return Op("Conv", arguments, [x], weights_of(c, weight=weight, bias=bias))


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
    *_: Any,
    **__: Any,
) -> Op:
    if max_norm is not None:
        raise Lacking("embedding with max_norm")
    return Op(
        "Embed",
        {"vocab": len(weight), "dim": weight.size(1)},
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
            "momentum": round(momentum, 12),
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


def read_module(
    c: Context, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Op | None:
    """The modules that are read whole: their insides are one kernel, or run only in training."""
    if type(module).__name__ in ("StochasticDepth", "DropPath"):
        return Op(
            "DropPath",
            {"p": round(getattr(module, "p", getattr(module, "drop_prob", 0)), 4)},
            [c.value(arguments[0])],
        )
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
        options = {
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
        "dropout": module.dropout,
    }
    return Op("Attention", options, [c.claiming(x, module.embed_dim)], weights)
