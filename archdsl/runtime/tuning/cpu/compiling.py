"""Compile kernels with Numba, keep them between processes, and run them one at a time."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch

from archdsl import cache
from archdsl.runtime.tuning.cpu import vectors

# Only kernels call these, so they need no wrappers, which take long to compile.
_part = partial(
    numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
inline, stage = _part(forceinline=True), _part()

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


@contextmanager
def _configured(**settings: Any) -> Iterator[None]:
    """Numba has these settings only for the whole process."""
    own = vars(numba.config)
    theirs = {name: own[name] for name in settings}
    own.update(settings)
    try:
        yield
    finally:
        own.update(theirs)


class Kernel:
    """A function with parallel loops, compiled at its first call. Its arguments' types never change."""

    # Numba keeps a count of threads for each thread that calls it, and takes long to set it.
    _set_for = threading.local()

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        with _ONE_AT_A_TIME:
            wanted = torch.get_num_threads()
            if getattr(self._set_for, "threads", None) != wanted:
                numba.set_num_threads(threads())
                # On starting, Numba sets OpenMP's count of threads, which is PyTorch's too.
                if torch.get_num_threads() != wanted:
                    torch.set_num_threads(wanted)
                self._set_for.threads = wanted
            if not self._compiled:
                # The loops are vectorised by hand. A higher level would only unroll them, for twice as long.
                with _configured(OPT=type(numba.config.OPT)(2)):
                    self._compiled = self._compile(arguments)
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
                with _configured(CACHE_DIR=str(folder)):
                    return jit(cache=True)(self._function)
        return jit()(self._function)
