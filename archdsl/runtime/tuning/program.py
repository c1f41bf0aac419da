"""A model's checked graph with a module for each node, for rewrites to edit."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.diagnostics import UsageError
from archdsl.graph import Graph, Node
from archdsl.helpers.sequences import add_sinusoids, encode_time_step
from archdsl.helpers.simple import center_crop
from archdsl.layers import Layer
from archdsl.runtime.building import Origin, classes_of

_FORMULA_NAMES = {"torch": torch, "F": F} | {
    f.__name__: f for f in (add_sinusoids, center_crop, encode_time_step)
}


class Opaque(Layer):
    """Stands in the graph for a module that is run as it is, such as one that the user has swapped in."""


class Program(NamedTuple):
    graph: Graph
    modules: dict[Node, nn.Module]


def is_built_in(node: Node) -> bool:
    """Whether it is one of archdsl's layers, and neither a plug-in nor a replacement."""
    return type(node.layer).__module__.startswith("archdsl.layers.")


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


@lru_cache(maxsize=1024)
def _function(text: str, arity: int) -> Callable[..., Tensor]:
    # The text is a layer's own template, filled with validated numbers.
    parameters = ", ".join(f"x{number}" for number in range(arity))
    function: Callable[..., Tensor] = eval(
        f"lambda {parameters}: {text}", _FORMULA_NAMES
    )
    return function


def program_of(model: nn.Module, origin: Origin) -> Program:
    """A copy of a model's graph. Its modules are the model's own, not copies."""
    program = Program(origin.graph.copy(), {})
    modules = dict(model.named_modules(remove_duplicate=False))
    replaced = _replaced_layers(model, origin)
    for node in program.graph:
        if node.module in replaced:
            node.layer = Opaque()
        is_formula = node.ask(node.layer.formula) and not node.ask(node.layer.module)
        if is_formula or node.module not in modules:
            program.modules[node], node.input_names = FormulaLayer(node), ()
        else:
            program.modules[node] = modules[node.module]
    return program


def _replaced_layers(model: nn.Module, origin: Origin) -> set[str]:
    """The layers that the user has swapped. After any other change the graph is out of date."""
    for name, module in model.named_modules():
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or "forward" in vars(module)
        ):
            raise UsageError(
                f"{name or 'the model'} has a hook, which the optimised model would not run; remove it first"
            )
    layers, now = {node.module for node in origin.graph.nodes}, classes_of(model)
    replaced = set()
    for name in origin.classes.keys() | now.keys():
        if origin.classes.get(name) != now.get(name):
            parts = name.split(".")
            owners = layers.intersection(
                ".".join(parts[:end]) for end in range(1, len(parts) + 1)
            )
            if not owners & now.keys():
                raise UsageError(
                    f"{name} is not as the spec built it. Only single layers may be replaced; "
                    "make other changes in the spec"
                )
            replaced |= owners
    return replaced
