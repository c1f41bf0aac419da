"""Edits that might cure a fault in a net's sizes, the smallest first. None is offered unchecked."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from archdsl.analysis.flattening import Place
from archdsl.diagnostics import Edit, Fix, Source, Span
from archdsl.diagnostics.words import listed
from archdsl.evaluate import plan
from archdsl.layers import Tensor
from archdsl.layers.base import spec_text
from archdsl.layers.convolution import Conv, ConvT
from archdsl.layers.linear import Linear
from archdsl.layers.lowering import compact
from archdsl.layers.pooling import Pool
from archdsl.layers.rearrange import WILDCARD, Id
from archdsl.layers.tensor import shape_text
from archdsl.symbols import known
from archdsl.syntax.typed import normalise
from archdsl.wiring.circuit import (
    BlockStep,
    FailedStep,
    LayerStep,
    Step,
    Wire,
    all_steps,
)

Windowed = Conv | ConvT | Pool
_SUSPECTS = 6


def proposals(place: Place) -> Iterator[list[Fix]]:
    """Groups of rival edits. Of each group, only the first that works is offered."""
    step = place.step
    if isinstance(step, LayerStep) and step.division:
        yield from _other_numbers(*step.division, step.span.source)
        return
    if not (step.inputs and known(*(wire.tensor for wire in step.inputs))):
        return
    for suspect in _suspects(place):
        yield [
            setting(suspect.call, name, value) for name, value in other_windows(suspect)
        ]
    yield list(_strides(place))
    if isinstance(step, LayerStep) and step.fork:
        yield list(_projections(step))
    if isinstance(step, LayerStep) and (step.fork or step.equation):
        yield from _other_widths(place, step)
    if (
        isinstance(step, FailedStep)
        and step.claim
        and step.problem
        and not step.problem.help
    ):
        yield [_corrected(step.claim, step.inputs[0].tensor)]


def branch_point(step: Step) -> Wire | None:
    """For a merge, the tensor that feeds its branches."""
    return step.fork[1] if isinstance(step, LayerStep) and step.fork else None


def _before(place: Place) -> list[Step]:
    """The steps that lead to the faulty one, nearest first; for a merge, only its branches."""
    steps = list(all_steps(place.instance.steps))
    makers: dict[Wire, Step] = {
        step.output: step for step in steps if isinstance(step, LayerStep | BlockStep)
    }
    fork = branch_point(place.step)
    found, wires = [], list(place.step.inputs)
    for wire in wires:
        if wire is not fork and (maker := makers.pop(wire, None)):
            found.append(maker)
            wires += maker.inputs
    return found


def _windows(steps: list[Step]) -> Iterator[LayerStep]:
    for step in steps:
        if (
            isinstance(step, LayerStep)
            and isinstance(step.layer, Windowed)
            and step.x.is_map
            and known(step.x)
        ):
            yield step
        elif isinstance(step, BlockStep):
            yield from _windows(list(all_steps(step.instance.steps))[::-1])


def _suspects(place: Place) -> Iterator[LayerStep]:
    seen: set[Span] = set()
    for step in islice(_windows([place.step, *_before(place)]), 4 * _SUSPECTS):
        if (written := last_argument(step.call)) not in seen and len(seen) < _SUSPECTS:
            seen.add(written)
            yield step


def _strides(place: Place) -> Iterator[Fix]:
    """A transposed convolution enlarges a map only if it has a stride, which is easily forgotten."""
    unstrided = [
        step
        for step in _suspects(place)
        if isinstance(step.layer, ConvT) and "s" not in step.call.effective()
    ]
    for steps in (
        (unstrided, *([each] for each in unstrided[::-1])) if unstrided else ()
    ):
        for more in ("", ", op=1", ", p=1", ", p=1, op=1"):
            ends = (last_argument(step.call) for step in steps)
            edits = tuple(
                Edit(Span(x.source, x.end, x.end), f", s=2{more}") for x in ends
            )
            calls = listed(step.call.span.brief for step in steps[::-1])
            yield Fix(f"use s=2{more} in {calls}", edits)


def other_windows(step: LayerStep) -> Iterator[tuple[str, Any]]:
    """Values of `op`, `ceil` and `p` that would change the size of a convolution's or pool's output."""
    layer = step.layer
    assert isinstance(layer, Windowed)
    window = layer.window(step.x)
    if not known(window.reach, window.stride) or window.padding is None:
        return
    if isinstance(layer, ConvT):
        for extra in range(min(max(window.stride), 8)):
            if extra != layer.op:
                yield "op", extra
    elif isinstance(layer, Pool):
        yield "ceil", not layer.ceil
    half = tuple(reach // 2 for reach in window.reach)
    nearby = [
        tuple(max(cells + change, 0) for cells in window.padding) for change in (1, -1)
    ]
    for padding in dict.fromkeys([half, *nearby, (0,) * len(half)]):
        if padding != window.padding and all(
            cells <= most for cells, most in zip(padding, half)
        ):
            yield "p", compact(padding)
    if isinstance(layer, Conv) and window.unstrided and not window.centred:
        yield "p", "same"


def last_argument(call: plan.LayerCall) -> Span:
    """Where a call's arguments end, at its use or in a legend; its name if it has none of its own."""
    spans = [given.span for given in call.arguments.values()]
    at_use = [span for span in spans if call.span.holds(span)]
    return max(at_use or spans or [call.span], key=lambda span: span.end)


