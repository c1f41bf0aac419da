"""Trace a model under several conditions, and pair the nodes of two runs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from archdsl.graph import Node, Value
from archdsl.importing.errors import ImportRefused
from archdsl.runtime.tracing import Trace, Tracer
from archdsl.runtime.tracing.trace import DROPOUTS

Pairs = dict[Value, Value]
"""For each value that the outputs need, its counterpart in another run."""


class Diverged(Exception):
    """Two runs are not the same layers, wired in the same way. `node` shows it best, at `place`."""

    def __init__(self, node: Node | None = None, place: str = "") -> None:
        self.node, self.place = node, place


def readable(
    tracer: Tracer, types: Sequence[Value], inputs: Sequence[torch.Tensor]
) -> Trace:
    """Run a tracer, and refuse the first thing that the language cannot say, even if the run then fails."""
    try:
        return tracer.run(types, inputs)
    finally:
        if tracer.trace.gaps:
            raise ImportRefused(tracer.trace.gaps[0].message) from None


class ShapeTracer(Tracer):
    """A quick tracer for later runs, in which the costly layers give zeros of the right shape."""

    def compute(
        self, node: Node, func: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        def zeros(x: torch.Tensor, *rest: Any, **named: Any) -> Any:
            # An empty batch gives the shape for free, and its sum is a zero that has a gradient.
            empty = func(x[:0], *rest, **named)
            return empty.sum().expand(len(x), *empty.shape[1:]).clone()

        is_costly = args and node.kind in ("Conv", "ConvT", "Linear", "BN", "MP")
        return super().compute(node, zeros if is_costly else func, args, kwargs)

    def rerun(self, first: Trace, inputs: Sequence[torch.Tensor]) -> Trace:
        """Leaves the model's buffers and PyTorch's random state as they were."""
        with ExitStack() as stack:
            for buffer in first.modules[None].buffers():
                stack.callback(buffer.detach().copy_, buffer.detach().clone())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(0)
            return readable(self, first.graph.inputs, inputs)


def paired(first: Trace, second: Trace) -> Pairs:
    """Dropout is skipped, and arguments may differ."""
    if len(first.graph.outputs) != len(second.graph.outputs):
        raise Diverged
    pairs = dict(zip(first.graph.inputs, second.graph.inputs))
    pending = list(zip(first.graph.outputs.values(), second.graph.outputs.values()))
    while pending:
        ours, theirs = map(_past_dropout, pending.pop())
        if pairs.get(ours) is theirs:
            continue
        a, b = ours.producer, theirs.producer
        if ours in pairs or not (a and b and _outline(a, first) == _outline(b, second)):
            # An operation on a line that only one run reached is the likelier cause.
            shared = {*first.places.values()} & {*second.places.values()}
            places = first.places | second.places
            suspects = [Diverged(node, places[node]) for node in (b, a) if node]
            raise min(
                suspects, key=lambda each: each.place in shared, default=Diverged()
            )
        pairs[ours] = theirs
        pending += zip(a.inputs, b.inputs)
    return pairs


def _past_dropout(value: Value) -> Value:
    while value.producer and value.producer.kind in DROPOUTS:
        value = value.producer.inputs[0]
    return value


def _outline(node: Node, trace: Trace) -> object:
    weights = [each.data_ptr() for each in trace.weights.get(node, {}).values()]
    return node.kind, len(node.inputs), weights
