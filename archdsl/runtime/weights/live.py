"""Take weights from a live module with other names, and prove the match by its outputs."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from archdsl.analysis.graph import Graph
from archdsl.runtime import examples
from archdsl.runtime.weights.fitting import is_named
from archdsl.runtime.weights.sources import WeightsError
from archdsl.runtime.weights.tracing import Attempt, Matcher, record

_TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01}


class Traced(NamedTuple):
    tensors: dict[str, Tensor]
    """By the model's names; what found no place there is under the source's."""
    error: float
    proven: bool


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def trace(
    model: nn.Module, graph: Graph, source: nn.Module, skip: Collection[str]
) -> Traced:
    """Neither module is changed."""
    device, dtype = examples.placement(source)
    tolerance = _TOLERANCE.get(dtype, 1e-4)
    inputs = examples.example_inputs(graph, 1, device, dtype)
    try:
        with _evaluating(source):
            units, expected = record(source, inputs)
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
        shapes = ", ".join(str(each.tensor) for each in graph.inputs)
        raise WeightsError(
            f"the source has other names, and to be matched must run on the net's input, {shapes}: {error}"
        ) from error

    scratch = copy.deepcopy(model).to(device, dtype).eval()
    left_out = {
        node.module
        for node in graph.nodes
        if node.weights and is_named(f"{node.module}.weight", skip)
    }
    kept = [unit for unit in units if not is_named(f"{unit.name}.weight", skip)]
    matcher = Matcher(scratch, kept, inputs, left_out, 10 * tolerance)

    def error_of(attempt: Attempt) -> float:
        # The source may return more than the model does, and in another order.
        return max(
            min(
                (examples.relative_error(found, each) for each in expected),
                default=float("inf"),
            )
            for found in attempt.outputs
        )

    def is_right(attempt: Attempt) -> bool:
        # Past a skipped layer the outputs cannot agree, so what came into each layer before it must.
        order = [node.module for node in graph.nodes]
        first_gap = min(map(order.index, left_out), default=None)
        if first_gap is None:
            return error_of(attempt) <= tolerance
        return not any(
            name == before or name.startswith(f"{before}.")
            for name, _ in attempt.misses
            for before in order[:first_gap]
        )

    attempt = matcher.search(is_right)
    spare = {
        f"{unit.name}.{role} (of the source)": tensor
        for unit in matcher.unused(attempt)
        for role, tensor in unit.tensors.items()
    }
    spare = {
        name: tensor
        for name, tensor in spare.items()
        if not any(map(tensor.is_set_to, attempt.tensors.values()))
    }
    return Traced(attempt.tensors | spare, error_of(attempt), is_right(attempt))
