"""Give each layer of a program its fastest form on this CPU."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from archdsl.diagnostics.words import listed
from archdsl.layers import Shape
from archdsl.runtime.tuning.choices import Choices
from archdsl.runtime.tuning.cpu.onednn import Packed
from archdsl.runtime.tuning.fused import Fused
from archdsl.runtime.tuning.program import Op

EXTRAS = {
    "native": ("numba", "Winograd convolutions"),
    "engine": ("openvino", "the OpenVINO engine"),
}


def missing_extras() -> str:
    return listed(
        f"{what} ({package})"
        for package, what in EXTRAS.values()
        if not find_spec(package)
    )


def optional(name: str) -> Any:
    """One of the modules that need the `fast` extra; None without it, or if a fork has broken it."""
    module = _imported(name)
    return None if module is None or module.is_forked() else module


@cache
def _imported(name: str) -> Any:
    return (
        import_module(f"{__package__}.{name}") if find_spec(EXTRAS[name][0]) else None
    )


def random_input(shape: Shape, dtype: torch.dtype) -> Tensor:
    # Drawing every value would take longer than timing the layer.
    values = torch.randn(
        4099, generator=torch.Generator().manual_seed(0), device="cpu"
    ).to(dtype)
    x = values.repeat(prod(shape) // len(values) + 1)[: prod(shape)]
    return (
        x.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        if len(shape) == 4
        else x.view(shape)
    )


def select(op: Op, batch: int, dtype: torch.dtype, choices: Choices) -> Iterator[str]:
    """Replace an operation's module, and yield the name of each way chosen."""
    if op.node is None:
        return
    shape, native = (
        (batch, *op.node.x.shape),
        optional("native") if dtype is torch.float32 else None,
    )
    if isinstance(op.module, Fused):
        name, op.module = _fastest(
            op.module, shape, (batch, *op.node.shape), native, choices
        )
        yield name
    elif op.kind == "Attention" and not op.keywords and op.module:
        # The original keeps its plain layers, for calls that the kernels do not take.
        op.module = copy.copy(op.module)
        op.module._modules = dict(op.module._modules)
        for attribute, linear in list(op.module.named_children()):
            name, form = _fastest(Fused(linear), shape, (), native, choices)
            setattr(op.module, attribute, form)
            yield name
    elif (
        op.kind == "MP"
        and native
        and native.MaxPool.suits(op.module, op.node.x.features)
    ):
        op.module = native.MaxPool(op.module, op.node.x.features)


def _fastest(
    fused: Fused,
    shape: Shape,
    result: Shape,
    native: ModuleType | None,
    choices: Choices,
) -> tuple[str, nn.Module]:
    ways: dict[str, Callable[[], nn.Module]] = {"PyTorch": lambda: fused}
    if Packed.suits(fused):
        ways["oneDNN"] = partial(Packed, fused, shape)
    if native and native.Winograd.suits(fused):
        ways["Winograd"] = partial(native.Winograd, fused)
    dtype = next(fused.parameters()).dtype

    @cache
    def inputs() -> list[Tensor]:
        return [random_input(each, dtype) for each in (shape, result)[: 1 + fused.adds]]

    job = repr(fused), shape, dtype
    return choices.fastest(
        job,
        ways,
        lambda module: module(*inputs()),
        3e-5 if dtype is torch.float32 else 0.03,
    )
