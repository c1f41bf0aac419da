"""Inputs for a model that are right in shape and kind, and comparing what comes out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import inf, isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.graph import Graph, Node, Value
from archdsl.layers import DType
from archdsl.layers.embedding import Embed
from archdsl.layers.functions.axes import Gather, OneHot
from archdsl.layers.functions.indexing import Index
from archdsl.layers.rearrange import Movement
from archdsl.runtime import precision


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    first = next(
        (
            each
            for each in (*model.parameters(), *model.buffers())
            if each.is_floating_point()
        ),
        torch.empty(0),
    )
    return first.device, first.dtype


def example_inputs(
    graph: Graph, batch: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """The same at every call, and drawn without touching the global random state."""
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for source in graph.inputs:
        shape = (batch, *source.tensor.shape)
        if source.tensor.dtype is DType.INTEGER:
            inputs.append(
                torch.randint(
                    ids_taken(graph, source), shape, generator=generator, device="cpu"
                ).to(device)
            )
        else:
            inputs.append(
                torch.randn(shape, generator=generator, device="cpu").to(device, dtype)
            )
    return tuple(inputs)


def keeps_ids(node: Node) -> bool:
    """Whether it only rearranges its input."""
    return isinstance(node.layer, Movement) or node.kind == "read_as"


def ids_taken(graph: Graph, source: Value, default: int = 2) -> int:
    """How many ids, from 0, all that look something up by an input can take; or else `default`."""
    values, vocabs, bounds = [source], [], []
    for value in values:
        for node in graph.users(value):
            if keeps_ids(node):
                values.append(node.output)
            elif isinstance(node.layer, Embed):
                vocabs.append(node.layer.vocab)
            elif isinstance(node.layer, OneHot):
                bounds.append(node.layer.n)
            elif isinstance(node.layer, Index | Gather) and value in node.inputs[1:]:
                bounds += node.x.shape
    return min([min(vocabs, default=default), *bounds])


def name_of(func: Any) -> str:
    """The name of the function or property that a function mode is handed."""
    return getattr(
        func.__self__ if func.__name__ == "__get__" else func, "__name__", ""
    )


class SteadyNoise(TorchFunctionMode):
    """Makes `Noise` layers give the same values at every call."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (torch.ones_like if func is torch.randn_like else func)(
            *args, **(kwargs or {})
        )


@contextmanager
def comparable() -> Iterator[None]:
    """Run models so that equal ones give equal results: without noise, and at full precision."""
    with torch.no_grad(), SteadyNoise(), precision.full():
        yield


def results(output: Any) -> list[Tensor]:
    """The tensors in a model's output, in order."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in results(item)]
    return results(list(output.values())) if isinstance(output, Mapping) else []


def named_results(output: Any) -> dict[str, Tensor]:
    """The tensors in a model's output by the model's names for them, or else as out1, out2 and so on."""
    named = output._asdict() if hasattr(output, "_asdict") else output
    tensors = results(output)
    if len(tensors) == 1:
        return {"": tensors[0]}
    if isinstance(named, Mapping) and len(named) == len(tensors):
        return dict(zip(map(str, named), tensors))
    return {f"out{number}": each for number, each in enumerate(tensors, 1)}


def storage_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    storage = tensor.untyped_storage()
    return id(storage) if tensor.is_meta else storage.data_ptr()


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest expected value."""
    if found.shape != expected.shape or not torch.equal(
        found.isfinite(), expected.isfinite()
    ):
        return float("inf")
    found, expected = (
        tensor.detach().cpu().double().nan_to_num(0, 0, 0)
        for tensor in (found, expected)
    )
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


class Fingerprint(NamedTuple):
    """A summary of a tensor that neither its layout nor padding with zeros changes."""

    total: float
    absolute_total: float
    peak: float
    norm: float

    @classmethod
    def of(cls, x: Tensor) -> "Fingerprint":
        values = x.detach().float()
        sizes = values.abs() if values.numel() else values.new_zeros(1)
        parts = values.sum(), sizes.sum(), sizes.max(), sizes.square_().sum().sqrt()
        return cls(*torch.stack(parts).tolist())

    @property
    def is_finite(self) -> bool:
        return all(map(isfinite, self))

    def distance(self, other: "Fingerprint") -> float:
        """The largest relative difference; infinite if either tensor has overflowed."""
        if not (self.is_finite and other.is_finite):
            return inf
        # Values cancel in the total, so it is measured against the absolute one.
        scales = [a + b + 1e-30 for a, b in zip(self, other)]
        scales[0] = scales[1]
        return max(abs(a - b) / scale for a, b, scale in zip(self, other, scales))
