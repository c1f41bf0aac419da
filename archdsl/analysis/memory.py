"""Estimate the memory that a net's tensors take, by playing its passes through."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import NamedTuple

from archdsl.analysis.storage import Storage, operands
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.graph import Graph, Node, Region, Value
from archdsl.layers.activation import Activation
from archdsl.layers.attention import Attention
from archdsl.layers.experts import MoE
from archdsl.layers.functions.elementwise import Operator
from archdsl.layers.functions.products import Einsum, MatMul
from archdsl.layers.functions.sequences import Attend
from archdsl.layers.merge import Merge
from archdsl.layers.normalisation import Norm, RMSNorm

DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
OPTIMIZERS = {"adam": (2, 2), "adamw": (2, 2), "momentum": (1, 0), "sgd": (0, 0)}
"""For each, the values that it keeps for a weight, and its passing copies of the tensor that it updates."""


class Load(NamedTuple):
    """How a net is run."""

    batch: int
    dtype: str = "float32"
    optimizer: str = "adam"

    @property
    def float_bytes(self) -> int:
        return DTYPES[self.dtype]

    def checked(self) -> "Load":
        """This load, validated. Its dtype may come as one of torch, and names in any letter case."""
        load = Load(
            self.batch,
            str(self.dtype).removeprefix("torch."),
            str(self.optimizer).lower(),
        )
        for name, known in (("dtype", DTYPES), ("optimizer", OPTIMIZERS)):
            if getattr(load, name) not in known:
                raise UsageError(
                    f"{name} must be {listed(known, 'or')}, not {getattr(self, name)!r}"
                )
        return load


class Memory(NamedTuple):
    """The memory that a net needs, in bytes.

    Kernels' workspaces and the allocator's overhead are left out.
    """

    weights: int
    activations: int
    """The peak in inference, with the input and without the weights."""
    training: int
    """The peak of everything in one step with a cross-entropy loss."""


def estimate(graph: Graph, load: Load) -> Memory:
    """The positions are taken to spread evenly over a mixture's experts."""
    storage, size = Storage(graph, load.batch, load.float_bytes), load.float_bytes
    params = size * sum(node.params or 0 for node in graph.nodes)
    weights = params + size * graph.buffers

    largest = size * max(
        (prod(shape) for node in graph.nodes for shape in node.weights.values()),
        default=0,
    )
    moments, copies = OPTIMIZERS[load.optimizer]
    update = params + copies * largest + sum(map(storage.size, graph.inputs))
    training = weights + moments * params + max(_backward_peak(graph, storage), update)
    return Memory(weights, _forward_peak(graph, storage), training)


def _forward_peak(graph: Graph, storage: Storage) -> int:
    nodes, end, owners = graph.nodes, len(graph.nodes), storage.owners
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
    for value, until in _variables(graph):
        last_use[owners[value]] = max(last_use.get(owners[value], 0), until)
    last_use |= {
        owners[value]: end for value in (*graph.inputs, *graph.outputs.values())
    }

    change = [0] * (end + 2)
    change[0] = sum(map(storage.size, graph.inputs))
    for position, node in enumerate(nodes):
        if owners[node.output] is node.output:
            size, working = storage.size(node.output), _scratch(node, storage)
            change[position] += size + working
            change[position + 1] -= working
            change[last_use[node.output] + 1] -= size
    return max(accumulate(change))


def _variables(graph: Graph) -> Iterator[tuple[Value, int]]:
    """The named tensors of equations, each with the end of its block, until which Python holds it."""
    blocks = {
        node: next((each for each in node.regions() if each.kind == "block"), None)
        for node in graph
        if node.equation
    }
    ends: dict[Region | None, int] = {
        region: position
        for position, node in enumerate(graph if blocks else ())
        for region in (None, *node.regions())
    }
    results = {node.equation: node for node in blocks}
    for equation, node in results.items():
        if equation and equation.name:
            yield node.output, ends[blocks[node]]
    for node, block in blocks.items():
        for value in node.inputs:
            maker = value.producer
            if maker and maker.label and maker.equation is not node.equation:
                yield value, ends[block]
    for block in filter(None, set(blocks.values())):
        yield from ((value, ends[block]) for _, value in block.inputs)


def _routed(node: Node, storage: Storage) -> int:
    """How many vectors the experts of a mixture get between them."""
    assert isinstance(node.layer, MoE)
    return node.layer.top_k * node.x.positions * storage.samples(node.x)


