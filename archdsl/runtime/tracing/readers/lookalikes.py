"""Recognise a norm or an activation that a model writes by hand, from what its module computes.

So no way of spelling one needs a rule of its own.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from archdsl.graph import Node, Value
from archdsl.layers import Layer, Layout, Tensor, activation
from archdsl.layers.normalisation import LN, RMSNorm
from archdsl.runtime.modules import module_for
from archdsl.runtime.tracing.operands import Samples, features_last, operand, view_of
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.trace import is_from_torch
from archdsl.runtime.tracing.views import View

# Small inputs show an epsilon, and large ones a clamp.
_SCALES = (1e-6, 1e-4, 1e-2, 1.0, 5.0, 1e3)
_USUAL_EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)
_ACTIVATIONS: tuple[tuple[type[Layer], dict[str, Any]], ...] = (
    (activation.GELU, {}),
    (activation.GELU, {"approx": "tanh"}),
    (activation.SiLU, {}),
    (activation.Mish, {}),
    (activation.Hardswish, {}),
    (activation.Hardsigmoid, {}),
)

Lookalike = tuple[type[Layer], dict[str, Any], list[str], Layout | None]
"""A layer, its arguments, the module's names for its weight and bias, and where it reads the features."""


def read_lookalike(r: Recording, module: nn.Module, input: torch.Tensor) -> View | None:
    own = dict(module.named_parameters())
    features = {each.numel() for each in own.values()}
    if (
        is_from_torch(module)
        or any(module.children())
        or next(module.buffers(), None) is not None
        or len(own) > 2
        or len(features) > 1
        or not (input.is_floating_point() and input.dim() > 1)
        or not all(each.requires_grad for each in own.values())
    ):
        return None
    settings = {k: v for k, v in vars(module).items() if not k.startswith("_")}
    key = (
        type(module),
        repr(settings),
        input.dim(),
        *(each.shape for each in own.values()),
    )
    if key not in r.lookalikes:
        r.lookalikes[key] = _lookalike(module, own, input)
    if not (found := r.lookalikes[key]):
        return None
    kind, arguments, names, layout = found
    weights = {
        role: own[name].flatten() for role, name in zip(("weight", "bias"), names)
    }
    if layout is Layout.FIRST:
        samples = Samples.of(r, input)
        if samples.each:
            return None
        x, batch = samples.x, view_of(r, input).batch
        x = x if x.tensor.layout is layout else r.read_as(x, layout)
    else:
        x, batch = (features_last if layout else operand)(r, input)
    return r.view(r.weighted(r.apply(kind, [x], **arguments), **weights), batch)


def _candidates(module: nn.Module, names: list[str]) -> Iterator[Lookalike]:
    if not names:
        yield from ((kind, arguments, [], None) for kind, arguments in _ACTIVATIONS)
    given = [
        each for each in vars(module).values() if type(each) is float and 0 < each < 0.1
    ]
    for eps in given or _USUAL_EPSILONS:
        for layout in (Layout.LAST, Layout.FIRST):
            options = {"eps": eps, "affine": bool(names)}
            for order in (names, names[::-1]):
                yield LN, options | {"bias": len(names) != 1}, order, layout
            if len(names) < 2:
                yield RMSNorm, options, names, layout
            if len(names) == 1:
                yield RMSNorm, options | {"offset": 1}, names, layout


def _lookalike(
    module: nn.Module, own: dict[str, Any], input: torch.Tensor
) -> Lookalike | None:
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(each.shape, generator=generator) for name, each in own.items()
    }
    answers = {}
    for features, dim in ((Layout.LAST, -1), (Layout.FIRST, 1)):
        shape = [len(_SCALES), *[3] * (input.dim() - 1)]
        shape[dim] = input.size(dim)
        scales = torch.tensor(_SCALES).view(-1, *[1] * (input.dim() - 1))
        x = torch.randn(shape, generator=generator) * scales
        # It is the model's own code, on a shape that it may not take.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            answers[features] = x, _behaviour(module, weights, x)
    for kind, arguments, names, layout in _candidates(module, list(own)):
        if (answer := answers.get(layout or Layout.LAST)) is None:
            continue
        x, expected = answer
        tensor = Tensor(()).reshaped(x.shape[1:], layout or Layout.LAST)
        state = {
            role: weights[name].flatten()
            for role, name in zip(("weight", "bias"), names)
        }
        if any(len(each) != tensor.features for each in state.values()):
            continue
        layer = module_for(Node(kind(**arguments), [Value(tensor)]), state)
        if all(map(_is_close, _behaviour(layer, {}, x), expected)):
            return kind, arguments, names, layout
    return None


def _behaviour(
    module: nn.Module, weights: dict[str, Any], x: torch.Tensor
) -> list[torch.Tensor]:
    """A module's values on `x`, and its gradient in one direction."""
    # The importer drops what a backward pass needs, and here there is one.
    keeping = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    with torch.enable_grad(), keeping:
        x = x.clone().requires_grad_()
        y = torch.func.functional_call(module, weights, x.clone())
        direction = torch.arange(y.numel()).view(y.shape).cos()
        return [y.detach(), *torch.autograd.grad(y, x, direction)]


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    error, size = (
        each.flatten(1).abs().amax(1) for each in (found - expected, expected)
    )
    return bool((error <= 2e-5 * size).all())
