"""Stage 8: a PyTorch model to a spec."""

import re
import textwrap
from typing import Any

import torch
from torch import nn

from archdsl import limits
from archdsl.analysis.checker import check_file, the_report
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides, input_text
from archdsl.analysis.report import Report
from archdsl.diagnostics import Source, UsageError
from archdsl.diagnostics.words import listed
from archdsl.importing import printing, proving, sizes, training
from archdsl.importing.generalising import folded, generalise
from archdsl.importing.recording import Recorder
from archdsl.importing.spelling import value_text
from archdsl.importing.structure import Structurer
from archdsl.importing.tidying import tidied
from archdsl.importing.trace import BATCH, ImportRefused, Op, Value
from archdsl.runtime import examples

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
    # A layer alone has no forward of its own to be read in.
    model = (
        model
        if any(model.children()) and not isinstance(model, nn.MultiheadAttention)
        else nn.Sequential(model)
    )
    graph = _inputs(input).flat
    inputs = examples.example_inputs(graph, BATCH, torch.device("cpu"), torch.float32)
    values = [Value(source.tensor, name=source.name) for source in graph.inputs]

    recorder = Recorder(model)
    try:
        with examples.comparable():
            trace, expected = recorder.run(
                {value: x.clone() for value, x in zip(values, inputs)}
            )
    except (RuntimeError, TypeError, IndexError, AssertionError, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        raise ImportRefused(
            f"the model fails on an input of {listed(each.tensor for each in values)}: {error}"
        ) from error
    if not trace.outputs:
        raise ImportRefused("the model returns no tensor")
    unexplained = []
    if not recorder.broken:
        trace = training.with_dropout(model, trace, inputs, recorder.entered)
        unexplained = sizes.generalise(model, trace, inputs)

    ops = tidied(trace.ops, trace.outputs)

    @limits.deep
    def written() -> tuple[Structurer, str]:
        structurer = Structurer(ops, trace.outputs, recorder.weight_behind)
        net = structurer.net(trace.inputs)
        blocks = generalise(net, name)
        shapes = [f"{each.name}={value_text(each.tensor)}" for each in values]
        head = (
            f"Inputs({', '.join(shapes)})"
            if values[1:]
            else value_text(values[0].tensor)
        )
        return structurer, _left_out(
            model, structurer.in_order, recorder
        ) + printing.spec_text(name, head, folded(net), blocks)

    structurer, text = written()
    if recorder.broken:
        return (
            "# The model does not run. `archdsl check` on this spec says why.\n" + text
        )
    report = _checked(text)
    if not report.ok:
        raise ImportRefused(f"the recovered spec has a fault:\n{report.errors[0]}")
    built = proving.prove(report, structurer.in_order, inputs, expected)
    proving.prove_dropout(report, ops)
    sizes.refuse_silent_differences(model, built, unexplained)
    return f"{text}  expect params {report.params:_}\n"


def _checked(text: str) -> Report:
    target = Target(Source("<imported>", text))
    return the_report(check_file(target, Overrides()), target)


def _inputs(given: Any) -> Report:
    report = _checked(input_text(given))
    if report.circuit is None or (
        problems := [each for each in report.errors if each.code != "unused"]
    ):
        problem = (problems if report.circuit else report.errors)[0]
        raise UsageError(
            f"the input cannot be used: {problem.message}; {problem.help or 'write it as in 3x224x224'}"
        )
    return report


def _left_out(model: nn.Module, ops: list[Op], recorder: Recorder) -> str:
    """A comment that names the parameters that play no part in inference."""
    used = {
        id(recorder.weight_behind(tensor))
        for op in ops
        for tensor in op.weights.values()
    }
    parameters = dict(model.named_parameters())
    running = {
        name.partition(".")[0] for name, each in parameters.items() if id(each) in used
    }
    unused = [
        (name, name.partition(".")[0])
        for name, each in parameters.items()
        if id(each) not in used
    ]
    owners = dict.fromkeys(
        name if owner in running else owner for name, owner in unused
    )
    if not owners:
        return ""
    text = (
        "Left out, because they do not run in inference: "
        + " ".join(listed(owners).split())
        + "."
    )
    return textwrap.fill(text, 96, initial_indent="# ", subsequent_indent="# ") + "\n\n"
