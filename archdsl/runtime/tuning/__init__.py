"""Make a model faster, by rewriting its graph."""

import logging
from typing import Any

import torch
from torch import nn

from archdsl.analysis.checker import input_graph
from archdsl.diagnostics import UsageError
from archdsl.runtime import examples, precision
from archdsl.runtime.building import origin_of
from archdsl.runtime.tuning.cpu import selection
from archdsl.runtime.tuning.inference import for_inference
from archdsl.runtime.tuning.optimized import TOLERANCE
from archdsl.runtime.tuning.training import for_training

__all__ = ["optimize"]


def optimize(
    model: nn.Module,
    batch: int = 1,
    *,
    input: Any = None,
    dtype: torch.dtype | None = None,
    training: bool = False,
) -> nn.Module:
    """A faster form of a model, tuned for `batch` samples a call. Other sizes work too.

    By default it is a snapshot for inference, whose outputs have been checked against the
    model's; its `tuning` attribute says what was done. `dtype` opts in to lower precision.
    With `training`, it shares the model's parameters and buffers instead.

    A model that is not from `load` is traced, and needs `input`, the shape of one sample. It
    can be optimised only for inference.
    """
    origin = origin_of(model)
    if origin is None and (training or input is None):
        raise UsageError(
            "a model that is not from archdsl.load can be optimised only for inference, "
            "and needs the shape of a sample, as in input=(3, 224, 224)"
        )
    if origin and input is not None:
        raise UsageError(
            "this model has its input from its spec; give input= to archdsl.load"
        )
    if type(batch) is not int or batch < 1:
        raise UsageError(f"batch must be a whole number of 1 or more, not {batch!r}")
    device, own_dtype = examples.placement(model)
    if device.type == "meta":
        raise UsageError("a model on the meta device has no weights to optimise")
    if training and dtype not in (None, own_dtype):
        raise UsageError(
            "the training form shares the model's weights; for lower precision run it under torch.autocast"
        )
    if (dtype or own_dtype) not in TOLERANCE:
        raise UsageError(
            f"dtype must be torch.float32, bfloat16, float16 or float64, not {dtype!r}"
        )
    if device.type == "cpu" and (missing := selection.missing_extras()):
        logging.getLogger("archdsl").warning(
            "optimize leaves out %s; archdsl's `fast` extra adds them", missing
        )
    # Tensors made in inference mode could be neither written to nor differentiated outside it.
    with torch.inference_mode(False), precision.without_autocast():
        if origin and training:
            return for_training(model, origin, batch)
        return for_inference(
            model, origin or input_graph(input), batch, dtype or own_dtype
        )
