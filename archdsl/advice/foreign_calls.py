"""Translate a call of Keras or PyTorch as a whole. It is read by Python's parser, and never run."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from archdsl.diagnostics import Diagnostic, Span
from archdsl.diagnostics.words import as_call
from archdsl.layers import registry
from archdsl.layers.base import spec_text

_CALL = re.compile(r"(?<![\w.])(?:\w+\.)*[A-Z]\w*\(")
_LONGEST = 20_000
_ACTIVATIONS: dict[str | None, str] = {
    None: "",
    "linear": "",
    **{
        name.lower(): name
        for name in (
            "ReLU",
            "ReLU6",
            "Sigmoid",
            "Tanh",
            "Softmax",
            "GELU",
            "ELU",
            "SiLU",
        )
    },
    "swish": "SiLU",
    "softplus": "Softplus",
    "mish": "Mish",
    "log_softmax": "LogSoftmax",
    "leaky_relu": "LeakyReLU(0.2)",
}
_NO_EFFECT = ("name", "inplace", "device", "dtype", "seed", "batch_first")


class _Counterpart(NamedTuple):
    layer: str
    arguments: str = ""
    """Theirs in order, as `theirs:ours`, or `theirs:` for an input's size. `*` ends the positional."""
    defaults: Mapping[str, Any] = {}
    """Their defaults that are not ours."""


_KERAS_CONV = """filters:out kernel_size:k strides:s padding:p *
    activation:activation dilation_rate:d groups:g use_bias:bias"""
_TORCH_CONV = "in_channels: out_channels:out kernel_size:k stride:s padding:p"
_TORCH_RNN = "input_size: hidden_size:hidden num_layers:layers * dropout:dropout bidirectional:bidirectional"
_KERAS_POOL = "pool_size:k strides:s padding:p"
_KERAS_RNN = "units:hidden * return_sequences:sequences"
# `#` stands for the rank. Keras writes its D as a capital.
_COUNTERPARTS = {
    "Dense": _Counterpart("Linear", "units:out activation:activation use_bias:bias"),
    "Conv#D": _Counterpart("Conv", _KERAS_CONV),
    "Conv#DTranspose": _Counterpart("ConvT", _KERAS_CONV),
    **dict.fromkeys(
        ["MaxPooling#D", "MaxPool#D"], _Counterpart("MP", _KERAS_POOL, {"k": 2})
    ),
    **dict.fromkeys(
        ["AveragePooling#D", "AvgPool#D"], _Counterpart("AP", _KERAS_POOL, {"k": 2})
    ),
    "GlobalAveragePooling#D": _Counterpart("GAP"),
    "GlobalMaxPooling#D": _Counterpart("GMP"),
    "UpSampling#D": _Counterpart("Up", "size:scale", {"scale": 2}),
    "BatchNormalization": _Counterpart(
        "BN", "* epsilon:eps", {"eps": 0.001, "momentum": 0.01}
    ),
    "LayerNormalization": _Counterpart("LN", "* epsilon:eps", {"eps": 0.001}),
    "Activation": _Counterpart("", "activation:activation"),
    **dict.fromkeys(["Input", "InputLayer"], _Counterpart("", "shape:input_shape")),
    "Dropout": _Counterpart("DO", "rate:p * p:p"),
    "Flatten": _Counterpart("Flatten"),
    "Embedding": _Counterpart(
        "Embed",
        "input_dim:vocab output_dim:dim * num_embeddings:vocab embedding_dim:dim input_length:",
    ),
    **{
        name: _Counterpart(name, _KERAS_RNN, {"sequences": False})
        for name in ("LSTM", "GRU")
    },
    "SimpleRNN": _Counterpart("RNN", _KERAS_RNN, {"sequences": False}),
    "Linear": _Counterpart("Linear", "in_features: out_features:out bias:bias"),
    "Conv#d": _Counterpart("Conv", f"{_TORCH_CONV} dilation:d groups:g bias:bias"),
    "ConvTranspose#d": _Counterpart(
        "ConvT", f"{_TORCH_CONV} output_padding:op groups:g bias:bias dilation:d"
    ),
    "MaxPool#d": _Counterpart(
        "MP", "kernel_size:k stride:s padding:p * ceil_mode:ceil"
    ),
    "AvgPool#d": _Counterpart("AP", "kernel_size:k stride:s padding:p ceil_mode:ceil"),
    "AdaptiveAvgPool#d": _Counterpart("AdaptiveAP", "output_size:size"),
    "BatchNorm#d": _Counterpart(
        "BN", "num_features: eps:eps momentum:momentum affine:affine"
    ),
    "LayerNorm": _Counterpart("LN", "normalized_shape: eps:eps"),
    "LeakyReLU": _Counterpart("LeakyReLU", "negative_slope:slope * alpha:slope"),
    **{f"nn.{name}": _Counterpart(name, _TORCH_RNN) for name in ("LSTM", "GRU", "RNN")},
    **{
        name: _Counterpart(name)
        for name in ("ReLU", "ReLU6", "Sigmoid", "Tanh", "GELU", "SiLU", "ELU")
    },
}


class _Untranslatable(Exception):
    pass


