"""What the rewrites of a traced graph share."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch

from archdsl.graph import Node, Region, Value
from archdsl.layers import Layer
from archdsl.runtime.modules import FormulaLayer
from archdsl.runtime.tracing.sizes import plain
from archdsl.runtime.tracing.trace import Trace

MOVES = ("Rearrange", "[]", "Slice", ".T")


def rewrite(
    trace: Trace,
    node: Node,
    kind: type[Layer],
    inputs: Sequence[Value],
    named: dict[str, Value | None] | None = None,
    /,
    **arguments: Any,
) -> None:
    """Let a node give its result in another way."""
    others = {name: x for name in kind.named_inputs if (x := (named or {}).get(name))}
    node.layer, node.input_names = kind(**plain(arguments)), tuple(others)
    trace.arguments[node] = arguments
    trace.graph.set_inputs(node, [*inputs, *others.values()])


def source(trace: Trace, value: Value | None, *kinds: str) -> Node | None:
    """The node that makes a value, if it is of one of these kinds and only one node uses the value."""
    if value and (node := value.producer) and node.kind in kinds:
        return node if trace.graph.only_user(value) else None
    return None


def shared_region(nodes: Iterable[Node]) -> Region | None:
    """The innermost region that holds all these nodes."""
    first, *others = (list(node.regions()) for node in nodes)
    return next((each for each in first if all(each in rest for rest in others)), None)


def places_in(value: Value) -> torch.Tensor:
    """A tensor of its shape that numbers its values, to see what moves do to them."""
    return torch.arange(prod(value.shape), device="cpu").view(value.shape)


def replayed(moves: Iterable[Node], x: torch.Tensor) -> torch.Tensor:
    """What these nodes make of one sample."""
    for node in moves:
        x = FormulaLayer(node)(x[None])[0]
    return x
