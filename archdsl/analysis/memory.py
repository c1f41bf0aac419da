"""Estimate the memory that a net's tensors take, by playing its passes through."""

from collections import Counter
from itertools import accumulate
from math import prod
from typing import NamedTuple

from archdsl.graph import Graph, Node, Value
from archdsl.layers import DType
from archdsl.layers.activation import Activation
from archdsl.layers.merge import Merge
from archdsl.layers.normalisation import Norm

_BYTES = 4


class Memory(NamedTuple):
    """In bytes, in float32. Kernels' workspaces and the allocator's overhead are left out."""

    weights: int
    activations: int
    """The peak in inference, with the input and without the weights."""
    training: int
    """The peak of everything in one step with Adam and a cross-entropy loss."""


def estimate(graph: Graph, batch: int) -> Memory:
    owners: dict[Value, Value] = {source: source for source in graph.inputs}
    for node in graph.nodes:
        owners[node.output] = (
            owners[node.inputs[0]] if node.layer.is_view else node.output
        )
    params = sum(node.params or 0 for node in graph.nodes)
    weights = params + graph.buffers

    largest = max(
        (prod(shape) for node in graph.nodes for shape in node.weights.values()),
        default=0,
    )
    # Adam keeps two moments, and makes two temporary copies of the tensor that it is updating.
    update = params + 2 * largest + batch * sum(map(_size, graph.inputs))
    training = weights + 2 * params + max(_backward_peak(graph, owners, batch), update)
    return Memory(
        _BYTES * weights,
        _BYTES * batch * _forward_peak(graph, owners),
        _BYTES * training,
    )


def _size(value: Value) -> int:
    return prod(value.tensor.shape) * (2 if value.tensor.dtype is DType.INTEGER else 1)


def _forward_peak(graph: Graph, owners: dict[Value, Value]) -> int:
    nodes, end = graph.nodes, len(graph.nodes)
    held_until = _held_until(nodes)
    last_use: dict[Value, int] = {}
    for position, node in enumerate(nodes):
        last_use.setdefault(owners[node.output], position)
        for source in node.inputs:
            # What one layer hands to the next within a statement is gone as soon as it is used.
            until = (
                position
                if _continues(node, nodes[position - 1])
                and source.producer is nodes[position - 1]
                else held_until[position]
            )
            last_use[owners[source]] = max(last_use.get(owners[source], 0), until)
    last_use |= {
        owners[value]: end for value in (*graph.inputs, *graph.outputs.values())
    }

    change = [0] * (end + 2)
    change[0] = sum(map(_size, graph.inputs))
    for position, node in enumerate(nodes):
        if owners[node.output] is node.output:
            working = node.ask(node.layer.scratch)
            change[position] += _size(node.output) + working
            change[position + 1] -= working
            change[last_use[node.output] + 1] -= _size(node.output)
    return max(accumulate(change))


def _continues(node: Node, previous: Node) -> bool:
    """Whether generated source writes a layer around the one before it, as in relu(bn(conv(x)))."""
    wraps = isinstance(node.layer, Activation | Norm | Merge) and not isinstance(
        previous.layer, Activation
    )
    return (
        wraps
        and previous.output in node.inputs
        and node.within == previous.within
        and not _in_sequence(node)
    )


def _held_until(nodes: list[Node]) -> list[int]:
    """For each layer, the last position at which Python still holds its inputs.

    That is the end of its statement, or of the outermost module that starts with it.
    """
    until = list(range(len(nodes)))
    for position in reversed(range(len(nodes) - 1)):
        if _continues(nodes[position + 1], nodes[position]):
            until[position] = until[position + 1]
    first: dict[str, int] = {}
    for position, node in enumerate(nodes):
        holder = node.module
        while holder := holder.rpartition(".")[0]:
            start = first.setdefault(holder, position)
            until[start] = max(until[start], position)
    return until


def _in_sequence(node: Node) -> bool:
    return node.module.rpartition(".")[2].isdigit()


def _backward_peak(graph: Graph, owners: dict[Value, Value], batch: int) -> int:
    def kept_by(node: Node) -> set[Value]:
        values = {"input": node.inputs, "output": node.outputs, "nothing": ()}[
            node.layer.keeps
        ]
        return {owners[value] for value in values}

    keepers = Counter(value for node in graph.nodes for value in kept_by(node))
    keepers.update(graph.inputs)
    held = batch * (
        sum(map(_size, keepers))
        + sum(node.ask(node.layer.also_keeps) for node in graph.nodes)
    )
    waiting = {owners[value] for value in graph.outputs.values()}
    flowing = batch * sum(map(_size, waiting))
    # The loss keeps log-probabilities, and makes their gradient and that of the logits.
    peak = held + 3 * flowing
    for node in reversed(graph.nodes):
        new = {
            owners[source] for source in node.inputs if owners[source].producer
        } - waiting
        waiting |= new
        flowing += batch * sum(map(_size, new))
        held += node.params or 0
        peak = max(peak, held + flowing)
        if node.output in waiting:
            flowing -= batch * _size(node.output)
        held -= batch * node.ask(node.layer.also_keeps)
        for value in kept_by(node):
            keepers[value] -= 1
            held -= 0 if keepers[value] else batch * _size(value)
    return peak
