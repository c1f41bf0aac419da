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

from archdsl.graph import Node
from archdsl.layers import Layout
from archdsl.runtime.tuning.program import Program, is_built_in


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


def _along_features(values: Any, node: Node) -> Any:
    return _constant(values, (1, -1) + (1,) * node.x.rank if node.x.is_map else (-1,))


def _convolution(node: Any, conv: Any, x: Any) -> Any:
    same = node.layer.p == "same" and not conv.transposed
    if (
        not (same or type(conv).__module__ == nn.Conv2d.__module__)
        or conv.padding_mode != "zeros"
        or (conv.transposed and conv.groups > 1)
    ):
        raise Unsupported(node.kind)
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
    return y if conv.bias is None else ops.add(y, _along_features(conv.bias, node))


def _linear(linear: Any, x: Any) -> Any:
    y = ops.matmul(x, _constant(linear.weight), False, True)
    return y if linear.bias is None else ops.add(y, _constant(linear.bias))


def _pool(node: Any, _: Any, x: Any) -> Any:
    reach, stride, padding, ceil = node.layer.window(node.x)
    if padding is None or (ceil and node.kind == "AP"):
        raise Unsupported(node.kind)
    # Padding at the end that gives PyTorch's number of windows, however it rounds.
    sizes = zip(node.tensor.spatial, stride, reach, node.x.spatial, padding)
    after = [max((out - 1) * s + k - n - p, p) for out, s, k, n, p in sizes]
    window = {
        "strides": list(stride),
        "pads_begin": list(padding),
        "pads_end": after,
        "kernel_shape": list(reach),
    }
    if node.kind == "AP":
        counts_padding = node.layer.count_include_pad
        return ops.avg_pool(x, exclude_pad=not counts_padding, **window)
    return ops.max_pool(x, dilations=[1] * len(reach), **window)


def _over_positions(reduction: Any, node: Any, x: Any, keep: bool = False) -> Any:
    first = 1 if node.x.layout is Layout.LAST else 2
    return reduction(x, _integers(*range(first, first + node.x.rank)), keep)


def _adaptive_mean(node: Any, _: Any, x: Any) -> Any:
    if node.tensor.positions == 1:
        return _over_positions(ops.reduce_mean, node, x, keep=True)
    return (
        x
        if node.tensor == node.x
        else ops.adaptive_avg_pool(x, _integers(*node.tensor.spatial))
    )


def _batch_norm(node: Node, norm: Any, x: Any) -> Any:
    if norm.running_mean is None or not norm.affine:
        raise Unsupported(node.kind)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return ops.add(
        ops.multiply(x, _along_features(scale, node)),
        _along_features(norm.bias - scale * norm.running_mean, node),
    )


def _layer_norm(node: Any, norm: Any, x: Any) -> Any:
    y = ops.mvn(x, _integers(node.x.feature_axis), True, norm.eps, "inside_sqrt")
    y = (
        y
        if norm.weight is None
        else ops.multiply(y, _along_features(norm.weight, node))
    )
    return y if norm.bias is None else ops.add(y, _along_features(norm.bias, node))


def _lrn(node: Node, lrn: Any, x: Any) -> Any:
    if lrn.n % 2 == 0:
        raise Unsupported(node.kind)
    return ops.lrn(x, _integers(1), lrn.alpha * lrn.n, lrn.beta, lrn.k, lrn.n)


