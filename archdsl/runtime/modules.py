"""A module that computes one node of a graph."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl import helpers
from archdsl.graph import Node
from archdsl.helpers.sequences import add_sinusoids, encode_time_step
from archdsl.helpers.simple import center_crop
from archdsl.runtime.deferring import DeferredDraws

_FORMULA_NAMES = {"torch": torch, "F": F} | {
    f.__name__: f for f in (add_sinusoids, center_crop, encode_time_step)
}


def module_for(node: Node, weights: Mapping[str, Tensor]) -> nn.Module:
    """A built-in layer in evaluation mode, which shares these weights and buffers."""
    call = node.ask(node.layer.module)
    if call is None:
        return FormulaLayer(node)
    make = _class_named(str(call.target))
    with torch.device("meta") if weights else nullcontext(), DeferredDraws():
        module: nn.Module = make(*call.arguments, **call.keywords)
    state = {name: each.detach() for name, each in weights.items()}
    module.load_state_dict(state, assign=True)
    return module.eval()


def _class_named(target: str) -> Any:
    homes = [nn] if target.startswith("nn.") else _helper_modules()
    name = target.removeprefix("nn.")
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def _helper_modules() -> list[ModuleType]:
    found = iter_modules(helpers.__path__, f"{helpers.__name__}.")
    return [import_module(each.name) for each in found]


class FormulaLayer(nn.Module):
    """A layer that the generated source writes as an expression."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        formula = node.ask(node.layer.formula)
        assert formula is not None
        self.arity = len(node.inputs)
        values = {name: f"({value!a})" for name, value in formula.values.items()}
        self.text = formula.template.format(
            *(f"x{number}" for number in range(self.arity)), **values
        )
        self.function = _function(self.text, self.arity)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=_function(state["text"], state["arity"]))

    def extra_repr(self) -> str:
        return self.text


def _function(text: str, arity: int) -> Callable[..., Tensor]:
    # The text is a layer's own template, filled with validated numbers.
    parameters = ", ".join(f"x{number}" for number in range(arity))
    function: Callable[..., Tensor] = eval(
        f"lambda {parameters}: {text}", _FORMULA_NAMES
    )
    return function
