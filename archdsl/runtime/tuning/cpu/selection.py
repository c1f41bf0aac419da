"""Give each layer of a program its fastest form on this CPU."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from archdsl.diagnostics.words import listed
from archdsl.graph import Node
from archdsl.layers import Shape
from archdsl.runtime.tuning.choices import Choices
from archdsl.runtime.tuning.cpu.onednn import Packed, Unpacked
from archdsl.runtime.tuning.fused import Fused
from archdsl.runtime.tuning.program import Program

EXTRAS = {
    "native": ("numba", "Winograd convolutions"),
    "engine": ("openvino", "the OpenVINO engine"),
}
_LARGEST_CACHE = 2**27
_SMALLEST_WORTH_TIMING = 2**22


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


def select(
    program: Program, node: Node, batch: int, dtype: torch.dtype, choices: Choices
) -> Iterator[str]:
    """Replace a node's module, and yield the name of each way chosen."""
    if not (node.inputs and node.x.is_batched):
        return
    batch *= node.x.copies
    modules, shape = program.modules, (batch, *node.x.shape)
    module, native = (
        modules[node],
        optional("native") if dtype is torch.float32 else None,
    )
    if isinstance(module, Fused):
        name, modules[node] = _fastest(
            module, shape, (batch, *node.shape), native, choices
        )
        yield name
    elif node.kind == "Attention" and not node.input_names:
        # The original keeps its plain layers, for calls that the kernels do not take.
        module = modules[node] = copy.copy(module)
        module._modules = dict(module._modules)
        for attribute, linear in list(module.named_children()):
            if not isinstance(linear, nn.Linear):
                continue
            given = (*shape[:-1], linear.in_features)
            name, form = _fastest(Fused(linear), given, (), native, choices)
            setattr(module, attribute, form)
            yield name
    elif node.kind == "MP" and native and native.MaxPool.suits(module, node.x.features):
        modules[node] = native.MaxPool(module, node.x.features)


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
        _tolerance(dtype),
    )


def quicken_rows(model: nn.Module) -> None:
    """Give a model's linear layers the fastest kernel for a row at a time. No weight is copied."""
    layers = [x for x in model.modules() if type(x) is nn.Linear and x.weight.is_cpu]
    # Timed on enough of them that no cache holds their weights.
    sizes = accumulate((x.weight.nbytes for x in layers), initial=0)
    sample = [x for x, size in zip(layers, sizes) if size < _LARGEST_CACHE]
    if sum(x.weight.nbytes for x in sample) < _SMALLEST_WORTH_TIMING:
        return
    dtype, native = layers[0].weight.dtype, optional("native")

    def on_onednn(linear: nn.Linear) -> nn.Module:
        suits = Unpacked.suits(Fused(linear)) and linear.weight.is_contiguous()
        return Unpacked(Fused(linear), (1, linear.in_features)) if suits else linear

    def on_numba(linear: nn.Linear) -> nn.Module:
        others = on_onednn(linear)
        suits = native.Streamed.suits(linear)
        return native.Streamed(linear, others) if suits else others

    kernels: dict[str, Callable[[Any], nn.Module]] = {
        "PyTorch": lambda x: x,
        "oneDNN": on_onednn,
    }
    kernels |= {"Numba": on_numba} if native else {}
    ways = {name: partial(_each, kernel, sample) for name, kernel in kernels.items()}
    row, choices = cache(lambda width: random_input((1, width), dtype)), Choices()
    name, _ = choices.fastest(
        ("rows", [x.weight.shape for x in sample], dtype),
        ways,
        lambda modules: [f(row(x.in_features)) for f, x in zip(modules, sample)],
        _tolerance(dtype),
    )
    choices.save()
    for layer in layers:
        vars(layer)["forward"] = kernels[name](copy.copy(layer)).forward


def _each(kernel: Callable[[Any], nn.Module], layers: list[Any]) -> list[nn.Module]:
    return list(map(kernel, layers))


def _tolerance(dtype: torch.dtype) -> float:
    return 3e-5 if dtype is torch.float32 else 0.03
