"""Write a built model as ONNX, through PyTorch's exporter."""

import logging
import warnings
from pathlib import Path

import torch
from torch import nn

from archdsl import files
from archdsl.analysis.graph import Graph
from archdsl.diagnostics import UsageError
from archdsl.runtime import examples


def export_onnx(model: nn.Module, graph: Graph, path: Path) -> None:
    """Inputs and outputs have the spec's names, and the batch axis is dynamic.

    Weights beyond 1.5 GiB go to a second file, named like the first plus `.data`.
    """
    # The exporter takes a batch of 1 to be fixed.
    inputs = examples.example_inputs(graph, 2, *examples.placement(model))
    input_names = [source.name for source in graph.inputs]
    output_names = [
        f"{name}_out" if name in input_names else name or "output"
        for name in graph.outputs
    ]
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
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=tuple({0: "batch"} for _ in inputs),
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(
            f"PyTorch cannot export this net to ONNX: {error.__cause__ or error}"
        ) from error
    finally:
        logger.setLevel(level)
    assert program is not None
    with files.replacing(path) as scratch:
        program.save(scratch)
        for data in scratch.parent.glob("*.data"):
            data.replace(path.resolve().with_name(data.name))
