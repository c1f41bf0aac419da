"""The whole net on OpenVINO, whose kernels are the fastest for some. It needs the `fast` extra."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial, reduce
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from archdsl.layers import Layout
from archdsl.runtime.tuning.program import Op, Program


def _import_quietly() -> Any:
    """Importing OpenVINO reports the import to its makers, unless it cannot find its telemetry package."""
    hidden = "openvino_telemetry" not in sys.modules
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return import_module("openvino")
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]


ov = _import_quietly()
ops = import_module("openvino.opset13")
_PROCESS = os.getpid()


def is_forked() -> bool:
    """OpenVINO's threads do not survive a fork, so a call would wait for them for ever."""
    return os.getpid() != _PROCESS


class Unsupported(Exception):
    """The net has a layer with no translation here."""


def _constant(value: Any, shape: Any = None) -> Any:
    array = torch.as_tensor(value).detach().float().contiguous().numpy()
    return ops.constant(
        array if shape is None else array.reshape(shape), shared_memory=True
    )


def _integers(*values: int) -> Any:
    return ops.constant(np.array(values, dtype=np.int64))


def _along_features(values: Any, op: Op) -> Any:
    assert op.node is not None
    return _constant(
        values, (1, -1) + (1,) * op.node.x.rank if op.node.x.is_map else (-1,)
    )


def _convolution(op: Any, conv: Any, x: Any) -> Any:
    same = op.node.layer.p == "same" and not conv.transposed
    if (
        not (same or type(conv).__module__ == nn.Conv2d.__module__)
        or conv.padding_mode != "zeros"
        or (conv.transposed and conv.groups > 1)
    ):
        raise Unsupported(op.kind)
    padding = [0] * len(conv.stride) if same else list(conv.padding)
    window = {
        "strides": list(conv.stride),
        "pads_begin": padding,
        "pads_end": padding,
        "dilations": list(conv.dilation),
        "auto_pad": "same_upper" if same else "explicit",
    }
    if conv.transposed:
        y = ops.convolution_backprop_data(
            x,
            _constant(conv.weight),
            output_padding=list(conv.output_padding),
            **window,
        )
    elif conv.groups > 1:
        y = ops.group_convolution(
            x, _constant(conv.weight.unflatten(0, (conv.groups, -1))), **window
        )
    else:
        y = ops.convolution(x, _constant(conv.weight), **window)
    return y if conv.bias is None else ops.add(y, _along_features(conv.bias, op))


def _linear(linear: Any, x: Any) -> Any:
    y = ops.matmul(x, _constant(linear.weight), False, True)
    return y if linear.bias is None else ops.add(y, _constant(linear.bias))


def _pool(op: Any, _: Any, x: Any) -> Any:
    reach, stride, padding, ceil = op.node.layer.window(op.node.x)
    if padding is None or (ceil and op.kind == "AP"):
        raise Unsupported(op.kind)
    # Padding at the end that gives PyTorch's number of windows, however it rounds.
    sizes = zip(op.node.tensor.spatial, stride, reach, op.node.x.spatial, padding)
    after = [max((out - 1) * s + k - n - p, p) for out, s, k, n, p in sizes]
    window = {
        "strides": list(stride),
        "pads_begin": list(padding),
        "pads_end": after,
        "kernel_shape": list(reach),
    }
    if op.kind == "AP":
        counts_padding = op.node.layer.count_include_pad
        return ops.avg_pool(x, exclude_pad=not counts_padding, **window)
    return ops.max_pool(x, dilations=[1] * len(reach), **window)


def _over_positions(reduction: Any, op: Any, x: Any, keep: bool = False) -> Any:
    first = 1 if op.node.x.layout is Layout.LAST else 2
    return reduction(x, _integers(*range(first, first + op.node.x.rank)), keep)


