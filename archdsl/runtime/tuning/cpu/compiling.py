"""Compile kernels with Numba, keep them between processes, and run them one at a time."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch

from archdsl import cache
from archdsl.runtime.tuning.cpu import vectors

inline = numba.njit(error_model="numpy", forceinline=True)
stage = numba.njit(error_model="numpy")

# With OpenMP the kernels run on PyTorch's own threads. A second pool would fight them for the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
# One call already uses every core, and Numba's simplest thread pool must not be entered twice.
_ONE_AT_A_TIME = threading.Lock()
_PROCESS = os.getpid()


def is_forked() -> bool:
    """Numba ends a process that runs a kernel on threads that it inherited."""
    return os.getpid() != _PROCESS


def threads() -> int:
    return int(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


class Kernel:
    """A function with parallel loops, compiled at its first call. Its arguments' types never change."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        with _ONE_AT_A_TIME:
            before = torch.get_num_threads()
            numba.set_num_threads(threads())
            # On starting, Numba sets OpenMP's count of threads, which is PyTorch's too.
            if torch.get_num_threads() != before:
                torch.set_num_threads(before)
            self._compiled = self._compiled or self._compile(arguments)
            self._compiled(*arguments)

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        # Numba alone would miss a change to a function that a kernel calls in another file.
        sources = [
            (path, path.read_bytes())
            for path in sorted(Path(__file__).parent.glob("*.py"))
        ]
        processor = (
            llvmlite.binding.get_host_cpu_name(),
            llvmlite.binding.get_host_cpu_features().flatten(),
            numba.config.CPU_NAME,
            numba.config.CPU_FEATURES,
            numba.config.ENABLE_AVX,
            # It follows PyTorch's instruction set, which may be set below the processor's.
            vectors.PANEL,
        )
        tools = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        versions = sources, processor, tools, sys.platform
        jit = partial(
            numba.njit,
            [tuple(map(numba.typeof, arguments))],
            error_model="numpy",
            parallel=True,
            nogil=True,
        )
        with (
            suppress(OSError),
            cache.sealed(self._function.__name__.strip("_"), *versions) as folder,
        ):
            # Numba falls back on folders of its own if it cannot write to this one.
            if folder and os.access(folder, os.W_OK):
                theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
                try:
                    return jit(cache=True)(self._function)
                finally:
                    numba.config.CACHE_DIR = theirs
        return jit()(self._function)
