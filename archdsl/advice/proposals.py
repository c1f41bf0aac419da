"""Edits that might cure a fault in a net's sizes. None is offered before it has been checked."""

from collections.abc import Iterator

from archdsl.analysis.graph import Place
from archdsl.diagnostics import Edit, Fix, Span
from archdsl.evaluate import plan
from archdsl.layers import Tensor
from archdsl.layers.rearrange import Id
from archdsl.symbols import known
from archdsl.wiring.circuit import Apply


def proposals(place: Place) -> Iterator[Fix]:
    step = place.step
    if (
        isinstance(step, Apply)
        and step.fork
        and known(*(wire.tensor for wire in step.inputs))
    ):
        yield from _projections(step)


def _projections(step: Apply) -> Iterator[Fix]:
    assert step.fork is not None
    merge, x = step.fork
    if len(merge.branches) != 2:
        return
    for skip, other in zip(merge.branches, reversed(step.inputs)):
        if not (layer := _projection(x.tensor, other.tensor)):
            continue
        if isinstance(skip, plan.Nothing) and skip.span == merge.call.name:
            end = merge.branches[0].span.end
            edit = Edit(Span(merge.span.source, end, end), f", shortcut={layer}")
            yield Fix(f"project the shortcut: Res(…, shortcut={layer})", (edit,))
        elif isinstance(skip, plan.LayerCall) and skip.entry.layer is Id:
            yield Fix(
                f"project the skip: write {layer} for Id", (Edit(skip.span, layer),)
            )


def _projection(x: Tensor, wanted: Tensor) -> str | None:
    if not (known(x) and (x.layout, x.rank) == (wanted.layout, wanted.rank)):
        return None
    if not x.is_map:
        return f"Linear({wanted.features})"
    strides = [-(-size // target) for size, target in zip(x.spatial, wanted.spatial)]
    stride = strides[0] if len(set(strides)) == 1 else strides
    return f"Conv({wanted.features}, 1{'' if stride == 1 else f', s={stride}'})"
