"""Stage 8: a PyTorch model to a spec."""

import re
import textwrap
from typing import Any

import torch
from torch import nn

from archdsl import limits
from archdsl.analysis.checker import check_text, input_graph
from archdsl.diagnostics import Fault, Source, UsageError
from archdsl.diagnostics.words import listed
from archdsl.graph import Node
from archdsl.importing import gradients, printing, proving, sizes, training
from archdsl.importing.errors import ImportRefused
from archdsl.importing.generalising import folded, generalise
from archdsl.importing.structure import Structurer
from archdsl.runtime import examples
from archdsl.runtime.tracing import BATCH, Trace, tidy
from archdsl.syntax.formatter import formatted

__all__ = ["ImportRefused", "from_module"]


@torch.inference_mode(False)
def from_module(module: nn.Module, input: Any, *, name: str | None = None) -> str:
    """The text of a spec for a model, which is left unchanged.

    The spec has been built and seen to compute what the model does, and the model seen to do the
    same in training and at another size. If the model is broken, what its layers expect is
    written as shape claims instead, for `check` to explain.
    Raises `ImportRefused`, with the source line, for what the language cannot say.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"only an nn.Module can be imported, not a {type(module).__name__}"
        )
    name = re.sub(r"\W|^(?=\d)", "_", name or type(module).__name__, flags=re.ASCII)
    training.refuse_gradient_hooks(module)
    model = proving.stand_in(module)
    graph = input_graph(input)
    inputs = examples.example_inputs(graph, BATCH, torch.device("cpu"), torch.float32)
    reference = proving.Reference(model, graph.inputs, inputs)
    trace, unexplained = reference.trace, []
    if not trace.is_broken:
        trace = training.with_dropout(reference, inputs)
        unexplained = sizes.generalise(trace, inputs)
    tidy(trace)
    text, in_order = _written(trace, name)
    if trace.is_broken:
        return (
            f"# The model does not run. `archdsl check` on this spec says why.\n{text}"
        )
    report = check_text(Source("<imported>", text))
    if not report.ok:
        raise ImportRefused(f"the recovered spec has a fault:\n{report.errors[0]}")
    built, state = proving.prove(report, trace, in_order, reference, inputs)
    proving.prove_dropout(report.flat, trace.graph)
    sizes.refuse_silent_differences(model, built, unexplained)
    if trace.without_gradient:
        with torch.enable_grad():
            gradients.prove_gradients(
                model, built, state, inputs, trace.without_gradient[0]
            )
    return f"{text}  expect params {report.params:_}\n"


@limits.deep
def _written(trace: Trace, name: str) -> tuple[str, list[Node]]:
    """The spec, and the nodes with weights in its order. It changes nothing, so it may run twice."""
    structurer = Structurer(trace)
    net = structurer.net()
    blocks = generalise(net, name)
    text = printing.spec_text(name, trace.graph.inputs, folded(net), blocks)
    try:
        text = formatted(Source("<imported>", _left_out(trace) + text))
    except Fault as fault:
        raise ImportRefused(f"the recovered spec has a fault:\n{fault}") from None
    return text, structurer.in_order


def _left_out(trace: Trace) -> str:
    """A comment that names the parameters that play no part in inference."""
    used = trace.storages()
    is_used = {
        name: examples.storage_of(each) in used
        for name, each in trace.modules[None].named_parameters()
    }
    running = {name.partition(".")[0] for name in is_used if is_used[name]}
    owners = dict.fromkeys(
        name if (owner := name.partition(".")[0]) in running else owner
        for name in is_used
        if not is_used[name]
    )
    if not owners:
        return ""
    text = f"Left out, because they do not run in inference: {listed(owners)}."
    return textwrap.fill(text, 96, initial_indent="# ", subsequent_indent="# ") + "\n\n"
