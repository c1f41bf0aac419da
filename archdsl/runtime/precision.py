"""PyTorch's settings that trade the precision of float32 for speed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

# Each comes before those that inherit from it. The older `allow_tf32` flags and
# `set_float32_matmul_precision` write to these too, but raise when read after these were set.
_SETTINGS = [
    ("generic", "all"),
    *(
        (backend, operation)
        for backend in ("cuda", "mkldnn")
        for operation in ("all", "matmul", "conv", "rnn")
    ),
]
# `torch.backends` has no attribute that sets oneDNN's "all".
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def current() -> list[str]:
    return [_get(*setting) for setting in _SETTINGS]


@contextmanager
def full() -> Iterator[None]:
    """Turn off TF32, oneDNN's bfloat16 and autocast, and afterwards leave them as they were."""
    with ExitStack() as stack:
        for setting in _SETTINGS:
            # One that inherits is left alone: writing back what it reads as would end the inheritance.
            if (before := _get(*setting)) != "ieee":
                _set(*setting, "ieee")
                stack.callback(_set, *setting, before)
        stack.enter_context(without_autocast())
        yield


def full_on_cpu() -> AbstractContextManager[None]:
    """Like `full`, but it sets nothing if the CPU has full precision: `torch.export` raises under `full`."""
    cpu = {_get(*setting) for setting in _SETTINGS if setting[0] == "mkldnn"}
    return without_autocast() if cpu <= {"none", "ieee"} else full()


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
