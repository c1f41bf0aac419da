"""The program of a module that is not from `load`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from archdsl.diagnostics import NOWHERE, UsageError
from archdsl.diagnostics.words import listed
from archdsl.graph import Graph, Node
from archdsl.layers import Shape
from archdsl.memo import Memos
from archdsl.runtime import examples
from archdsl.runtime.modules import FormulaLayer, Held, module_for
from archdsl.runtime.tracing import BATCH, Trace, Tracer, sizes, tidy
from archdsl.runtime.tracing.trace import Gap
from archdsl.runtime.tuning.program import Program, refuse_hooks
from archdsl.wiring.circuit import Wire
from archdsl.wiring.converting import steps_for

_PLAIN_LEAVES = Tensor | bool | int | float | str | None


class ShapeChanged(Exception):
    """A module has given another shape than the graph after it was traced with."""


class Nest:
    """Tuples, lists and dicts as they were in one call, to be filled with other tensors."""

    def __init__(self, example: Any) -> None:
        self._empty = tree_map_only(Tensor, lambda _: torch.empty(0), example)

    def filled(self, tensors: Iterable[Tensor]) -> Any:
        rest = iter(tensors)
        return tree_map_only(Tensor, lambda _: next(rest), self._empty)


class AsItIs(nn.Module):
    """Runs a module that the tracer cannot read."""

    def __init__(self, module: nn.Module, arguments: Any, shape: Shape) -> None:
        super().__init__()
        self.module, self.arguments, self.shape = module, Nest(arguments), shape

    def forward(self, *inputs: Tensor) -> Tensor:
        # Its code may view them.
        args, kwargs = self.arguments.filled(x.contiguous() for x in inputs)
        y: Tensor = self.module(*args, **kwargs)
        if y.shape != (len(inputs[0]), *self.shape):
            raise ShapeChanged
        return y


def traced_program(model: nn.Module, inputs: Graph, batch: int) -> tuple[Program, Nest]:
    """The program of a model in evaluation mode, which shares its weights, and the form of its output."""
    refuse_hooks(model)
    device, dtype = examples.placement(model)
    # Other values than the result is checked on, so that any that are taken for constants show.
    many = examples.example_inputs(inputs, batch + BATCH, device, dtype)
    trace = _trace(model, inputs, [x[batch:] for x in many])
    leaves = [each for each in tree_leaves(trace.returned) if each is not None]
    is_batched = all(y.tensor.is_batched for y in trace.graph.outputs.values())
    if not is_batched or len(leaves) != len(trace.graph.outputs) or trace.left_out:
        raise UsageError(
            "optimize needs a model that returns only tensors that come from its input, alone or in "
            "tuples and dicts. For a model of transformers, set config.use_cache to False"
        )
    tidy(trace)
    like = torch.empty(0, device=device, dtype=dtype)
    return _with_conversions(trace, like), Nest(trace.returned)


def run_as_they_are(program: Program) -> list[str]:
    """What to tell of the modules that the tracer could not read."""
    nodes = (x for x in program.graph if isinstance(program.modules[x], AsItIs))
    names = listed(dict.fromkeys(node.module for node in nodes))
    return [f"{names}, which it cannot read, and runs unchanged"] if names else []


def _trace(model: nn.Module, inputs: Graph, given: list[Tensor]) -> Trace:
    """The innermost module around each gap is closed, until none is left."""
    closed: set[nn.Module] = set()
    first: Gap | None = None
    while True:
        with torch.no_grad():
            trace = Tracer(model, measuring=True, closed=closed).run(
                inputs.inputs, given
            )
        gaps = [gap for gap in trace.obstacles() if not _is_plain_call(trace, gap.node)]
        if not gaps:
            return trace
        first = first or gaps[0]
        holders = {_open_holder(trace, gap, closed) for gap in gaps}
        if model in holders:
            raise UsageError(f"optimize cannot follow this model: {first.message}")
        closed |= holders


def _open_holder(trace: Trace, gap: Gap, closed: set[nn.Module]) -> nn.Module:
    region = gap.region
    while region and (region.kind == "container" or trace.modules[region] in closed):
        region = region.parent
    return trace.modules[region]


def _is_plain_call(trace: Trace, node: Node | None) -> bool:
    """Whether a closed module takes its node's inputs as they are, and nothing else that could change."""
    if node not in trace.calls or not (node and node.inputs and node.tensor.is_batched):
        return False
    leaves = tree_leaves(trace.calls[node][1])
    shapes = [x.shape for x in leaves if isinstance(x, Tensor)]
    is_plain = all(isinstance(each, _PLAIN_LEAVES) for each in leaves)
    is_plain &= not sizes.numbers_in(leaves)
    return is_plain and shapes == [(BATCH, *x.shape) for x in node.inputs]


def _with_conversions(trace: Trace, like: torch.Tensor) -> Program:
    """A traced graph as wiring would have made it."""
    values = {Wire(x.tensor, NOWHERE): replace(x) for x in trace.graph.inputs}
    wires = dict(zip(trace.graph.inputs, values))
    program, memos = Program(Graph(values.values()), {}), Memos()
    for traced in trace.graph:
        inputs, each = [wires[x] for x in traced.inputs], traced in trace.each
        if traced in trace.calls:
            node = replace(traced, inputs=[values[wire] for wire in inputs])
            wires[traced.output] = wire = Wire(traced.tensor, NOWHERE)
            values[wire] = program.graph.add(node, traced.tensor).output
            program.modules[node] = AsItIs(*trace.calls[traced], traced.shape)
            continue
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
                program.modules[node] = FormulaLayer(node, like).eval()
    program.graph.outputs = {
        name: values[wires[y]] for name, y in trace.graph.outputs.items()
    }
    return program
