"""Write a built model as ONNX, through PyTorch's exporter."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from onnx_ir import Model
from onnx_ir.passes.common import NameFixPass, OutputFixPass
from torch import nn

from archdsl import files, stamps
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import numbered
from archdsl.graph import Graph
from archdsl.runtime import examples
from archdsl.runtime.building import require_values


def export_onnx(
    model: nn.Module,
    graph: Graph,
    path: Path,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Inputs and outputs have the spec's names, and the batch axis is dynamic.

    Weights beyond 1.5 GiB go to a second file, named like the first plus `.data`.
    """
    require_values(model, graph)
    # The exporter takes a batch of 1 to be fixed.
    inputs = examples.example_inputs(graph, 2, *examples.placement(model))
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model.eval(),
                inputs,
                dynamo=True,
                verbose=False,
                dynamic_shapes=tuple({0: "batch"} for _ in inputs),
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(
            f"PyTorch cannot export this net to ONNX: {error.__cause__ or error}"
        ) from error
    finally:
        logger.setLevel(level)
    assert program is not None
    _name_inputs_and_outputs(program.model, graph)
    program.model.metadata_props.update(metadata or {})
    with files.replacing(path) as scratch:
        program.save(scratch)
        if scratch.is_file():
            stamps.stamp_onnx(scratch)
        for data in scratch.parent.glob("*.data"):
            data.replace(path.resolve().with_name(data.name))


def _name_inputs_and_outputs(model: Model, graph: Graph) -> None:
    """The exporter's own naming does not check that a name is free, as ONNX requires."""
    inputs = [source.name for source in graph.inputs]
    names = [*inputs, *_output_names(graph, inputs)]
    OutputFixPass()(model)
    for value, name in zip(
        [*model.graph.inputs, *model.graph.outputs], names, strict=True
    ):
        value.name = name
    NameFixPass()(model)


def _output_names(graph: Graph, inputs: list[str]) -> list[str]:
    """An output that is called like an input gets `_out`, and a number if that is taken too."""
    wanted = [name or "output" for name in graph.outputs]
    taken = {*inputs, *wanted}
    return [
        numbered(f"{name}_out", taken.__contains__) if name in inputs else name
        for name in wanted
    ]
