"""Stage 8: a PyTorch model to a spec."""

import re
from typing import Any

import torch
from torch import nn

from archdsl.analysis.checker import input_graph
from archdsl.importing.errors import ImportRefused
from archdsl.importing.foreign import require_module
from archdsl.importing.importer import Importer
from archdsl.importing.result import ImportedSpec
from archdsl.layers import registry

__all__ = ["ImportRefused", "ImportedSpec", "from_module"]


@torch.inference_mode(False)
def from_module(
    module: nn.Module, input: Any, *, name: str | None = None, time_first: bool = False
) -> ImportedSpec:
    """The text of a spec for a model, which is left unchanged.

    The spec has been built and seen to compute what the model does, at another batch and other
    sizes, and the model seen to do the same in training. If the model's sizes do not fit, what its
    layers expect is written as shape claims instead, and `faults` explains it.
    `time_first` says that the model takes `[length, batch, …]`. Its spec takes the batch first.
    Raises `ImportRefused`, with the source lines, for other mistakes and for what the language cannot say.
    """
    require_module(module, "this")
    name = re.sub(r"\W|^(?=\d)", "_", name or type(module).__name__, flags=re.ASCII)
    # A net hides the layer that has its name.
    name += "Net" * (name in registry.NAMES)
    return Importer(module, input_graph(input), name, time_first).spec()
