"""Run a whole net on CUDA with one launch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from archdsl.runtime import precision


class CapturedGraph:
    """A CUDA graph of one call, which replays its kernels."""

    def __init__(
        self, module: Callable[..., Any], examples: tuple[Tensor, ...]
    ) -> None:
        self._inputs = tuple(example.clone() for example in examples)
        self._device, self._precision = examples[0].device, precision.current()
        self._lock = threading.Lock()
        with torch.cuda.device(self._device), torch.no_grad():
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # A capture that fails does not itself return to the caller's stream.
            with torch.cuda.stream(stream):
                # Libraries choose and set up their kernels on the first calls, which a capture cannot hold.
                for _ in range(3):
                    module(*self._inputs)
                self._graph = torch.cuda.CUDAGraph()
                # By default another thread's CUDA calls, such as a loader's, would fail meanwhile.
                with (
                    _fresh_cublas_workspace(),
                    torch.cuda.graph(
                        self._graph, stream=stream, capture_error_mode="thread_local"
                    ),
                ):
                    self._output = module(*self._inputs)
            torch.cuda.current_stream().wait_stream(stream)
            self._finished = torch.cuda.Event()

    def takes(self, inputs: tuple[Tensor, ...]) -> bool:
        """The graph holds the kernels of one shape and one precision, and cannot join another capture."""
        return (
            all(
                (x.shape, x.dtype, x.device) == (own.shape, own.dtype, own.device)
                for x, own in zip(inputs, self._inputs)
            )
            and precision.current() == self._precision
            and not torch.cuda.is_current_stream_capturing()
        )

    def __call__(self, inputs: tuple[Tensor, ...]) -> Any:
        with self._lock, torch.cuda.device(self._device):
            # A caller on another stream may still be reading the graph's buffers.
            self._finished.wait()
            for own, x in zip(self._inputs, inputs):
                own.copy_(x)
            self._graph.replay()
            output = tree_map(Tensor.clone, self._output)
            self._finished.record()
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """A graph cannot be copied or saved, so a copy of its model runs without one."""
        return type(None), ()


@contextmanager
def _fresh_cublas_workspace() -> Iterator[None]:
    """Make a capture take cuBLAS's workspace from the graph's own memory, which lives as long as it.

    The one left by warming up belongs to the stream, and is freed with any other graph that
    was captured there (pytorch/pytorch#193402). torch.compile avoids that in the same way.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
