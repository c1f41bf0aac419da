"""Inputs for a model that are right in shape and kind, and comparing what comes out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.graph import Graph
from archdsl.layers import DType
from archdsl.layers.embedding import Embed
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
            sizes = [
                node.layer.vocab
                for node in graph.nodes
                if isinstance(node.layer, Embed) and source in node.inputs
            ]
            inputs.append(
                torch.randint(
                    min(sizes, default=2), shape, generator=generator, device="cpu"
                ).to(device)
            )
        else:
            inputs.append(
                torch.randn(shape, generator=generator, device="cpu").to(device, dtype)
            )
    return tuple(inputs)


def name_of(func: Any) -> str:
    """That of a function which a mode is handed, or of the property that it gets."""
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
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in results(item)]
    return [output] if isinstance(output, Tensor) else []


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


def fingerprint(x: Any) -> Tensor | None:
    """A summary of a tensor that neither its layout nor padding with zeros changes."""
    if not isinstance(x, Tensor):
        return None
    values = x.detach().float()
    sizes = values.abs()
    total, mass = values.sum(), sizes.sum()
    parts = [
        (total + mass) / 2,
        (total - mass) / 2,
        sizes.max(),
        sizes.square_().sum().sqrt(),
    ]
    return torch.stack(parts).cpu()


def distance(first: Tensor | None, second: Tensor | None) -> float:
    """How far apart two fingerprints are, relatively."""
    if first is None or second is None:
        return float("inf")
    sums = first[0] - first[1] + second[0] - second[1]
    scales = torch.stack([sums, sums, *(first + second)[2:]])
    return float(((first - second).abs() / (scales + 1e-30)).max())