def _biased_scores(node: Node, storage: Storage) -> tuple[int, bool]:
    """The size of an attention's scores if a bias is added to them, and whether that bias learns."""
    layer, named = node.layer, node.named_inputs
    if isinstance(layer, Attend) and (bias := named.get("bias")):
        count = prod(node.shape[:-1]) * node.inputs[1].shape[-2]
    elif isinstance(layer, Attention) and (bias := named.get("score_bias")):
        keys = named.get("context", node.inputs[0]).tensor
        count = layer.heads * node.x.positions * keys.positions
    else:
        return 0, False
    return storage.floats(node, count), bias in storage.learning


def _rms_normed(node: Node, storage: Storage) -> int:
    """How many values it puts through an RMS norm, which PyTorch computes step by step in float32."""
    count = prod(node.shape) if isinstance(node.layer, RMSNorm) else 0
    if isinstance(node.layer, Attention) and node.layer.qk_norm:
        count = node.x.positions * sum(
            node.weights[f"{x}_proj.weight"][0] for x in "qk"
        )
    return count * storage.samples(node.tensor)


def _scratch(node: Node, storage: Storage) -> int:
    """What a node holds for a moment in inference, beside its inputs and its output."""
    if not (node.expert and isinstance(node.layer, MoE)):
        scores, _ = _biased_scores(node, storage)
        own = storage.floats(node, node.ask(node.layer.scratch))
        # In 16 bits there are a wide copy and two wide results, of which one is then narrowed.
        steps = _rms_normed(node, storage) * {2: 10}.get(
            storage.float_bytes, storage.float_bytes
        )
        return scores + max(own, steps)
    # The experts run in turn. Then their results are joined, and added to zeros.
    share = Storage(
        node.expert,
        -(-_routed(node, storage) // node.layer.experts),
        storage.float_bytes,
    )
    y = storage.size(node.output)
    results = node.layer.top_k * y
    return max(_forward_peak(node.expert, share) + results - y, 2 * results + y)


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


def _kept_by(node: Node, storage: Storage) -> set[Value]:
    """The values that a node holds for the backward pass."""
    layer = node.layer
    values = {"input": operands(node), "output": node.outputs, "nothing": []}[
        layer.keeps
    ]
    if isinstance(layer, MatMul | Einsum) or (
        isinstance(layer, Operator) and layer.symbol == "*"
    ):
        # A factor is needed only for the gradient of another.
        learns = [each in storage.learning for each in values]
        values = [each for each, own in zip(values, learns) if sum(learns) > own]
    return {storage.owners[each] for each in values if node.output in storage.learning}


def _also_kept(node: Node, storage: Storage) -> int:
    """The size of what it holds beside those."""
    if node.output not in storage.learning:
        return 0
    own = storage.floats(node, node.ask(node.layer.also_keeps))
    # The normalised values, and in 16 bits a wide copy in place of the input.
    own += _rms_normed(node, storage) * {2: 6}.get(
        storage.float_bytes, storage.float_bytes
    )
    if isinstance(node.layer, Attention) and node.layer.rope is not None:
        # Rotated queries lie head by head, so the heads' results are copied to be joined.
        own += storage.floats(node, node.x.positions * node.weights["q_proj.weight"][0])
    if not node.expert:
        # The fused kernel has no gradient for a bias, so the scores are then kept.
        scores, learns = _biased_scores(node, storage)
        return own + scores * learns
    inner = Storage(node.expert, _routed(node, storage), storage.float_bytes)
    return own + _all_kept(node.expert, inner)[1]


def _all_kept(graph: Graph, storage: Storage) -> tuple[Counter[Value], int]:
    """How many nodes hold each value at the end of the forward pass, and the size of all that is held."""
    keepers = Counter(value for node in graph for value in _kept_by(node, storage))
    keepers.update(graph.inputs)
    others = sum(_also_kept(node, storage) for node in graph)
    return keepers, sum(map(storage.size, keepers)) + others


def _backward_peak(graph: Graph, storage: Storage) -> int:
    owners, size = storage.owners, storage.size
    keepers, held = _all_kept(graph, storage)
    waiting = {owners[value] for value in graph.outputs.values()}
    flowing = sum(map(size, waiting))
    # The loss keeps log-probabilities, and makes their gradient and that of the logits.
    peak = held + 3 * flowing
    for node in reversed(graph.nodes):
        new = {owners[each] for each in operands(node) if each in storage.learning}
        flowing += sum(map(size, new - waiting))
        waiting |= new
        held += storage.float_bytes * (node.params or 0)
        peak = max(peak, held + flowing)
        if node.output in waiting:
            flowing -= size(node.output)
        held -= _also_kept(node, storage)
        for value in _kept_by(node, storage):
            keepers[value] -= 1
            held -= 0 if keepers[value] else size(value)
    return peak
