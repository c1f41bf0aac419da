"""The modules that are read whole, since their insides are one kernel or run only in training."""

from math import sqrt
from typing import Any

import torch
from torch import nn

from archdsl.graph import Value
from archdsl.layers import Layout
from archdsl.layers.attention import Attention
from archdsl.layers.embedding import Select
from archdsl.layers.functions.axes import Stack
from archdsl.layers.functions.elementwise import Not
from archdsl.layers.noise import DropPath
from archdsl.layers.rearrange import Slice
from archdsl.layers.recurrent import GRU, LSTM, RNN
from archdsl.runtime.tracing import mistakes
from archdsl.runtime.tracing.operands import operand, view_of
from archdsl.runtime.tracing.readers.lookalikes import read_lookalike
from archdsl.runtime.tracing.readers.table import Reading, dropout_rate
from archdsl.runtime.tracing.readers.weighted import is_own, with_features
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import Blame, Unreadable, lacking
from archdsl.runtime.tracing.views import Batch, View

DROP_PATHS = ("StochasticDepth", "DropPath")
_TRIALS = 20_000


def read_module(
    r: Recording, module: nn.Module, args: Any, kwargs: Any
) -> Reading | None:
    """Reads a module as one layer. None for a module whose operations are read one by one."""
    name, given = type(module).__name__, [*args, *kwargs.values()]
    if not torch.is_tensor(given[0]):
        return lacking("packed sequence") if isinstance(module, nn.RNNBase) else None
    if wrong := mistakes.wrong_rank(r, module, given[0]):
        r.miss(wrong)
    try:
        if name.endswith(DROP_PATHS):
            return _drop_path(r, module, given[0])
        if isinstance(module, nn.RNNBase):
            return _recurrent(r, module, *given)
        if type(module) is nn.MultiheadAttention:
            return _attention(r, module, *args, **kwargs)
        return (
            read_lookalike(r, module, given[0])
            if r.importing and not given[1:]
            else None
        )
    except Unreadable as why:
        if why.blame is Blame.SIZES:
            r.miss(why)
        return why.with_traceback(None)
    except (TypeError, ValueError):
        return lacking(f"layer for `{name}` with these arguments")


def _drop_path(r: Recording, module: nn.Module, input: Any) -> View:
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
    x, batch = operand(r, input)
    if batch.dim != 0:
        raise lacking("stochastic depth over anything but samples")
    return r.view(r.apply(DropPath, [x], p=round(p, 4), each=batch.is_folded), batch)


def _sequences(
    r: Recording, module: Any, input: Any, features: int
) -> tuple[Value, Batch]:
    """The input of a layer that runs along one axis, with the batch where that layer takes it."""
    dim = view_of(r, input).batch.dim
    if dim == 0 and view_of(r, input).batch.is_folded and not module.batch_first:
        raise mistakes.viewed_not_transposed(r, input)
    if input.dim() == 2 and dim == 0:
        raise mistakes.batch_first(r, input)
    if dim == 0 and not module.batch_first:
        raise mistakes.batch_second(r, input)
    if dim == 1 and module.batch_first:
        raise mistakes.batch_first(r, input)
    for each in module.parameters():
        if not is_own(r, each):
            raise lacking(f"{type(module).__name__} with computed weights")
    return with_features(r, input, features)


def _recurrent(r: Recording, module: Any, input: Any, state: Any = None) -> Reading:
    name = type(module).__name__
    x, batch = _sequences(r, module, input, module.input_size)
    each = batch.is_folded
    if batch.dim is None or (each and batch.dim):
        raise lacking(f"{name} on a tensor whose batch is not that of the model")
    states = [] if state is None else [state] if torch.is_tensor(state) else state
    if any(view_of(r, part).base != 0 for part in states):
        raise lacking(f"{name} whose first state is not zero")
    if not module.bias or module.proj_size:
        raise lacking(f"{name} without biases, or with a projection")
    # PyTorch applies it between layers only.
    dropout = module.dropout if module.num_layers > 1 else 0
    kind = {"LSTM": LSTM, "GRU": GRU}.get(module.mode, RNN)
    y = r.apply(
        kind,
        [x],
        each=each,
        hidden=module.hidden_size,
        layers=module.num_layers,
        bidirectional=bool(module.bidirectional),
        dropout=dropout_rate(r, dropout, module.training),
        **({"nonlinearity": module.nonlinearity} if kind is RNN else {}),
    )
    steps = r.view(r.weighted(y, **dict(module.named_parameters())), batch)
    spare = Unreadable(
        f"the language has no state of an {name} but the last layer's hidden one",
        blame=Blame.SPARE,
    )
    return [steps, spare if each else _last_states(r, module, steps, spare), spare]


def _last_states(r: Recording, module: Any, steps: View, spare: Unreadable) -> View:
    """The last layer's are among its steps. The others' are opaque, and matter only if they are used."""
    y, hidden = steps.base, module.hidden_size
    assert isinstance(y, Value)
    states = [r.apply(Select, [y], i=-1)]
    if module.bidirectional:
        backwards = r.apply(Select, [y], i=0)
        states = [
            r.apply(Slice, states, start=0, stop=hidden),
            r.apply(Slice, [backwards], start=hidden),
        ]
    lower = r.opaque("state", [steps], torch.empty(r.batch, hidden), spare).base
    assert isinstance(lower, Value)
    states = [lower] * (len(states) * (module.num_layers - 1)) + states
    stacked = r.apply(Stack, states, axis=0)
    r.spare.add(stacked)
    return r.view(stacked, Batch(1, r.batch_axis()))


def _attention(
    r: Recording,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    *_: Any,
    **__: Any,
) -> Reading | None:
    """Reads a `MultiheadAttention`.

    None where `Attention` cannot stand for it, and it is read as an equation.
    """
    x, batch = _sequences(r, module, query, module.embed_dim)
    keys, values = (operand(r, each, Layout.LAST)[0] for each in (key, value))
    has_extras = module.add_zero_attn or module.bias_k is not None
    if keys is not values or has_extras or batch.dim is None or batch.is_folded:
        return None
    named: dict[str, Value | None] = {"context": None if keys is x else keys}
    if key_padding_mask is not None:
        if key_padding_mask.dtype is not torch.bool:
            return None
        named["mask"] = r.apply(Not, [operand(r, key_padding_mask)[0]])
    if attn_mask is not None:
        if attn_mask.dim() != 2 or (
            named.get("mask") and attn_mask.dtype is torch.bool
        ):
            return None
        mask = operand(r, attn_mask)[0]
        if attn_mask.dtype is torch.bool:
            named["mask"] = r.apply(Not, [mask])
        else:
            named["score_bias"] = mask
    y = r.apply(
        Attention,
        [x],
        named,
        heads=module.num_heads,
        bias=module.in_proj_bias is not None,
        dropout=dropout_rate(r, module.dropout, module.training),
    )
    spare = Unreadable(
        "the language's Attention does not give its weights", blame=Blame.SPARE
    )
    return [r.view(r.weighted(y, **attention_weights(module)), batch), spare]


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
