"""See that a model does in training what its spec will: the same layers with dropout, all of which learn."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from archdsl.graph import Node
from archdsl.importing.comparing import Diverged, ShapeTracer, paired
from archdsl.importing.errors import ImportRefused, refusal, refuse_obstacles
from archdsl.importing.spelling import node_text
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import Trace

_SAME_IN_BOTH = (
    "Only dropout and norms may depend on the mode. Move the rest out of the model."
)


def refuse_hooks(model: nn.Module) -> None:
    for name, _ in model.named_buffers():
        if name.endswith(("weight_u", "weight.0._u")):
            raise ImportRefused(
                f"{name} belongs to spectral_norm, which changes it at each step of training.\n"
                "Remove that for the import, and apply it to the loaded model."
            )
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
    inference: Trace, inputs: Sequence[torch.Tensor], any_size: bool
) -> Trace:
    """The model's trace in training, which must differ from that in inference only by dropout.

    Modules with parameters that did not run in inference are auxiliary heads. They may feed
    outputs of their own, and nothing else.
    """
    trace, bypassed = _record(inference, inputs, any_size)
    try:
        pairs = paired(trace, inference)
    except Diverged as diverged:
        if diverged.node:
            what = f"training and inference run different layers, at {node_text(diverged.node)}"
            raise refusal(what, diverged.place, _SAME_IN_BOTH) from None
        if bypassed:
            what = "this runs only in training, and the model's output depends on it"
            raise refusal(what, bypassed[0], _SAME_IN_BOTH) from None
        raise ImportRefused(
            f"the model returns other outputs in training than in inference.\n{_SAME_IN_BOTH}"
        ) from None
    for node in trace.graph:
        if node.output in pairs and (other := pairs[node.output].producer):
            if _in_either_mode(node) != _in_either_mode(other):
                what = f"this is {node_text(node)} in training, but {node_text(other)} in inference"
                raise refusal(what, trace.places[node], _SAME_IN_BOTH)
            _refuse_frozen(node, trace)
    trace.graph.outputs = dict(
        zip(inference.graph.outputs, trace.graph.outputs.values())
    )
    return trace


def _in_either_mode(node: Node) -> dict[str, Any]:
    """A node's arguments that must be the same in training and in inference.

    In inference, a model passes `attend` no dropout at all.
    """
    return vars(node.layer) | ({"dropout": 0} if node.kind == "attend" else {})


def _heads(inference: Trace) -> list[nn.Module]:
    # A module whose `forward` is called directly is not among those entered, but its weights show it.
    entered, used = (
        set(inference.modules.values()),
        set(map(storage_of, inference.parameters)),
    )
    used |= inference.storages()
    return [
        module
        for module in inference.modules[None].modules()
        if module not in entered
        and (own := set(map(storage_of, module.parameters())))
        and own.isdisjoint(used)
    ]


def _record(
    inference: Trace, inputs: Sequence[torch.Tensor], any_size: bool
) -> tuple[Trace, list[str]]:
    """The trace without the heads, and the lines at which they ran."""
    model, heads, bypassed = inference.modules[None], _heads(inference), []
    tracer = ShapeTracer(model, training=True, importing=True, any_size=any_size)

    def unrecorded(
        head: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        bypassed.append(tracer.recording.place())
        tracer.trace.parameters.update(dict.fromkeys(head.parameters()))
        with tracer.paused():
            try:
                return forward(*args, **kwargs)
            except (RuntimeError, ValueError):
                # A head may fail on an input that the rest of the model takes.
                return torch.zeros(0)

    draws = _random_states()
    with ExitStack() as stack:
        for head in heads:
            vars(head)["forward"] = partial(unrecorded, head, head.forward)
            stack.callback(vars(head).pop, "forward")
        stack.enter_context(torch.enable_grad())
        # No backward pass follows, so nothing need be kept for one.
        stack.enter_context(
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda kept: kept)
        )
        stack.callback(model.eval)
        model.train()
        tracked = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        try:
            trace = tracer.rerun(inference.graph.inputs, tracked)
        except Exception as error:
            refuse_obstacles(tracer.trace, "in training, ")
            raise ImportRefused(
                f"the model runs in inference, but fails in training: {error!r}"
            ) from error
    refuse_obstacles(trace, "in training, ")
    if _random_states() != draws:
        raise ImportRefused(
            "in training, the model draws from Python's or NumPy's random numbers.\n"
            'To skip a branch at random, use torchvision.ops.StochasticDepth(p, "row").'
        )
    return trace, bypassed


def _random_states() -> object:
    _, keys, *position = np.random.get_state()
    return random.getstate(), list(keys), position


def _refuse_frozen(node: Node, trace: Trace) -> None:
    for name in node.weights:
        if not trace.weights[node][name].requires_grad:
            raise refusal(
                f"the {name} of {node.module or node.kind} is frozen or is a buffer, "
                "and a spec would train it",
                trace.places[node],
                "Import it as a parameter with requires_grad=True, and freeze it in the loaded model.",
            )
