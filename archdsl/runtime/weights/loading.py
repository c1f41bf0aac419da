"""Match a checkpoint to a model, and copy it in only if all of it fits."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from archdsl.runtime.weights.sources import (
    WeightsError,
    read_file,
    read_hub,
    tensors_of,
)

Weights = str | os.PathLike[str] | Mapping[str, Tensor] | nn.Module


class WeightsReport(NamedTuple):
    loaded: list[str]


def load_weights(model: nn.Module, source: Weights) -> WeightsReport:
    """Copy weights into `model` from a file, `"hf:owner/name"`, a `state_dict` or a module."""
    if isinstance(source, str) and source.startswith("hf:"):
        tensors = read_hub(source.removeprefix("hf:"))
    elif isinstance(source, str | os.PathLike):
        tensors = read_file(Path(source))
    else:
        tensors = tensors_of(
            source.state_dict() if isinstance(source, nn.Module) else source,
            "the source",
        )
    own = model.state_dict()
    problems = [f"missing: {name}" for name in own if name not in tensors]
    problems += [f"extra: {name}" for name in tensors if name not in own]
    problems += [
        f"misshapen: {name}"
        for name in own
        if name in tensors and own[name].shape != tensors[name].shape
    ]
    if problems:
        raise WeightsError(
            "the weights do not fit the model:\n  " + "\n  ".join(problems)
        )
    model.load_state_dict(tensors)
    return WeightsReport(list(own))
