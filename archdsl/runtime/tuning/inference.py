"""`optimize`: rewrite a copy of the model, and check it against the original."""

import copy

import torch
from torch import nn

from archdsl.diagnostics import UsageError
from archdsl.runtime import examples
from archdsl.runtime.building import origin_of
from archdsl.runtime.tuning import rewrites
from archdsl.runtime.tuning.program import program_of
from archdsl.runtime.tuning.runner import CapturedGraph, Optimized

_TOLERANCE = {torch.bfloat16: 0.1, torch.float16: 0.02}


def optimize(model: nn.Module, batch: int = 1) -> nn.Module:
    """A faster copy of a model from `load`, for inference, tuned for `batch` samples a call."""
    origin = origin_of(model)
    if origin is None:
        raise UsageError(
            "optimize needs a model made by archdsl.load, because it works on the checked graph"
        )
    if type(batch) is not int or batch < 1:
        raise UsageError(f"batch must be a whole number of 1 or more, not {batch!r}")
    device, dtype = examples.placement(model)
    if device.type == "meta":
        raise UsageError("a model on the meta device has no weights to optimise")
    snapshot = copy.deepcopy(model).eval()
    program = program_of(snapshot, origin)
    inputs = examples.example_inputs(origin.graph, batch, device, dtype)
    with examples.comparable():
        expected = examples.results(snapshot(*inputs))

    for rewrite in rewrites.INFERENCE:
        rewrite(program)
    fast = Optimized(program).to(device, dtype)

    with examples.comparable():
        error = max(
            map(examples.relative_error, examples.results(fast(*inputs)), expected)
        )
    if not error <= _TOLERANCE.get(dtype, 1e-4):
        raise UsageError(
            f"the optimised model is off by {error:.2g}, so this model is not the net that its spec describes"
        )
    if device.type == "cuda":
        fast.captured = CapturedGraph(fast.program, inputs)
    return fast