def setting(call: plan.LayerCall, name: str, value: Any) -> Fix:
    """The edit that gives one argument of a call a value."""
    text = f"{name}={spec_text(value)}"
    last = last_argument(call)
    end = Span(last.source, last.end, last.end)
    if given := call.arguments.get(name):
        edit = Edit(given.span, text if given.named else spec_text(value))
    elif call.arguments:
        edit = Edit(end, f", {text}")
    else:
        edit = Edit(call.span, f"{call.name.text}({text})")
    written = (
        call.span.brief
        if call.span.holds(last)
        else f"the legend's {call.entry.name}({next(iter(call.arguments.values())).span.brief}, …)"
    )
    return Fix(f"use {text} in {written}", (edit,))


def _other_widths(place: Place, step: LayerStep) -> Iterator[list[Fix]]:
    """Make the last layer of one branch as wide as the other branch."""
    widths = {wire.tensor.features for wire in step.inputs}
    for maker in islice(_before(place), _SUSPECTS):
        if (
            len(widths) == 2
            and isinstance(maker, LayerStep)
            and isinstance(maker.layer, Conv | ConvT | Linear)
        ):
            given = maker.call.arguments.get("out")
            if given and given.span.text.isdigit() and maker.layer.out in widths:
                (width,) = widths - {maker.layer.out}
                description = f"give {maker.span.brief} {width} features"
                yield [Fix.replacing(given.span, str(width), description)]


def _projections(step: LayerStep) -> Iterator[Fix]:
    assert step.fork is not None
    merge, x = step.fork
    for skip, other in zip(merge.branches, reversed(step.inputs)):
        if len(merge.branches) != 2 or not (
            layer := _projection(x.tensor, other.tensor, step.layer.kind != "Concat")
        ):
            continue
        if isinstance(skip, plan.Nothing) and skip.span == merge.call.name:
            end = merge.branches[0].span.end
            for written in _general_forms(layer, merge.branches[0]):
                edit = Edit(Span(merge.span.source, end, end), f", shortcut={written}")
                yield Fix(f"project the shortcut: Res(…, shortcut={written})", (edit,))
        elif isinstance(skip, plan.LayerCall) and skip.entry.layer is Id:
            description = f"project the skip: write {layer} for Id"
            yield Fix.replacing(skip.span, layer, description)


def _general_forms(layer: str, body: plan.Part) -> Iterator[str]:
    """A projection in the body's own terms, which suits every use of a block; then in numbers."""
    calls = [
        part
        for part in body.walk()
        if isinstance(part, plan.LayerCall) and "out" in part.arguments
    ]
    if calls and layer.startswith("Conv"):
        out = calls[-1].arguments["out"].span.text.rpartition("out=")[2]
        strides = [
            call.arguments["s"].span.text.partition("=")[2].strip()
            for call in calls
            if "s" in call.arguments
        ]
        if strides and not (out + strides[0]).isdigit():
            yield f"Conv({out}, 1, s={strides[0]}) if {strides[0]} != 1 or cin != {out}"
        elif not out.isdigit():
            yield f"Conv({out}, 1) if cin != {out}"
    yield layer


def _projection(x: Tensor, wanted: Tensor, widen: bool) -> str | None:
    if not (widen and known(x) and (x.layout, x.rank) == (wanted.layout, wanted.rank)):
        return None
    if not x.is_map:
        return f"Linear({wanted.features})"
    stride = compact(
        tuple(-(-size // target) for size, target in zip(x.spatial, wanted.spatial))
    )
    return (
        f"Conv({wanted.features}, 1{'' if stride == 1 else f', s={spec_text(stride)}'})"
    )


def _corrected(claim: plan.Claim, x: Tensor) -> Fix:
    sizes = x.shape
    if len(claim.shape) == len(sizes):
        sizes = tuple(
            WILDCARD if claimed is WILDCARD else size
            for claimed, size in zip(claim.shape, sizes)
        )
    text = shape_text(sizes) if claim.crossed and len(sizes) > 1 else spec_text(sizes)
    description = f"if the layers are right, the shape is {text}"
    return Fix.replacing(claim.span, text, description)


def _other_numbers(size: int, divisor: int, source: Source) -> Iterator[list[Fix]]:
    """The nearest divisors in place of the divisor, and the nearest multiples in place of the size."""
    candidates = range(max(divisor - 1024, 1), divisor + 1024)
    divisors = sorted(
        (each for each in candidates if size % each == 0),
        key=lambda each: (abs(each - divisor), each),
    )
    below = size - size % divisor
    multiples = sorted(
        filter(None, [below, below + divisor]),
        key=lambda each: (abs(each - size), -each),
    )
    text = normalise(source.text)
    for old, choices in ((size, multiples), (divisor, divisors[:4])):
        places = [
            Span(source, *match.span())
            for match in re.finditer(rf"(?<![\d.A-Za-wyz_]){old}(?![\d._])", text)
        ]
        selections = [[span] for span in places[-_SUSPECTS:]] + [places] * (
            len(places) > 1
        )
        yield [
            Fix(
                _changed(old, new, spans), tuple(Edit(span, str(new)) for span in spans)
            )
            for new in choices
            for spans in selections
        ]


def _changed(old: int, new: int, spans: list[Span]) -> str:
    return f"write {new} for " + (
        f"each {old}" if spans[1:] else f"the {old} in line {spans[0].line}"
    )
