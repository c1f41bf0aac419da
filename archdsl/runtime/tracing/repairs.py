"""Where a model's sizes do not fit, make up a result, so that the rest can be read and checked."""

from collections.abc import Callable
from typing import Any

import torch

from archdsl.graph import Node
from archdsl.layers import Tensor
from archdsl.layers.rearrange import Flatten
from archdsl.runtime.tracing.recording import Recording


def result(
    r: Recording, node: Node, func: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    x, source, arguments = node.x, node.inputs[0].producer, vars(node.layer)
    if source and source.kind == "ShapeClaim":
        return func(torch.zeros(r.batch, *x.shape), *args[1:], **kwargs)
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        if node.kind == "Concat":
            x = x.resized(sum(each.tensor.features for each in node.inputs))
        elif "k" in arguments:
            x = x.resized(arguments.get("out"), [1] * x.rank)
        elif len(node.inputs) == 1:
            raise
    r.trace.is_broken = True
    return torch.zeros(r.batch, *x.shape)


def wrong_flatten(
    r: Recording, name: str, x: torch.Tensor, sizes: list[Any]
) -> torch.Tensor | None:
    """The result of `x.view(-1, 400)` where a sample does not have 400 values."""
    if not r.repairs or name not in ("view", "reshape"):
        return None
    if len(sizes) == 1 and isinstance(sizes[0], list | tuple):
        sizes = list(sizes[0])
    fitting = -1, x[0].numel(), x.size(-1)
    if len(sizes) != 2 or sizes[0] not in (-1, r.batch) or sizes[1] in fitting:
        return None
    flat = r.add(Node(Flatten(), [r.settled(x)]), Tensor((x[0].numel(),)))
    made_up = torch.zeros(r.batch, sizes[1])
    r.traced[made_up] = r.claiming(flat, sizes[1])
    return made_up
