"""Give each layer of a program its fastest form on this CPU."""

import copy
from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.diagnostics.words import listed
from archdsl.graph import Node
from archdsl.layers import Shape
from archdsl.runtime.tuning.choices import Choices
from archdsl.runtime.tuning.cpu.onednn import Packed, Unpacked
from archdsl.runtime.tuning.fused import Fused, Preactivated

EXTRAS = {"numba": "archdsl's own kernels", "openvino": "the OpenVINO engine"}
_LARGEST_CACHE = 2**27
_SMALLEST_WORTH_TIMING = 2**22


def missing_extras() -> str:
    return listed(
        f"{what} ({name})" for name, what in EXTRAS.items() if not find_spec(name)
    )


def optional(name: str) -> Any:
    """One of the modules that need the `fast` extra; None without it, or if a fork has broken it."""
    module = _imported(name)
    return None if module is None or module.is_forked() else module


@cache
def _imported(name: str) -> Any:
    needed = "openvino" if name == "engine" else "numba"
    return import_module(f"{__package__}.{name}") if find_spec(needed) else None


def random_input(shape: Shape, dtype: torch.dtype, is_map: bool = False) -> Tensor:
    """A map is laid out channels-last."""
    # Drawing every value would take longer than timing the layer.
    values = torch.randn(
        4099, generator=torch.Generator().manual_seed(0), device="cpu"
    ).to(dtype)
    x = values.repeat(prod(shape) // len(values) + 1)[: prod(shape)]
    return (
        x.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        if is_map
        else x.view(shape)
    )


class Selector:
    """Gives each layer its fastest form."""

    def __init__(
        self, choices: Choices, dtype: torch.dtype, may_make_nan: bool
    ) -> None:
        self._choices, self._dtype, self._may_make_nan = choices, dtype, may_make_nan
        self._has_numba = dtype is torch.float32 and bool(optional("native"))
        self.chosen: list[str] = []
        """The kernel of each convolution and linear layer so far."""

    def fastest(self, node: Node, module: nn.Module, batch: int) -> nn.Module:
        if not (node.inputs and node.x.is_batched and node.layer.is_built_in()):
            return module
        batch *= node.x.copies
        shape = (batch, *node.x.shape)
        if isinstance(module, Fused | Preactivated):
            return self._product(module, shape, (batch, *node.shape))
        if node.kind in ("Attention", "MoE"):
            module = self._with_fastest_linears(module, prod(shape[:-1]))
        if not self._has_numba:
            return module
        # Capped scores never reach the fused kernel.
        is_capped = getattr(node.layer, "softcap", None) is not None
        if node.kind in ("Attention", "attend") and not is_capped and self._attention:
            if node.kind == "Attention":
                self._attention.mark_values(module)
            else:
                module = self._attention.Attending(module)
        form: nn.Module = optional("native").form_of(module)
        return form

    def _with_fastest_linears(self, module: nn.Module, rows: int) -> nn.Module:
        """The original keeps its plain layers, for calls that the kernels do not take."""
        if type(module) is nn.Linear:
            return self._product(Fused(module), (rows, module.in_features), ())
        twin = copy.copy(module)
        twin._modules = {
            name: self._with_fastest_linears(child, rows)
            for name, child in module._modules.items()
            if child is not None
        }
        return twin

    @cached_property
    def _attention(self) -> Any:
        """The module with our kernel for attention, if that is the faster one here."""
        if self._may_make_nan:
            return None
        own, x = optional("attention"), random_input((1, 8, 128, 64), self._dtype)
        ways = {
            "PyTorch": lambda: F.scaled_dot_product_attention,
            "Numba": lambda: own.attention,
        }
        name, _ = self._choices.fastest(
            "attention", ways, lambda way: way(x, x, x), _tolerance(self._dtype)
        )
        return own if name == "Numba" else None

    def _product(
        self, plain: Fused | Preactivated, shape: Shape, result: Shape
    ) -> nn.Module:
        fused = plain.layer if isinstance(plain, Preactivated) else plain

        def after_norm(
            form: Callable[..., nn.Module], *arguments: Any
        ) -> Callable[[], nn.Module]:
            if isinstance(plain, Preactivated):
                return lambda: Preactivated(plain.norm, form(fused, *arguments))
            return partial(form, fused, *arguments)

        ways: dict[str, Callable[[], nn.Module]] = {"PyTorch": lambda: plain}
        if Packed.suits(fused):
            ways["oneDNN"] = after_norm(Packed, shape)
        if self._has_numba:
            winograd, paired = optional("winograd").Winograd, optional("paired").Paired
            if winograd.suits(fused):
                ways["Winograd"] = after_norm(winograd)
            if paired.suits(fused):
                ways["paired products"] = partial(paired, plain)
        is_map = not isinstance(fused.layer, nn.Linear)

        @cache
        def inputs() -> list[Tensor]:
            shapes = (shape, result)[: 1 + fused.adds]
            return [random_input(each, self._dtype, is_map) for each in shapes]

        name, form = self._choices.fastest(
            (repr(plain), shape, self._dtype),
            ways,
            lambda module: module(*inputs()),
            _tolerance(self._dtype),
        )
        self.chosen.append(name)
        return form


def quicken_rows(model: nn.Module) -> None:
    """Give a model's linear layers and norms the fastest kernels for a row at a time. No weight is copied."""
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
    for norm in filter(native.OnePassRMSNorm.suits, model.modules()) if native else ():
        vars(norm)["forward"] = native.OnePassRMSNorm(copy.copy(norm)).forward


def _each(kernel: Callable[[Any], nn.Module], layers: list[Any]) -> list[nn.Module]:
    return list(map(kernel, layers))


def _tolerance(dtype: torch.dtype) -> float:
    return 3e-5 if dtype is torch.float32 else 0.03
