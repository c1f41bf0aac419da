"""Record a model again under other conditions, and pair the operations of the two runs."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack

import torch
from torch import nn

from archdsl.importing.recording import Recorder
from archdsl.importing.spelling import layer_text
from archdsl.importing.trace import DROPOUTS, Op, Trace, Value
from archdsl.layers import Tensor, registry

Pairs = dict[Value, Value]
"""For each value that the outputs need, its counterpart in another run."""


class Diverged(Exception):
    """Two runs are not the same layers, wired in the same way. `op` shows it best."""

    def __init__(self, op: Op | None) -> None:
        self.op = op


def record_again(
    recorder: Recorder,
    model: nn.Module,
    first: Trace,
    inputs: Sequence[torch.Tensor],
    ignored: Collection[nn.Module] = (),
) -> Trace:
    """Leaves the model's buffers and PyTorch's random state as they were."""
    values = [
        Value(Tensor(tuple(x.shape[1:]), value.tensor.layout), name=value.name)
        for value, x in zip(first.inputs, inputs)
    ]
    with ExitStack() as stack:
        for buffer in model.buffers():
            stack.callback(buffer.detach().copy_, buffer.detach().clone())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        return recorder.run(dict(zip(values, (x.clone() for x in inputs))), ignored)[0]


def paired(first: Trace, second: Trace) -> Pairs:
    """Dropout is skipped, and arguments may differ."""
    if len(first.outputs) != len(second.outputs):
        raise Diverged(None)
    pairs = dict(zip(first.inputs, second.inputs))
    pending = list(zip(first.outputs.values(), second.outputs.values()))
    while pending:
        ours, theirs = map(_past_dropout, pending.pop())
        if pairs.get(ours) is theirs:
            continue
        if ours in pairs or not (
            ours.op and theirs.op and _is_alike(ours.op, theirs.op)
        ):
            # An operation on a line that only one run reached is the likelier cause.
            shared = {op.place for op in first.ops} & {op.place for op in second.ops}
            suspects = [op for op in (theirs.op, ours.op) if op]
            raise Diverged(
                min(suspects, key=lambda op: op.place in shared, default=None)
            )
        pairs[ours] = theirs
        pending += zip(ours.op.inputs, theirs.op.inputs)
    return pairs


def op_text(op: Op) -> str:
    return (
        layer_text(op.kind, op.arguments)
        if len(op.inputs) == 1 and op.kind in registry.NAMES
        else op.kind
    )


def _past_dropout(value: Value) -> Value:
    while value.op and value.op.kind in DROPOUTS:
        value = value.op.inputs[0]
    return value


def _is_alike(first: Op, second: Op) -> bool:
    def outline(op: Op) -> object:
        return (
            op.kind,
            len(op.inputs),
            {name: each.data_ptr() for name, each in op.weights.items()},
        )

    return outline(first) == outline(second)
