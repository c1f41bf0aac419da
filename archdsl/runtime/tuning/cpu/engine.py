"""The whole net on OpenVINO, whose kernels are the fastest for some. It needs the `fast` extra."""

import copy
import ctypes
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.graph import Graph
from archdsl.runtime.examples import ids_taken, name_of, results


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
_PROCESS = os.getpid()
# OpenVINO narrows integers, and may hold them as floats.
_EXACT_IDS = 256


def is_forked() -> bool:
    """OpenVINO's threads do not survive a fork, so a call would wait for them for ever."""
    return os.getpid() != _PROCESS


@cache
def _core() -> Any:
    core = ov.Core()
    if sys.platform != "win32":
        # Freeing it waits for its threads, so a forked process that did so would never exit.
        keep = partial(ctypes.pythonapi.Py_IncRef, ctypes.py_object(core))
        os.register_at_fork(after_in_child=keep)
    return core


class _PlainTransposes(TorchFunctionMode):
    """The converter has no rule for `mT`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if name_of(func) == "mT":
            return args[0].transpose(-2, -1)
        return func(*args, **kwargs or {})


class _Flat(nn.Module):
    """The converter takes only some nestings of outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(results(self.model(*inputs)))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


@contextmanager
def _logging_kept() -> Iterator[None]:
    """The converter silences the root logger, and leaves it so if it fails."""
    root = logging.getLogger()
    level, filters, handlers = root.level, root.filters[:], root.handlers[:]
    try:
        yield
    finally:
        root.setLevel(level)
        root.filters, root.handlers = filters, handlers


def converted(model: nn.Module, examples: tuple[Tensor, ...]) -> Any:
    """OpenVINO's form of a model, which holds only for inputs of these shapes."""
    twin = _Flat(copy.deepcopy(model)).eval().float()
    given = tuple(map(_widened, examples))
    shapes = [(list(x.shape), ov.Type(x.numpy().dtype)) for x in given]
    # The converter traces the model, and PyTorch warns that the trace has fixed sizes.
    with warnings.catch_warnings(action="ignore"), _PlainTransposes(), _logging_kept():
        if hasattr(torch.jit, "trace"):
            return ov.convert_model(twin, example_input=given, input=shapes)
        # PyTorch 2.16 has only `export`, which takes seconds longer to start.
        return ov.convert_model(torch.export.export(twin, given), input=shapes)


class Engine:
    """One compiled model, for one shape of input."""

    def __init__(
        self,
        model: nn.Module,
        graph: Graph,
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
            _core()
            .compile_model(converted(model, examples), "CPU", settings)
            .create_infer_request()
        )
        self._names, self._examples = list(graph.outputs), examples
        self._ids = [ids_taken(graph, x, default=_EXACT_IDS) for x in graph.inputs]
        self._dtype = next((x.dtype for x in examples if x.is_floating_point()), dtype)
        self._lock = threading.Lock()

    def takes(self, inputs: tuple[Tensor, ...]) -> bool:
        """OpenVINO would not refuse a token id that is out of range."""
        return not is_forked() and all(
            x.shape == like.shape
            and (
                like.is_floating_point()
                if x.is_floating_point()
                else x.dtype is like.dtype
                and 0 <= x.numpy().min() <= x.numpy().max() < ids
            )
            for x, like, ids in zip(inputs, self._examples, self._ids)
        )

    def __call__(self, inputs: tuple[Tensor, ...]) -> Any:
        arrays = [_widened(x).contiguous().numpy(force=True) for x in inputs]
        with self._lock:
            # Quicker than giving them to `infer`, which would work out what each is.
            for number, array in enumerate(arrays):
                self._request.set_input_tensor(number, ov.Tensor(array, True))
            found = self._request.infer().to_tuple()
        tensors = (torch.from_numpy(each) for each in found)
        typed = (y.to(self._dtype) if y.is_floating_point() else y for y in tensors)
        outputs = dict(zip(self._names, typed))
        return outputs.get("", outputs)
