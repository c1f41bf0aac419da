"""Build the recovered spec, give it the model's weights, and compare what the two compute."""

import copy
from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from archdsl.analysis.report import Report
from archdsl.diagnostics.words import listed
from archdsl.graph import Graph, Node, Region, Value
from archdsl.importing.comparing import readable
from archdsl.importing.errors import ImportRefused
from archdsl.runtime import examples
from archdsl.runtime.building import build
from archdsl.runtime.examples import Fingerprint
from archdsl.runtime.tracing import Trace, Tracer
from archdsl.runtime.tracing.trace import DROPOUTS

_TOLERANCE = 1e-3
_LOUD = 1e4


def stand_in(model: nn.Module) -> nn.Module:
    """A copy in float32 on the CPU, for inference, in which no zero or one in the weights can hide a layer.

    It shares the model's large matrices where it can.
    """
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ImportRefused(
            "the model has lazy layers without weights; run it once first"
        )
    usable = [
        each
        for each in model.parameters()
        if each.dim() > 1
        and each.is_cpu
        and each.dtype is torch.float32
        and not each.is_inference()
        and each.any()
    ]
    # New parameters on the same memory, so that the model's own code cannot freeze or replace the originals.
    aliases = {
        id(each): nn.Parameter(each.detach(), each.requires_grad) for each in usable
    }
    # The old weight_norm and pruning keep a computed weight, which cannot be copied as it is.
    computed = {
        id(each): each.detach()
        for module in model.modules()
        for each in vars(module).values()
        if isinstance(each, torch.Tensor) and not each.is_leaf
    }
    twin = copy.deepcopy(model, {**aliases, **computed})
    if any(each.is_meta for each in twin.parameters()):
        raise ImportRefused(
            "a model on the meta device has no weights to prove a spec with"
        )
    shared, generator = set(map(id, aliases.values())), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in twin.to("cpu", torch.float32).parameters():
            if id(parameter) not in shared:
                parameter.add_(
                    torch.randn(parameter.shape, generator=generator), alpha=0.05
                )
    twin.eval()
    return twin


class Reference(Tracer):
    """The model's run in inference, whose values the spec must reproduce."""

    def __init__(
        self, model: nn.Module, types: list[Value], inputs: Sequence[torch.Tensor]
    ) -> None:
        super().__init__(model, repairs=True)
        self.entered: set[nn.Module] = set()
        self.fingerprints: dict[Node, Fingerprint] = {}
        """Of the output of each node with weights."""
        try:
            with examples.comparable():
                readable(self, types, inputs)
        except ImportRefused:
            raise
        except (
            RuntimeError,
            TypeError,
            IndexError,
            AssertionError,
            ValueError,
        ) as error:
            shapes = listed(each.tensor for each in types)
            raise ImportRefused(
                f"the model fails on an input of {shapes}: {error}"
            ) from error
        self.outputs = examples.results(self.trace.returned)
        if not self.outputs:
            raise ImportRefused("the model returns no tensor")
        if len(self.outputs) != len(self.trace.graph.outputs):
            raise ImportRefused(
                "the language has no tensor that does not come from the input, "
                "such as a constant or an RNN's state, which the model's output needs"
            )

    def before(self, site: Node | Region | None, x: torch.Tensor) -> None:
        # Untrained statistics let values grow at each block of a deep net, until they overflow.
        if (module := self.recording.module) not in self.entered:
            self.entered.add(module)
            variance = getattr(module, "running_var", None)
            if (
                variance is not None
                and (power := x.square().mean()) > _LOUD * variance.mean()
            ):
                variance.mul_(power / variance.mean())

    def after(self, node: Node, result: torch.Tensor) -> None:
        if node in self.trace.weights:
            self.fingerprints[node] = Fingerprint.of(result)


def prove_dropout(spec: Graph, traced: Graph) -> None:
    """Dropout does not show in inference, so it is counted."""
    in_spec, in_model = (
        Counter((n.kind, vars(n.layer)["p"]) for n in graph if n.kind in DROPOUTS)
        for graph in (spec, traced)
    )
    if any(p for _, p in (in_spec - in_model) + (in_model - in_spec)):
        raise ImportRefused(
            "the recovered spec has other dropout than the model.\n"
            "Let a module that runs twice have the same dropout both times."
        )


def prove(
    report: Report,
    trace: Trace,
    in_order: list[Node],
    reference: Reference,
    inputs: tuple[torch.Tensor, ...],
) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """The built spec and its state. `in_order` has the traced nodes with weights, in the spec's order."""
    nodes = [
        node
        for node in report.layers
        if (node.weights or node.buffers) and node.is_first_run
    ]
    has_constants = any(node.kind == "Affine" for node in report.layers)
    model = build(report, "cpu" if has_constants else "meta", None).eval()
    state = {
        name: torch.zeros(shape, dtype=torch.long)
        for name, shape in report.flat.state_shapes.items()
        if not shape
    }
    state |= {
        node.key(name): tensor.detach()
        for node, traced in zip(nodes, in_order)
        for name, tensor in trace.weights[traced].items()
    }
    try:
        model.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise ImportRefused(
            f"the recovered spec does not have the model's weights: {error}"
        ) from None

    # A deep net with random weights forgets its input, so every layer is compared, not only the last.
    seen: dict[nn.Module, Fingerprint] = {}

    def note(module: nn.Module, _: object, output: torch.Tensor) -> None:
        seen.setdefault(module, Fingerprint.of(output))

    layers = [model.get_submodule(node.module) for node in nodes]
    for layer in layers:
        layer.register_forward_hook(note)
    with examples.comparable():
        found = examples.results(model(*inputs))
    for layer, traced in zip(layers, in_order):
        if not (expected := reference.fingerprints[traced]).is_finite:
            raise ImportRefused(
                f"the model's values overflow at {traced.module}, so no spec can be proved against it"
            )
        if expected.distance(seen[layer]) > _TOLERANCE:
            raise ImportRefused(
                f"the recovered spec computes something else than the model, first at {traced.module}"
            )
    if not max(map(examples.relative_error, found, reference.outputs)) <= _TOLERANCE:
        raise ImportRefused("the recovered spec gives other outputs than the model")
    return model, state
