"""Turn a program into a module."""

import operator
from collections.abc import Callable, Collection
from typing import Any

from torch import fx, nn

from archdsl.runtime.tuning.program import Op, Program


def as_module(
    program: Program,
    first: Collection[Op] = (),
    wrap: Callable[[nn.Module], nn.Module] = lambda part: part,
) -> nn.Module:
    """Straight-line Python that frees each tensor after its last use.

    The operations in `first` become a module of their own, which is passed through `wrap`.
    """
    inputs, ops, outputs = (
        list(program.inputs.values()),
        [op for op in program if op not in first],
        program.outputs,
    )
    if first:
        needed = {*outputs.values(), *(source for op in ops for source in op.inputs)}
        results = [op for op in first if op in needed]
        part = Op(
            wrap(
                _graph_module(
                    inputs, first, lambda values: tuple(values[op] for op in results)
                )
            ),
            inputs,
        )
        ops.insert(0, part)

    def finish(values: dict[Op, fx.Node]) -> Any:
        # The caller gets the memory layout that the plain model would give.
        named = {
            name: values[op].graph.call_method("contiguous", (values[op],))
            for name, op in outputs.items()
        }
        return named.get("", named)

    return _graph_module(inputs, ops, finish, {part: results} if first else {})


def _graph_module(
    inputs: list[Op],
    ops: Collection[Op],
    finish: Callable[[dict[Op, fx.Node]], Any],
    several: dict[Op, list[Op]] | None = None,
) -> fx.GraphModule:
    graph, root = fx.Graph(), nn.Module()
    values = {op: graph.placeholder(f"x{number}") for number, op in enumerate(inputs)}
    for number, op in enumerate(ops):
        name = f"op{number}"
        root.add_module(name, op.module)
        positional, named = op.arguments([values[source] for source in op.inputs])
        values[op] = graph.call_module(name, positional, {**named})
        for position, result in enumerate((several or {}).get(op, ())):
            values[result] = graph.call_function(
                operator.getitem, (values[op], position)
            )
    graph.output(finish(values))
    return fx.GraphModule(root, graph)
