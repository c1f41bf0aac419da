"""Where a model turns autograd off, see that its gradients are still those of its spec.

An `autograd.Function` and a reentrant checkpoint both run their operations that way.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.importing.errors import refusal
from archdsl.runtime import examples, precision
from archdsl.runtime.tracing.readers.modules import DROP_PATHS

_TOLERANCE = 1e-2
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


def prove_gradients(
    model: nn.Module,
    built: nn.Module,
    state: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    place: str,
) -> None:
    """Shows that the spec and the model have the same gradients.

    `state` has the model's tensors by their names in `built`. `place` is the line to blame.
    """
    owners = {examples.storage_of(each): each for each in model.parameters()}
    # With views of the model's own parameters, both backward passes end in the same `grad`.
    views = {
        name: owner.as_strided(each.shape, each.stride(), each.storage_offset())
        for name, each in state.items()
        if (owner := owners.get(examples.storage_of(each))) is not None
    }

    def spec(*xs: Tensor) -> Any:
        return torch.func.functional_call(built, views, xs, tie_weights=False)

    for module in model.modules():
        # A model may turn autograd off in training alone. Only chance and statistics are held still.
        is_random = isinstance(module, nn.Dropout | nn.MultiheadAttention | nn.RNNBase)
        is_random |= type(module).__name__ in DROP_PATHS
        module.training = not (is_random or hasattr(module, "running_var"))
    count = len(examples.results(spec(*inputs)))
    pairs = zip(*(_gradients(run, model, inputs, count) for run in (model, spec)))
    if not all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs):
        raise refusal(
            "this runs under no_grad or in an autograd.Function, and gives other gradients than a spec would",
            place,
            "Import it as ordinary operations, and freeze weights in the loaded model.",
        )


def _gradients(
    run: Callable[..., Any], model: nn.Module, inputs: Sequence[Tensor], count: int
) -> list[Tensor]:
    """The gradients of the first `count` outputs: one vector for each input, and one for each layer."""
    model.zero_grad()
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    generator = torch.Generator().manual_seed(0)
    with _WithoutDropout(), examples.SteadyNoise(), precision.full():
        outputs = examples.results(run(*(x.clone() for x in leaves)))[:count]
    terms = [(y * torch.randn(y.shape, generator=generator)).sum() for y in outputs]
    if (loss := torch.stack(terms).sum()).requires_grad:
        # A reentrant checkpoint runs its part again, and supports no `autograd.grad`.
        loss.backward()
    # A layer's tensors count as one, since the gradient of a bias before a norm is mere rounding.
    by_layer: dict[str, list[Tensor]] = defaultdict(list)
    for name, x in [*enumerate(leaves), *model.named_parameters()]:
        gradient = torch.zeros_like(x) if x.grad is None else x.grad
        by_layer[str(name).rsplit(".", 1)[0]].append(gradient.flatten().double())
    return [torch.cat(each) for each in by_layer.values()]


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_dropout = examples.name_of(func) in _DROPOUTS
        return args[0] if is_dropout else func(*args, **(kwargs or {}))
