"""Pair a recovered spec with the trace that it was written from, and build it with the model's weights."""

import torch
from torch import nn

from archdsl.analysis.report import Report
from archdsl.graph import Graph, Node, Value
from archdsl.importing.errors import ImportRefused
from archdsl.layers.functions.conversions import Conversion
from archdsl.runtime.building import build
from archdsl.runtime.deferring import DeferredDraws
from archdsl.runtime.tracing import Trace
from archdsl.runtime.tracing.trace import DROPOUTS


def _is_idle(node: Node) -> bool:
    is_off = node.kind in DROPOUTS and not vars(node.layer)["p"]
    adds_nothing = node.kind == "+" and vars(node.layer)["right"] == 0
    return is_off or adds_nothing or isinstance(node.layer, Conversion)


def _source(value: Value) -> Node | None:
    while value.producer and _is_idle(value.producer):
        value = value.producer.inputs[0]
    return value.producer


def _outline(node: Node) -> object:
    """Dropout does not show in inference, so its rate is compared here."""
    given = vars(node.layer)
    rate = given["p"] if node.kind in DROPOUTS else given.get("dropout")
    return {"Res": "Add"}.get(node.kind, node.kind), len(node.inputs), rate


def counterparts(spec: Graph, traced: Graph) -> dict[Node, Node]:
    """For each node of the spec, the traced one that it stands for."""
    found: dict[Node, Node] = {}
    pending = list(zip(spec.outputs.values(), traced.outputs.values()))
    while pending:
        ours, theirs = map(_source, pending.pop())
        if ours is theirs is None or ours in found:
            continue
        if not (ours and theirs and _outline(ours) == _outline(theirs)):
            what = "dropout" if theirs and theirs.kind in DROPOUTS else "layers"
            raise ImportRefused(
                f"the recovered spec has other {what} than the model, at {(theirs or ours).name}.\n"  # type: ignore[union-attr]
                "Let a module that runs twice do the same both times."
            )
        found[ours] = theirs
        pending += zip(ours.inputs, theirs.inputs)
    return found


def state_for(report: Report, trace: Trace) -> dict[str, torch.Tensor]:
    """The model's tensors and the constants, by their keys in the spec. Batch counters are missing."""
    return {
        ours.key(name): tensor.detach()
        for ours, theirs in counterparts(report.flat, trace.graph).items()
        for name, tensor in trace.tensors(theirs).items()
    }


def built_with(report: Report, state: dict[str, torch.Tensor]) -> nn.Module:
    """The net, built with these tensors. It shares the tensors where it can."""
    model = build(report, "cpu", None, DeferredDraws()).eval()
    own = model.state_dict()
    counters = {
        name: x for name, x in own.items() if name.endswith("num_batches_tracked")
    }
    given = {
        name: x.to(own[name].dtype) if name in own else x for name, x in state.items()
    }
    try:
        model.load_state_dict(counters | given, assign=True)
    except RuntimeError as error:
        raise ImportRefused(
            f"the recovered spec does not have the model's weights: {error}"
        ) from None
    return model
