"""Put off drawing random weights. It is most of a build's time, and a checkpoint replaces them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.runtime.examples import name_of, results

_DRAWS = (
    Tensor.normal_,
    Tensor.uniform_,
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    nn.init.uniform_,
)
_READS_NO_VALUES = ("dim", "size", "numel", "shape", "grad_fn")


class DeferredDraws(TorchFunctionMode):
    """Within it, a parameter is filled only once something looks at its values."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[Tensor, Callable[[], object]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = partial(func, *args, **kwargs or {})
        if name_of(func) not in _READS_NO_VALUES:
            tensors = results([args, kwargs])
            if func in _DRAWS and isinstance(tensors[0], nn.Parameter):
                self._waiting[tensors[0]] = call
                return tensors[0]
            self.draw(tensors)
        return call()

    def draw(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (call := self._waiting.pop(tensor, None)) and not tensor.is_meta:
                with torch.no_grad():
                    call()
