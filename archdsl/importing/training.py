"""See that a model does in training what its spec will: the same layers with dropout, all of which learn."""

import random
from collections.abc import Collection, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from archdsl.importing.comparing import (
    Diverged,
    op_text,
    paired,
    record_again,
)
from archdsl.importing.recording import Recorder
from archdsl.importing.trace import ImportRefused, Op, Trace, refusal

_SAME_IN_BOTH = (
    "Only dropout and norms may depend on the mode. Move the rest out of the model."
)


def refuse_gradient_hooks(model: nn.Module) -> None:
    hooked = [
        *(
            name
            for name, each in model.named_modules()
            if each._backward_hooks or each._backward_pre_hooks
        ),
        *(name for name, each in model.named_parameters() if each._backward_hooks),
    ]
    if hooked:
        raise ImportRefused(
            f"{hooked[0] or 'the model'} has a backward hook, which a spec cannot hold.\n"
            "Remove it for the import, and register it on the loaded model."
        )


def with_dropout(
    model: nn.Module,
    inference: Trace,
    inputs: Sequence[torch.Tensor],
    ran: Collection[nn.Module],
) -> Trace:
    """The model's trace in training, which must differ from that in inference only by dropout.

    Modules with parameters that are not among those that `ran` in inference are auxiliary heads.
    They may feed outputs of their own, and nothing else.
    """
    if not any(each.requires_grad for each in model.parameters()):
        # It was frozen as a whole for inference, which says nothing about how it trains.
        model.requires_grad_()
    recorder = Recorder(model, training=True, values_matter=False)
    trace = _record(recorder, model, inference, inputs, _heads(model, inference, ran))
    try:
        pairs = paired(trace, inference)
    except Diverged as diverged:
        if diverged.op:
            what = f"training and inference run different layers, at {op_text(diverged.op)}"
            raise refusal(what, diverged.op.place, _SAME_IN_BOTH) from None
        if recorder.bypassed:
            what = "this runs only in training, and the model's output depends on it"
            raise refusal(what, recorder.bypassed[0], _SAME_IN_BOTH) from None
        raise ImportRefused(
            f"the model returns other outputs in training than in inference.\n{_SAME_IN_BOTH}"
        ) from None
    for op in trace.ops:
        other = pairs[op.output].op if op.output in pairs else None
        if other is None:
            continue
        if op.arguments != other.arguments:
            what = (
                f"this is {op_text(op)} in training, but {op_text(other)} in inference"
            )
            raise refusal(what, op.place, _SAME_IN_BOTH)
        _refuse_frozen(op)
        op.seen = other.seen
    trace.outputs = dict(zip(inference.outputs, trace.outputs.values()))
    return trace


def _heads(
    model: nn.Module, inference: Trace, ran: Collection[nn.Module]
) -> list[nn.Module]:
    # A module whose `forward` is called directly is not among those that ran, but its weights show it.
    used = {each.data_ptr() for op in inference.ops for each in op.weights.values()}
    return [
        module
        for module in list(model.modules())[1:]
        if module not in ran
        and (own := {each.data_ptr() for each in module.parameters()})
        and own.isdisjoint(used)
    ]


def _record(
    recorder: Recorder,
    model: nn.Module,
    inference: Trace,
    inputs: Sequence[torch.Tensor],
    heads: list[nn.Module],
) -> Trace:
    draws = _random_states()
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        # No backward pass follows, so nothing need be kept for one.
        stack.enter_context(
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda kept: kept)
        )
        stack.callback(model.eval)
        model.train()
        tracked = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        try:
            trace = record_again(recorder, model, inference, tracked, heads)
        except ImportRefused as refused:
            raise ImportRefused(f"in training, {refused}") from None
        except Exception as error:
            raise ImportRefused(
                f"the model runs in inference, but fails in training: {error!r}"
            ) from error
    if _random_states() != draws:
        raise ImportRefused(
            "in training, the model draws from Python's or NumPy's random numbers.\n"
            'To skip a branch at random, use torchvision.ops.StochasticDepth(p, "row").'
        )
    return trace


def _random_states() -> object:
    _, keys, *position = np.random.get_state()
    return random.getstate(), list(keys), position


def _refuse_frozen(op: Op) -> None:
    for name, tensor in op.weights.items():
        if not (tensor.requires_grad or name.startswith("running_")):
            raise refusal(
                f"the {name} of {op.path or op.kind} is frozen or is a buffer, and a spec would train it",
                op.place,
                "Import it as a parameter with requires_grad=True, and freeze it in the loaded model.",
            )
