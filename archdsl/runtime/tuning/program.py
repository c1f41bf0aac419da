"""A model's checked graph with a module for each node, for rewrites to edit."""

from typing import NamedTuple

from torch import nn

from archdsl.diagnostics import UsageError
from archdsl.graph import Graph, Node, Opaque
from archdsl.runtime.building import Origin, classes_of
from archdsl.runtime.modules import FormulaLayer, module_for
from archdsl.runtime.tracing import Trace


class Program(NamedTuple):
    graph: Graph
    modules: dict[Node, nn.Module]


def is_built_in(node: Node) -> bool:
    """Whether it is one of archdsl's layers, and neither a plug-in nor a replacement."""
    return type(node.layer).__module__.startswith("archdsl.layers.")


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


def program_of_trace(trace: Trace) -> Program:
    """A traced model for inference. Its modules share the model's weights."""
    modules = {
        node: trace.replays.get(node) or module_for(node, trace.weights.get(node, {}))
        for node in trace.graph
    }
    return Program(trace.graph, modules)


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
