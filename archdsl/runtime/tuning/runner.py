"""Turn a program into a module. fx writes the Python that runs it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from archdsl.graph import Node, Value
from archdsl.layers.base import called_with
from archdsl.runtime.tuning.program import Program


def as_module(
    program: Program,
    first: Sequence[Node] = (),
    wrap: Callable[[nn.Module], nn.Module] = lambda part: part,
) -> nn.Module:
    """Straight-line Python that frees each tensor after its last use.

    The nodes in `first` become a module of their own, which is passed through `wrap`.
    """
    graph, modules = program
    # A constant has no batch to slice and join, so both parts have their own.
    rest = [node for node in graph if node not in first or not node.inputs]
    whole = _Writer(graph.inputs)
    if first:
        needed = {
            *graph.outputs.values(),
            *(value for node in rest for value in node.inputs),
        }
        results = [
            node.output for node in first if node.inputs and node.output in needed
        ]
        part = _Writer(graph.inputs)
        part.run(first, modules)
        module = wrap(part.module(tuple(part.values[value] for value in results)))
        returned = whole.call(module, graph.inputs)
        for position, value in enumerate(results):
            whole.values[value] = whole.graph.call_function(
                operator.getitem, (returned, position)
            )
    whole.run(rest, modules)
    named = {}
    for name, value in graph.outputs.items():
        result = whole.values[value]
        if _starts_from_a_constant(value):
            # It may be a view of the constant, and the caller may write to it.
            result = whole.graph.call_method("clone", (result,))
        # The caller gets the memory layout that the plain model would give.
        named[name] = whole.graph.call_method("contiguous", (result,))
    return whole.module(named.get("", named))


def _starts_from_a_constant(value: Value) -> bool:
    while value.producer and value.producer.inputs:
        value = value.producer.inputs[0]
    return value.producer is not None


class _Writer:
    """An fx graph under construction, with its node for each of our values."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.graph, self._root = fx.Graph(), nn.ModuleDict()
        self.values = {
            value: self.graph.placeholder(f"x{number}")
            for number, value in enumerate(inputs)
        }

    def call(
        self, module: nn.Module, inputs: Sequence[Value], names: Sequence[str] = ()
    ) -> fx.Node:
        name = f"op{len(self._root)}"
        self._root[name] = module
        return called_with(
            lambda *positional, **named: self.graph.call_module(
                name, positional, named
            ),
            [self.values[value] for value in inputs],
            names,
        )

    def run(self, nodes: Sequence[Node], modules: Mapping[Node, nn.Module]) -> None:
        for node in nodes:
            self.values[node.output] = self.call(
                modules[node], node.inputs, node.input_names
            )

    def module(self, output: Any) -> fx.GraphModule:
        self.graph.output(output)
        return fx.GraphModule(self._root, self.graph)
