"""Build the recovered spec, give it the model's weights, and compare what the two compute."""

import copy

import torch
from torch import nn

from archdsl.analysis.report import Report
from archdsl.importing.trace import ImportRefused, Op
from archdsl.runtime import examples
from archdsl.runtime.building import build

_TOLERANCE = 1e-3
_LOUD = 1e4


def stand_in(model: nn.Module) -> nn.Module:
    """A copy in float32 on the CPU, for inference, in which no zero or one in the weights can hide a layer.

    It shares the model's large matrices where it can.
    """
    usable = [
        each
        for each in model.parameters()
        if each.dim() > 1 and each.is_cpu and each.dtype is torch.float32 and each.any()
    ]
    twin = copy.deepcopy(model, {id(each): each for each in usable})
    if any(each.is_meta for each in twin.parameters()):
        raise ImportRefused(
            "a model on the meta device has no weights to prove a spec with"
        )
    shared, generator = {id(each) for each in usable}, torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in twin.to("cpu", torch.float32).parameters():
            if id(parameter) not in shared:
                parameter.add_(
                    torch.randn(parameter.shape, generator=generator), alpha=0.05
                )
    return twin.eval()


def steady(norm: nn.Module, x: torch.Tensor) -> None:
    """Untrained statistics let values grow at each block of a deep net, until they overflow."""
    variance = getattr(norm, "running_var", None)
    if variance is not None and (power := x.square().mean()) > _LOUD * variance.mean():
        variance.mul_(power / variance.mean())


def prove(
    report: Report,
    ops: list[Op],
    inputs: tuple[torch.Tensor, ...],
    expected: list[torch.Tensor],
) -> None:
    """`ops` are the model's operations with weights, in the spec's order."""
    nodes = [
        node
        for node in report.layers
        if (node.weights or node.buffers) and node.name == node.module
    ]
    has_constants = any(node.kind == "Affine" for node in report.layers)
    model = build(report, "cpu" if has_constants else "meta", None).eval()
    state = {
        name: torch.zeros(shape, dtype=torch.long)
        for name, shape in report.flat.state_shapes.items()
        if not shape
    }
    state |= {
        f"{node.module}.{name}": tensor.detach()
        for node, op in zip(nodes, ops)
        for name, tensor in op.weights.items()
    }
    try:
        model.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise ImportRefused(
            f"the recovered spec does not have the model's weights: {error}"
        ) from None

    # A deep net with random weights forgets its input, so every layer is compared, not only the last.
    seen: dict[nn.Module, torch.Tensor | None] = {}

    def note(module: nn.Module, _: object, output: torch.Tensor) -> None:
        seen.setdefault(module, examples.fingerprint(output))

    layers = [model.get_submodule(node.module) for node in nodes]
    for layer in layers:
        layer.register_forward_hook(note)
    with examples.comparable():
        found = examples.results(model(*inputs))
    for layer, op in zip(layers, ops):
        path = ".".join(frame.name for frame in op.frames)
        if op.seen is not None and not op.seen.isfinite().all():
            raise ImportRefused(
                f"the model's values overflow at {path}, so no spec can be proved against it"
            )
        if not examples.distance(seen[layer], op.seen) <= _TOLERANCE:
            raise ImportRefused(
                f"the recovered spec computes something else than the model, first at {path}"
            )
    if not max(map(examples.relative_error, found, expected)) <= _TOLERANCE:
        raise ImportRefused("the recovered spec gives other outputs than the model")