def _adaptive_mean(op: Any, _: Any, x: Any) -> Any:
    if op.node.tensor.positions == 1:
        return _over_positions(ops.reduce_mean, op, x, keep=True)
    return (
        x
        if op.node.tensor == op.node.x
        else ops.adaptive_avg_pool(x, _integers(*op.node.tensor.spatial))
    )


def _batch_norm(op: Op, norm: Any, x: Any) -> Any:
    if norm.running_mean is None or not norm.affine:
        raise Unsupported(op.kind)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return ops.add(
        ops.multiply(x, _along_features(scale, op)),
        _along_features(norm.bias - scale * norm.running_mean, op),
    )


def _layer_norm(op: Any, norm: Any, x: Any) -> Any:
    y = ops.mvn(x, _integers(op.node.x.feature_axis), True, norm.eps, "inside_sqrt")
    y = y if norm.weight is None else ops.multiply(y, _along_features(norm.weight, op))
    return y if norm.bias is None else ops.add(y, _along_features(norm.bias, op))


def _lrn(op: Op, lrn: Any, x: Any) -> Any:
    if lrn.n % 2 == 0:
        raise Unsupported(op.kind)
    return ops.lrn(x, _integers(1), lrn.alpha * lrn.n, lrn.beta, lrn.k, lrn.n)


def _attention(op: Any, layer: Any, x: Any, *side_inputs: Any) -> Any:
    if side_inputs or layer.rope is not None or layer.grouped:
        raise Unsupported(op.kind)
    split, swap = (
        _integers(0, op.node.x.positions, -1, layer.head_dim),
        _integers(0, 2, 1, 3),
    )
    q, k, v = (
        ops.transpose(ops.reshape(_linear(each, x), split, True), swap)
        for each in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    y = ops.transpose(
        ops.scaled_dot_product_attention(q, k, v, causal=layer.causal), swap
    )
    return _linear(layer.o_proj, _reshaped(op, None, y))


def _reshaped(op: Any, _: Any, x: Any) -> Any:
    return ops.reshape(x, _integers(0, *op.node.shape), True)


def _features_moved(op: Any, _: Any, x: Any) -> Any:
    rank = op.node.x.rank
    order = (
        (*range(2, 2 + rank), 1)
        if op.node.x.is_map
        else (rank + 1, *range(1, rank + 1))
    )
    return _reshaped(
        op,
        None,
        ops.transpose(x, _integers(0, *order))
        if op.kind != "Tokens" or op.node.x.is_map
        else x,
    )


def _combined(operation: Any) -> Callable[..., Any]:
    def translate(op: Any, _: Any, *branches: Any) -> Any:
        shapes = [x.shape for x in op.node.layer.aligned(op.node.x)]
        fitting = (
            x
            if len(x.get_partial_shape()) == len(shape) + 1
            else ops.reshape(x, _integers(0, *shape), True)
            for x, shape in zip(branches, shapes)
        )
        return reduce(operation, fitting)

    return translate


def _class_token(op: Any, layer: Any, x: Any) -> Any:
    batch = x.get_partial_shape()[0].get_length()
    return ops.concat([_constant(layer.weight.expand(batch, -1, -1)), x], 1)


def _unary(operation: Any) -> Callable[..., Any]:
    return lambda op, module, x: operation(x)


_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Conv", "ConvT"], _convolution),
    **dict.fromkeys(["MP", "AP"], _pool),
    **dict.fromkeys(["Flatten", "Reshape"], _reshaped),
    **dict.fromkeys(
        ["Tokens", "ChannelsLast", "ChannelsFirst", "Transpose"], _features_moved
    ),
    **dict.fromkeys(["Add", "Res"], _combined(ops.add)),
    "Mul": _combined(ops.multiply),
    "Concat": lambda op, _, *branches: ops.concat(
        list(branches), op.node.layer.position(op.node.x) + 1
    ),
    "Linear": lambda op, layer, x: _linear(layer, x),
    "GAP": lambda op, _, x: _over_positions(ops.reduce_mean, op, x),
    "GMP": lambda op, _, x: _over_positions(ops.reduce_max, op, x),
    "GSP": lambda op, _, x: _over_positions(ops.reduce_sum, op, x),
    "AdaptiveAP": _adaptive_mean,
    "BN": _batch_norm,
    "LN": _layer_norm,
    "LRN": _lrn,
    "Attention": _attention,
    "ClassToken": _class_token,
    "PosEmbed": lambda op, layer, x: ops.add(
        x, _constant(layer.weight[None, : op.node.x.positions])
    ),
    "Scale": lambda op, layer, x: ops.multiply(x, _along_features(layer.weight, op)),
    "Select": lambda op, _, x: ops.gather(x, np.int64(op.node.layer.i), np.int64(1)),
    "Softmax": lambda op, _, x: ops.softmax(x, op.node.x.feature_axis),
    "ReLU": _unary(ops.relu),
    "ReLU6": _unary(lambda x: ops.clamp(x, 0, 6)),
    "LeakyReLU": lambda op, _, x: ops.prelu(x, _constant([op.node.layer.slope])),
    "GELU": lambda op, _, x: ops.gelu(
        x, "tanh" if op.node.layer.approx == "tanh" else "erf"
    ),
    "SiLU": _unary(ops.swish),
    "Hardswish": _unary(ops.hswish),
    "Hardsigmoid": _unary(ops.hsigmoid),
    "Sigmoid": _unary(ops.sigmoid),
    "Tanh": _unary(ops.tanh),
}


