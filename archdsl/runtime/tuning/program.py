"""A model's graph with a module for each node, for rewrites to edit."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import nn

from archdsl.diagnostics import NOWHERE, UsageError
from archdsl.graph import Graph, Node, Opaque
from archdsl.layers import Layer
from archdsl.layers.functions.sources import Stored
from archdsl.memo import Memos
from archdsl.runtime import examples
from archdsl.runtime.building import Origin, classes_of
from archdsl.runtime.modules import FormulaLayer, Held, module_for
from archdsl.runtime.tracing import BATCH, Trace, Tracer, tidy
from archdsl.wiring.circuit import Wire
from archdsl.wiring.converting import steps_for


class Constant(Layer):
    """What stands in a program for a tensor that has been computed beforehand."""

    @classmethod
    def is_built_in(cls) -> bool:
        return True


class Program(NamedTuple):
    graph: Graph
    modules: dict[Node, nn.Module]


def with_experts(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes, and those that run inside their mixtures."""
    for node in nodes:
        yield node
        yield from with_experts(node.expert or ())


def program_of(model: nn.Module, origin: Origin) -> Program:
    """A copy of a model's graph. Its modules are the model's own, not copies."""
    _refuse_hooks(model)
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
            formula = FormulaLayer(node, like).train(model.training)
            program.modules[node], node.input_names = formula, ()
        else:
            program.modules[node] = modules[node.module]
    return program


def traced_program(model: nn.Module, inputs: Graph) -> Program:
    """The program of any model in evaluation mode. Its modules share the model's weights."""
    _refuse_hooks(model)
    device, dtype = examples.placement(model)
    given = examples.example_inputs(inputs, BATCH, device, dtype)
    with torch.no_grad():
        trace = Tracer(model).run(inputs.inputs, given)
    if gaps := trace.obstacles():
        raise UsageError(f"optimize cannot follow this model: {gaps[0].message}")
    names = list(trace.returned) if type(trace.returned) is dict else [""]
    is_batched = all(y.tensor.is_batched for y in trace.graph.outputs.values())
    is_plain = isinstance(trace.returned, dict | torch.Tensor) and is_batched
    if not is_plain or names != list(trace.graph.outputs):
        raise UsageError(
            "optimize needs a model that returns a tensor, or a plain dict of several"
        )
    tidy(trace)
    return _with_conversions(trace, torch.empty(0, device=device, dtype=dtype))


def _with_conversions(trace: Trace, like: torch.Tensor) -> Program:
    """A traced graph as wiring would have made it."""
    values = {Wire(x.tensor, NOWHERE): replace(x) for x in trace.graph.inputs}
    wires = dict(zip(trace.graph.inputs, values))
    program, memos = Program(Graph(values.values()), {}), Memos()
    for traced in trace.graph:
        inputs, each = [wires[x] for x in traced.inputs], traced in trace.each
        for step in steps_for(traced.layer, inputs, traced.input_names, each, memos):
            is_own = step.layer is traced.layer
            node = replace(traced) if is_own else Node(step.layer, [], implied=True)
            node.inputs = [values[wire] for wire in step.inputs]
            values[step.output] = program.graph.add(node, step.output.tensor).output
            wires[traced.output] = step.output
            if traced in trace.stored:
                program.modules[node] = Held(trace.stored[traced][1])
            elif node.ask(node.layer.module):
                program.modules[node] = module_for(
                    node, trace.weights.get(traced, {}) if is_own else {}
                )
            else:
                program.modules[node], node.input_names = (
                    FormulaLayer(node, like).eval(),
                    (),
                )
    program.graph.outputs = {
        name: values[wires[y]] for name, y in trace.graph.outputs.items()
    }
    return program


def _refuse_hooks(model: nn.Module) -> None:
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
