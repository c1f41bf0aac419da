"""A module that computes one node of a graph."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch
from torch import Tensor, nn

from archdsl import helpers
from archdsl.graph import Node
from archdsl.runtime.deferring import DeferredDraws

_OWN = {
    "device": "self.like.device",
    "dtype": "self.like.dtype",
    "training": "self.training",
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
    if target.startswith("nn."):
        return getattr(nn, target.removeprefix("nn."))
    return _helper_names()[target]


@cache
def _helper_names() -> dict[str, Any]:
    """What generated source can refer to."""
    found = iter_modules(helpers.__path__, f"{helpers.__name__}.")
    homes = [import_module(each.name) for each in found]
    return {name: value for home in homes for name, value in vars(home).items()}


class Held(nn.Module):
    """A tensor that depends on no input."""

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value.detach())

    def forward(self) -> Tensor:
        return self.value


class FormulaLayer(nn.Module):
    """A layer that the generated source writes as an expression."""

    like: Tensor

    def __init__(self, node: Node, like: Tensor | None = None) -> None:
        """`like` gives the model's device and dtype."""
        super().__init__()
        formula = node.ask(node.layer.formula)
        assert formula is not None
        self.input_names = node.input_names
        self.arity = len(node.inputs)
        empty = torch.empty(0) if like is None else like.new_empty(0)
        self.register_buffer("like", empty, persistent=False)
        values = {name: f"({value!a})" for name, value in formula.values.items()}
        self.text = formula.template.format(
            *(f"x{number}" for number in range(self.arity)), **_OWN | values
        )
        self.function = _function(self.text, self.arity)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        """The last inputs may be given by their names."""
        if named:
            inputs += tuple(named[name] for name in self.input_names)
        return self.function(self, *inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=_function(state["text"], state["arity"]))

    def extra_repr(self) -> str:
        return self.text


def _function(text: str, arity: int) -> Callable[..., Tensor]:
    # The text is a layer's own template, filled with validated numbers.
    parameters = ", ".join(["self", *(f"x{number}" for number in range(arity))])
    function: Callable[..., Tensor] = eval(
        f"lambda {parameters}: {text}", {**_helper_names(), "inf": math.inf}
    )
    return function
