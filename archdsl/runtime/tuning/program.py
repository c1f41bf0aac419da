"""A model's graph with a module for each node, for rewrites to edit."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import nn

from archdsl.diagnostics import UsageError
from archdsl.graph import Graph, Node, Opaque
from archdsl.layers import Layer
from archdsl.layers.functions.sources import Stored
from archdsl.runtime import examples
from archdsl.runtime.building import Origin, classes_of
from archdsl.runtime.modules import FormulaLayer, Held


class Constant(Layer):
    """What stands in a program for a tensor that has been computed beforehand."""

    @classmethod
    def is_built_in(cls) -> bool:
        return True


class Program(NamedTuple):
    graph: Graph
    modules: dict[Node, nn.Module]

    def copy(self) -> "Program":
        """A copy with a graph of its own, and the same modules."""
        graph = self.graph.copy()
        return Program(
            graph, {new: self.modules[old] for new, old in zip(graph, self.graph)}
        )


def with_experts(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes, and those that run inside their mixtures."""
    for node in nodes:
        yield node
        yield from with_experts(node.expert or ())


def program_of(model: nn.Module, origin: Origin) -> Program:
    """A copy of a model's graph. Its modules are the model's own, not copies."""
    refuse_hooks(model)
    program = Program(origin.graph.copy(), {})
    modules = dict(model.named_modules(remove_duplicate=False))
    replaced = _replaced_layers(model, origin)
    device, dtype = examples.placement(model)
    like = torch.empty(0, device=device, dtype=dtype)
    for node in program.graph:
        if node.module in replaced:
            node.layer = Opaque()
        is_formula = node.ask(node.layer.formula) and not node.ask(node.layer.module)
        if isinstance(node.layer, Stored):
            program.modules[node] = Held(attrgetter(node.module)(model))
        elif is_formula or node.module not in modules:
            program.modules[node] = FormulaLayer(node, like).train(model.training)
        else:
            program.modules[node] = modules[node.module]
    return program


def refuse_hooks(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or "forward" in vars(module)
        ):
            raise UsageError(
                f"{name or 'the model'} has a hook, which the optimised model would not run; remove it first"
            )


def _replaced_layers(model: nn.Module, origin: Origin) -> set[str]:
    """The layers that the user has swapped. After any other change the graph is out of date."""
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
