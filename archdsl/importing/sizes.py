"""Trace a model at other sizes and another batch, to see that its spec follows it there."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from archdsl.diagnostics.words import listed
from archdsl.importing.comparing import Diverged, Pairs, ShapeTracer, paired
from archdsl.importing.errors import ImportRefused, refusal
from archdsl.importing.size_rules import Rewrite, rewrites_for
from archdsl.importing.spelling import node_text
from archdsl.layers import Layout, Shape, Tensor
from archdsl.layers.tensor import shape_text
from archdsl.runtime import examples
from archdsl.runtime.tracing import BATCH, Trace

_OTHER_BATCH = BATCH + 1
_RESIZINGS: tuple[Callable[[int], int], ...] = (
    # These stay odd through five halvings: the first if they round up, the second if down.
    lambda n: n - n % 32 + 33,
    lambda n: n - n % 32 + 31,
    # For models that take only multiples, only shorter sequences, few sizes or one.
    lambda n: 2 * n,
    lambda n: max(n - 1, 1),
    lambda n: n + 1,
    lambda n: n,
)
_MAKE_UP_FOR_ROUNDING = ("Up", "Crop", "Pad")


Counterexample = tuple[list[torch.Tensor], ImportRefused]
"""Inputs on which the model does something else than its spec says, and what that is."""


def generalise(trace: Trace, inputs: Sequence[torch.Tensor]) -> list[Counterexample]:
    """Rewrite the trace to suit other sizes too. Returns the sizes that it could not suit."""
    enough = 2 if any(n.kind in _MAKE_UP_FOR_ROUNDING for n in trace.graph) else 1
    runs: list[Pairs] = []
    rewrites: list[Rewrite] = []
    differences = []
    for resized in _other_inputs(trace, inputs):
        try:
            if run := _run(trace, resized):
                rewrites = rewrites_for(trace, [*runs, run])
                runs.append(run)
        except ImportRefused as refused:
            differences.append((resized, refused))
        if len(runs) == enough:
            break
    for node, layer, like in rewrites:
        node.layer = layer
        if like:
            node.input_names = ("like",)
            trace.graph.set_inputs(node, [*node.inputs, like])
    return differences


def refuse_silent_differences(
    model: nn.Module, built: nn.Module, differences: list[Counterexample]
) -> None:
    """A spec may take fewer sizes than the model, since it then raises. It may not answer differently."""
    for inputs, refused in differences:
        if _takes(model, inputs) and _takes(built, inputs):
            shapes = listed(shape_text(tuple(x.shape[1:])) for x in inputs)
            raise ImportRefused(
                f"on a batch of {_OTHER_BATCH} inputs of {shapes}, {refused}"
            )


def _run(trace: Trace, inputs: list[torch.Tensor]) -> Pairs | None:
    """None if a layer was built for another size."""
    try:
        with torch.no_grad():
            other = ShapeTracer(trace.modules[None], repairs=True).rerun(trace, inputs)
        return None if other.is_broken else paired(trace, other)
    except ImportRefused:
        raise
    except Diverged as diverged:
        if diverged.node is None:
            raise ImportRefused("the model returns other outputs") from None
        what = f"the model runs other layers, at {node_text(diverged.node)}"
        raise refusal(
            what, diverged.place, "Let every size take the same way through the model."
        ) from None
    except Exception as error:
        # Most likely the model does not take these inputs, which a plain run will confirm.
        raise ImportRefused(f"the model cannot be recorded: {error!r}") from error


def _takes(model: nn.Module, inputs: list[torch.Tensor]) -> bool:
    try:
        with examples.comparable():
            outputs = examples.results(model(*(x.clone() for x in inputs)))
    except Exception:  # noqa: BLE001
        return False
    # view(-1, …) with fixed sizes makes more samples of a larger input, instead of failing.
    return all(each.shape[:1] == (_OTHER_BATCH,) for each in outputs)


def _other_inputs(
    trace: Trace, inputs: Sequence[torch.Tensor]
) -> Iterator[list[torch.Tensor]]:
    tensors = [value.tensor for value in trace.graph.inputs]
    choices = (
        tuple(_resized_shape(x, resize) for x in tensors) for resize in _RESIZINGS
    )
    for shapes in dict.fromkeys(choices):
        yield [x.new_zeros(_OTHER_BATCH, *shape) for x, shape in zip(inputs, shapes)]


def _resized_shape(x: Tensor, resize: Callable[[int], int]) -> Shape:
    if x.layout is Layout.IDS:
        return tuple(map(resize, x.shape))
    return x.resized(spatial=map(resize, x.spatial)).shape