def _attention(node: Any, layer: Any, x: Any, *side_inputs: Any) -> Any:
    heads = node.layer.heads
    if side_inputs or node.layer.rope or node.layer.kv_heads not in (None, heads):
        raise Unsupported(node.kind)
    split, swap = (
        _integers(0, node.x.positions, heads, -1),
        _integers(0, 2, 1, 3),
    )
    q, k, v = (
        ops.transpose(ops.reshape(_linear(each, x), split, True), swap)
        for each in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    y = ops.transpose(
        ops.scaled_dot_product_attention(q, k, v, causal=node.layer.causal), swap
    )
    return _linear(layer.o_proj, _reshaped(node, None, y))


def _reshaped(node: Any, _: Any, x: Any) -> Any:
    return ops.reshape(x, _integers(0, *node.shape), True)


def _features_moved(node: Any, _: Any, x: Any) -> Any:
    rank = node.x.rank
    order = (
        (*range(2, 2 + rank), 1) if node.x.is_map else (rank + 1, *range(1, rank + 1))
    )
    return _reshaped(
        node,
        None,
        ops.transpose(x, _integers(0, *order))
        if node.kind != "Tokens" or node.x.is_map
        else x,
    )


def _combined(operation: Any) -> Callable[..., Any]:
    def translate(node: Any, _: Any, *branches: Any) -> Any:
        shapes = [
            x.shape for x in node.layer.aligned([each.tensor for each in node.inputs])
        ]
        fitting = (
            x
            if len(x.get_partial_shape()) == len(shape) + 1
            else ops.reshape(x, _integers(0, *shape), True)
            for x, shape in zip(branches, shapes)
        )
        return reduce(operation, fitting)

    return translate


def _class_token(node: Any, layer: Any, x: Any) -> Any:
    batch = x.get_partial_shape()[0].get_length()
    return ops.concat([_constant(layer.weight.expand(batch, -1, -1)), x], 1)


def _unary(operation: Any) -> Callable[..., Any]:
    return lambda node, module, x: operation(x)


_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Conv", "ConvT"], _convolution),
    **dict.fromkeys(["MP", "AP"], _pool),
    **dict.fromkeys(["Flatten", "Reshape"], _reshaped),
    **dict.fromkeys(
        ["Tokens", "ChannelsLast", "ChannelsFirst", "Transpose"], _features_moved
    ),
    **dict.fromkeys(["Add", "Res"], _combined(ops.add)),
    "Mul": _combined(ops.multiply),
    "Concat": lambda node, _, *branches: ops.concat(
        list(branches), node.layer.position(node.x) + 1
    ),
    "Linear": lambda node, layer, x: _linear(layer, x),
    "GAP": lambda node, _, x: _over_positions(ops.reduce_mean, node, x),
    "GMP": lambda node, _, x: _over_positions(ops.reduce_max, node, x),
    "GSP": lambda node, _, x: _over_positions(ops.reduce_sum, node, x),
    "AdaptiveAP": _adaptive_mean,
    "BN": _batch_norm,
    "LN": _layer_norm,
    "LRN": _lrn,
    "Attention": _attention,
    "ClassToken": _class_token,
    "PosEmbed": lambda node, layer, x: ops.add(
        x, _constant(layer.weight[None, : node.x.positions])
    ),
    "Scale": lambda node, layer, x: ops.multiply(
        x, _along_features(layer.weight, node)
    ),
    "Select": lambda node, _, x: ops.gather(x, np.int64(node.layer.i), np.int64(1)),
    "Softmax": lambda node, _, x: ops.softmax(x, node.x.feature_axis),
    "ReLU": _unary(ops.relu),
    "ReLU6": _unary(lambda x: ops.clamp(x, 0, 6)),
    "LeakyReLU": lambda node, _, x: ops.prelu(x, _constant([node.layer.slope])),
    "GELU": lambda node, _, x: ops.gelu(
        x, "tanh" if node.layer.approx == "tanh" else "erf"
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
    graph, modules = program
    values = {value: x.output(0) for value, x in zip(graph.inputs, inputs)}
    for node in graph:
        if node.kind not in _TRANSLATIONS:
            raise Unsupported(
                node.kind if is_built_in(node) else type(modules[node]).__name__
            )
        y = _TRANSLATIONS[node.kind](
            node, modules[node], *(values[each] for each in node.inputs)
        )
        y = values[node.output] = y if isinstance(y, ov.Output) else y.output(0)
        if tuple(y.get_shape())[1:] != node.shape:
            raise Unsupported(f"{node.kind} with other sizes than in the spec")
    return ov.Model(
        [ops.result(values[each]) for each in graph.outputs.values()], inputs
    )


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
