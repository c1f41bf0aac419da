"""Other inputs to try a model on, and the sizes to which its spec must be held."""

from collections.abc import Callable, Iterator
from itertools import islice
from math import ceil, floor, inf

import torch
from torch import nn

from archdsl.graph import Graph, Node, Value
from archdsl.importing.observing import Observation
from archdsl.layers import Tensor
from archdsl.layers.lowering import compact
from archdsl.layers.resize import Within
from archdsl.runtime import examples
from archdsl.runtime.tracing import BATCH, Trace

_ENOUGH = 2
_RESIZINGS: tuple[Callable[[int, bool], int], ...] = (
    # These stay odd through five halvings: the first if they round up, the second if down.
    # If the given size is odd itself, the first stays even instead.
    lambda n, is_last: n - n % 32 + 33 - n % 2,
    lambda n, is_last: n - n % 32 + 31 if is_last else n,
    # For models that take only multiples, only shorter sequences, or few sizes.
    lambda n, is_last: 2 * n if is_last else n,
    lambda n, is_last: 2 * n,
    lambda n, is_last: max(n - 1, 1),
    lambda n, is_last: n + 1,
)


def at_other_sizes(
    model: nn.Module, given: Graph, device: torch.device
) -> list[Observation]:
    """Runs at the first few other sizes that the model takes."""
    found: list[Observation] = []
    for graph in _resized(given):
        # One sample costs least, but a model that squeezes may need two.
        runs = (_run(model, graph, batch, device) for batch in (1, BATCH))
        found += islice(filter(None, runs), 1)
        if len(found) == _ENOUGH:
            break
    return found


def _run(
    model: nn.Module, graph: Graph, batch: int, device: torch.device
) -> Observation | None:
    try:
        run = Observation(
            model, examples.example_inputs(graph, batch, device, torch.float32)
        )
    except Exception:  # noqa: BLE001
        return None
    # view(-1, …) with fixed sizes makes more samples of a larger input, instead of failing.
    return run if any(y.shape[:1] == (batch,) for y in run.outputs.values()) else None


def _resized(given: Graph) -> Iterator[Graph]:
    def resized(x: Tensor, resize: Callable[[int, bool], int]) -> Tensor:
        return x.resized(
            spatial=(resize(n, at == x.rank) for at, n in enumerate(x.spatial, 1))
        )

    tensors = tuple(each.tensor for each in given.inputs)
    choices = (tuple(resized(x, resize) for x in tensors) for resize in _RESIZINGS)
    for each in dict.fromkeys(choices):
        if each != tensors:
            yield Graph(map(Value, each))


def hold_to_sizes(trace: Trace, only_its_own: bool) -> None:
    """Let the spec refuse the sizes at which the model may take another way than the traced one."""
    low = max((guard.low / guard.size for guard in trace.guards), default=0)
    high = min((guard.high / guard.size for guard in trace.guards), default=inf)
    if only_its_own:
        low = high = 1
    for x in trace.graph.inputs:
        least = tuple(max(ceil(n * low - 1e-9), 1) for n in x.tensor.spatial)
        most = (
            None
            if high == inf
            else tuple(floor(n * high + 1e-9) for n in x.tensor.spatial)
        )
        if least and (most or max(least) > 2):
            arguments = {"low": compact(least), "high": most and compact(most)}
            node = trace.graph.prepend(Node(Within(**arguments), [x]))
            trace.arguments[node], trace.dims[node.output] = arguments, trace.dims[x]