@cache
def _core() -> Any:
    core = ov.Core()
    if sys.platform != "win32":
        # Freeing it waits for its threads, so a forked process that did so would never exit.
        keep = partial(ctypes.pythonapi.Py_IncRef, ctypes.py_object(core))
        os.register_at_fork(after_in_child=keep)
    return core


def translate(program: Program, examples: tuple[Tensor, ...]) -> Any:
    """The program as an OpenVINO model for inputs of these shapes. Raises `Unsupported`."""
    inputs = [ops.parameter(list(x.shape), np.float32) for x in examples]
    values: dict[Op, Any] = {
        op: x.output(0) for op, x in zip(program.inputs.values(), inputs)
    }
    for op in program:
        if op.node is None or op.kind not in _TRANSLATIONS:
            raise Unsupported(op.kind or type(op.module).__name__)
        y = _TRANSLATIONS[op.kind](
            op, op.module, *(values[source] for source in op.inputs)
        )
        values[op] = y if isinstance(y, ov.Output) else y.output(0)
        if tuple(values[op].get_shape())[1:] != op.node.shape:
            raise Unsupported(f"{op.kind} with other sizes than in the spec")
    return ov.Model([ops.result(values[op]) for op in program.outputs.values()], inputs)


class Engine:
    """One compiled model, for one shape of input."""

    def __init__(
        self,
        model: Any,
        names: list[str],
        examples: tuple[Tensor, ...],
        dtype: torch.dtype,
    ) -> None:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            # Left to itself, it would pick bfloat16 where the processor has it.
            "INFERENCE_PRECISION_HINT": {torch.float32: "f32", torch.bfloat16: "bf16"}[
                dtype
            ],
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        self._request = (
            _core().compile_model(model, "CPU", settings).create_infer_request()
        )
        self._names, self._shapes = names, [x.shape for x in examples]
        self._lock = threading.Lock()

    def takes(self, inputs: tuple[Tensor, ...]) -> bool:
        return not is_forked() and all(
            x.is_floating_point() and x.shape == shape
            for x, shape in zip(inputs, self._shapes)
        )

    def __call__(self, inputs: tuple[Tensor, ...]) -> Any:
        arrays = [x.detach().float().contiguous().numpy() for x in inputs]
        with self._lock:
            found = self._request.infer(arrays, share_inputs=True).to_tuple()
        outputs = dict(zip(self._names, map(torch.from_numpy, found)))
        return outputs.get("", outputs)
