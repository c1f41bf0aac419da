"""Trace a model under several conditions, and pair the nodes of two runs."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from archdsl.graph import Node, Value
from archdsl.runtime.examples import name_of, storage_of
from archdsl.runtime.tracing import Trace, Tracer
from archdsl.runtime.tracing.repairs import TorchCall
from archdsl.runtime.tracing.trace import DROPOUTS

_COSTLY = ("conv", "linear", "batch_norm", "max_pool")

Pairs = dict[Value, Value]
"""For each value that the outputs need, its counterpart in another run."""


class Diverged(Exception):
    """Two runs are not the same layers, wired in the same way. `node` shows it best, at `place`."""

    def __init__(self, node: Node | None = None, place: str = "") -> None:
        self.node, self.place = node, place


class ShapeTracer(Tracer):
    """The importer needs no values from a trace, so the costly layers give zeros of the right shape."""

    def compute(self, node: Node, call: TorchCall) -> Any:
        is_costly = node.kind in ("Conv", "ConvT", "Linear", "BN", "MP")
        if not (is_costly and call.args and name_of(call.func).startswith(_COSTLY)):
            return call()
        x, *rest = call.args
        if x.dim() < 2 or x.is_meta:
            return call()
        # An empty batch gives the shape for free, and its sum is a zero that has a gradient.
        empty = call._replace(args=(x[:0], *rest))()
        return empty.sum().expand(len(x), *empty.shape[1:]).clone()

    def rerun(self, types: Sequence[Value], inputs: Sequence[torch.Tensor]) -> Trace:
        """Traces the model on other inputs.

        Leaves the model's buffers and PyTorch's random state as they were.
        """
        with ExitStack() as stack:
            for buffer in self.trace.modules[None].buffers():
                stack.callback(buffer.detach().copy_, buffer.detach().clone())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(0)
            return self.run(types, inputs)


def paired(first: Trace, second: Trace) -> Pairs:
    """Dropout is skipped, and arguments may differ."""
    if len(first.graph.outputs) != len(second.graph.outputs):
        raise Diverged
    pairs = dict(zip(first.graph.inputs, second.graph.inputs))
    pending = list(zip(first.graph.outputs.values(), second.graph.outputs.values()))
    seen = set(pairs.items())
    while pending:
        ours, theirs = map(_past_dropout, pending.pop())
        if (ours, theirs) in seen:
            continue
        seen.add((ours, theirs))
        a, b = ours.producer, theirs.producer
        if not (a and b and _outline(a, first) == _outline(b, second)):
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
    weights = [storage_of(each) for each in trace.weights.get(node, {}).values()]
    return node.kind, len(node.inputs), weights, trace.stored.get(node, "")[:1]