def translation(error: Diagnostic) -> tuple[Span, str] | None:
    """The outermost foreign call around an error, and the layers that it stands for."""
    source, at = error.span.source, error.span.start
    first = max(at - _LONGEST, 0)
    for match in _CALL.finditer(source.text, first, at + 100):
        if match.start() <= at and (found := _call_at(source.text, match.start(), at)):
            end, call = found
            try:
                text = " → ".join(_layers(call))
            except (_Untranslatable, ValueError, TypeError):
                continue
            if text:
                return Span(source, match.start(), end), text
    return None


def _call_at(text: str, start: int, inside: int) -> tuple[int, ast.Call] | None:
    depth = 0
    for bracket in re.compile(r"[()]").finditer(text, start, start + _LONGEST):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            call = (
                _parsed(text[start : bracket.end()]) if bracket.end() > inside else None
            )
            return (bracket.end(), call) if call else None
    return None


def _parsed(text: str) -> ast.Call | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return call if isinstance(call, ast.Call) else None


def _layers(call: ast.expr) -> Iterator[str]:
    if not isinstance(call, ast.Call):
        raise _Untranslatable
    path = ast.unparse(call.func).split(".")
    name = re.sub(r"[123](?=[dD])", "#", path[-1])
    if name == "Sequential" and not call.keywords:
        for each in call.args:
            for item in each.elts if isinstance(each, ast.List) else [each]:
                yield from _layers(item)
        return
    is_torch = "nn" in path or (name in ("LSTM", "GRU", "RNN") and len(call.args) > 1)
    known = _COUNTERPARTS.get(f"nn.{name}" if is_torch else "") or _COUNTERPARTS.get(
        name
    )
    if known is None:
        raise _Untranslatable
    given = {**known.defaults, **_arguments(call, known)}
    if shape := given.pop("input_shape", None):
        yield _input(shape, known.layer)
    activation = given.pop("activation", None)
    if activation not in _ACTIVATIONS:
        raise _Untranslatable
    if "sequences" in given:
        given["last"] = not given.pop("sequences")
    if known.layer:
        yield _written(known.layer, given)
    yield from filter(None, [_ACTIVATIONS[activation]])


def _arguments(call: ast.Call, known: _Counterpart) -> dict[str, Any]:
    pairs = [each.partition(":")[::2] for each in known.arguments.split()]
    order, names = (
        [theirs for theirs, _ in pairs],
        dict(pairs) | dict.fromkeys(_NO_EFFECT, ""),
    )
    names |= {"input_shape": "input_shape"} | (
        {} if "input_dim" in names else {"input_dim": "input_shape"}
    )
    given = [
        *zip(order, call.args),
        *((each.arg, each.value) for each in call.keywords),
    ]
    if len(call.args) > len(order) or any(
        name == "*" or name not in names for name, _ in given
    ):
        raise _Untranslatable
    return {names[str(name)]: _value(node) for name, node in given if names[str(name)]}


class _Name(str):
    """A parameter of the spec, or arithmetic on such."""


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in ("true", "false"):
        return node.id == "true"
    if isinstance(node, ast.Name | ast.BinOp):
        return _Name(ast.unparse(node).replace("**", "^"))
    value = ast.literal_eval(node)
    return tuple(value) if isinstance(value, list) else value


def _input(shape: Any, layer: str) -> str:
    """Keras has the channels last."""
    *sizes, channels = shape if isinstance(shape, tuple) else [shape]
    if not all(type(size) is int for size in (*sizes, channels)):
        raise _Untranslatable
    if not sizes:
        return f"Ids({channels})" if layer == "Embed" else f"[{channels}]"
    if len(sizes) > 1:
        return "×".join(map(str, (channels, *sizes)))
    if layer == "Flatten":
        return f"[{sizes[0]}, {channels}]"
    return (
        f"[{channels}, {sizes[0]}]"
        if layer == "Conv"
        else f"Seq({sizes[0]}, {channels})"
    )


def _written(layer: str, given: Mapping[str, Any]) -> str:
    required, defaults = _signature(layer)
    if not given.keys() >= set(required) or not given.keys() <= {*required, *defaults}:
        raise _Untranslatable
    texts: dict[str, str] = {}
    for name, value in given.items():
        if isinstance(value, tuple) and len(set(value)) == 1:
            value = value[0]
        if name == "p" and isinstance(value, str):
            value = {"valid": 0}.get(value.lower(), _Name(value))
        is_usual = value is None or (
            name == "s" and layer in ("MP", "AP") and texts.get("k") == spec_text(value)
        )
        if not is_usual and (name in required or value != defaults[name]):
            texts[name] = value if isinstance(value, _Name) else spec_text(value)
    leading = [texts.pop(name) for name in _leading(layer) if name in texts]
    return as_call(
        layer,
        ", ".join([*leading, *(f"{name}={text}" for name, text in texts.items())]),
    )


def _leading(layer: str) -> tuple[str, ...]:
    entry = registry.find(layer)
    assert entry
    return entry.layer.positional


@cache
def _signature(layer: str) -> tuple[list[str], dict[str, Any]]:
    entry = registry.find(layer)
    assert entry
    fields = entry.layer.argument_fields.items()
    return (
        [name for name, field in fields if field.is_required],
        {name: field.default for name, field in fields if not field.is_required},
    )
