"""The whole net on OpenVINO, whose kernels are the fastest for some. It needs the `fast` extra."""

import copy
import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.runtime.examples import name_of, results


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


def _converted(model: nn.Module, examples: tuple[Tensor, ...]) -> Any:
    """OpenVINO's form of a model, which holds only for inputs of these shapes."""
    twin = _Flat(copy.deepcopy(model)).eval().float()
    # The converter traces the model, and PyTorch warns that the trace has fixed sizes.
    with warnings.catch_warnings(action="ignore"), _PlainTransposes():
        return ov.convert_model(
            twin,
            example_input=tuple(x.float() for x in examples),
            input=[(list(x.shape), ov.Type.f32) for x in examples],
        )


class Engine:
    """One compiled model, for one shape of input."""

    def __init__(
        self,
        model: nn.Module,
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
            _core()
            .compile_model(_converted(model, examples), "CPU", settings)
            .create_infer_request()
        )
        self._names, self._shapes = names, [x.shape for x in examples]
        self._dtype = examples[0].dtype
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
        tensors = (torch.from_numpy(each).to(self._dtype) for each in found)
        outputs = dict(zip(self._names, tensors))
        return outputs.get("", outputs)
