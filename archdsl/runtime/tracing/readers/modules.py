"""The modules that are read whole, since their insides are one kernel or run only in training."""

from math import sqrt
from typing import Any

import torch
from torch import nn

from archdsl.graph import Node
from archdsl.layers.attention import Attention
from archdsl.layers.noise import DropPath
from archdsl.layers.recurrent import GRU, LSTM, RNN
from archdsl.runtime.tracing.readers.table import dropout_rate, features_last
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import Unreadable, lacking

DROP_PATHS = ("StochasticDepth", "DropPath")
_TRIALS = 20_000


def read_module(
    r: Recording, module: nn.Module, args: Any, kwargs: Any
) -> Node | Unreadable | None:
    """None for a module whose operations are read one by one."""
    name, given = type(module).__name__, [*args, *kwargs.values()]
    try:
        if name in DROP_PATHS:
            return _drop_path(r, module, given[0])
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            return _sequence_layer(r, module, given)
    except Unreadable as why:
        return why
    except (TypeError, ValueError):
        return lacking(f"layer for `{name}` with these arguments")
    return None


def _drop_path(r: Recording, module: nn.Module, input: Any) -> Node:
    rate = getattr(module, "p", getattr(module, "drop_prob", 0)) or 0
    p = dropout_rate(r, float(rate), module.training) or 0
    if r.training:
        # Only its name says what it is, so see that it drops single samples and scales up the rest.
        factors = module.forward(torch.ones(_TRIALS, *[1] * (input.dim() - 1)))
        kept = factors[factors != 0]
        is_likely = (
            abs(len(kept) - _TRIALS * (1 - p)) <= 6 * sqrt(_TRIALS * p * (1 - p)) + 1
        )
        if not (is_likely and torch.allclose(kept * (1 - p), torch.ones(()))):
            raise Unreadable(
                f"{type(module).__name__} does something else in training than the language's DropPath",
                'Use torchvision.ops.StochasticDepth(p, "row").',
            )
    return Node(DropPath(p=round(p, 4)), [r.value(input)])


def _sequence_layer(r: Recording, module: Any, given: list[Any]) -> Node:
    name = type(module).__name__
    tensors = [each for each in given if isinstance(each, torch.Tensor | tuple)]
    if not module.batch_first or any(each is not tensors[0] for each in tensors):
        raise lacking(
            f"{name} with the batch second, a mask, another input or an initial state"
        )
    if isinstance(module, nn.MultiheadAttention):
        attention = Attention(
            heads=module.num_heads,
            bias=module.in_proj_bias is not None,
            dropout=dropout_rate(r, module.dropout, module.training),
        )
        x = features_last(r, tensors[0], name, module.embed_dim)
        return r.weighted(attention, x, **attention_weights(module))
    if not module.bias or module.proj_size:
        raise lacking(f"{name} without biases, or with a projection")
    # PyTorch applies it between layers only.
    dropout = module.dropout if module.num_layers > 1 else 0
    kind = {"LSTM": LSTM, "GRU": GRU}.get(module.mode, RNN)
    layer = kind(
        hidden=module.hidden_size,
        layers=module.num_layers,
        bidirectional=bool(module.bidirectional),
        dropout=dropout_rate(r, dropout, module.training),
        **({"nonlinearity": module.nonlinearity} if kind is RNN else {}),
    )
    x = features_last(r, tensors[0], name, module.input_size)
    return r.weighted(layer, x, **dict(module.named_parameters()))


def attention_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """The weights of a `MultiheadAttention`, by the names that they have in `Attention`."""
    weights: dict[str, torch.Tensor] = {}
    for name, tensor in module.named_parameters():
        if name.startswith("in_proj_"):
            role = name.removeprefix("in_proj_")
            weights |= {f"{p}_proj.{role}": x for p, x in zip("qkv", tensor.chunk(3))}
        else:
            weights[name.replace("out_", "o_").replace("_weight", ".weight")] = tensor
    return weights
