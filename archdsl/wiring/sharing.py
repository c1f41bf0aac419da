"""The checks on shared weights: `Reuse` and `tie`."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan
from archdsl.layers import Layout
from archdsl.layers.embedding import Embed, PosEmbed
from archdsl.layers.linear import Linear
from archdsl.layers.tensor import differ, shape_text
from archdsl.symbols import EarlierFault, ValueNeeded, known
from archdsl.wiring.circuit import (
    Binding,
    BlockStep,
    LayerStep,
    RepeatStep,
    ReuseStep,
    Step,
)


def tied(
    step: LayerStep, route: list[Step], binding: Binding, span: Span
) -> list[Step]:
    """The way from a `Linear` to the `Embed` whose weight it shares."""
    source = binding.step
    if Layout.UNKNOWN in (binding.wire.tensor.layout, step.x.layout):
        raise EarlierFault
    if not (
        isinstance(source, LayerStep)
        and isinstance(source.layer, Embed)
        and isinstance(step.layer, Linear)
    ):
        help = "tie=label takes an Embed labelled in this definition, or inside a block that it uses"
        raise Fault(
            "sharing", "only the weight of an Embed can be tied", span, help=help
        )
    embed, own = source.layer, (step.layer.out, step.x.features)
    if any(map(differ, own, (embed.vocab, embed.dim))):
        message = f"this weight is {own[0]}×{own[1]}, but the tied one is {embed.vocab}×{embed.dim}"
        raise Fault(
            "sharing",
            message,
            step.call.name,
            related=[(source.span, "the tied layer")],
        )
    return [*route, source]


def reusable(route: list[Step], binding: Binding, span: Span) -> tuple[plan.Part, Step]:
    if isinstance(binding.part, plan.Choice):
        raise ValueNeeded(
            binding.part.condition, reason="reuses layers that an `if` chooses"
        )
    if route or binding.part is None:
        help = "move Reuse into the definition that has the label"
        raise Fault(
            "sharing",
            f"`{span.brief}` labels no layers in this definition",
            span,
            help=help,
        )
    if binding.step is None:
        raise Fault("sharing", f"`{span.brief}` labels no layers to run again", span)
    return binding.part, binding.step


def check_same_weights(step: ReuseStep) -> None:
    first, second = step.original.inputs[0].tensor, step.twin.inputs[0].tensor
    if not known(first, second):
        return
    kinds = {
        (x.layout, x.rank, None if x.layout is Layout.IDS else x.features)
        for x in (first, second)
    }
    message = (
        f"layers built for {first.describe()} cannot be reused on {second.describe()}"
    )
    related = [(step.original.span, "first used here")]
    if len(kinds) > 1:
        raise Fault("sharing", message, step.span, related=related)
    if first == second:
        return
    for built, needed in zip_longest(_runs(step.original), _runs(step.twin)):
        if any(run and run.step.cost is None for run in (built, needed)):
            return
        if not (built and needed and built.step.layer.kind == needed.step.layer.kind):
            raise Fault("sharing", message, step.span, related=related)
        if difference := _difference(built, needed):
            is_positions = isinstance(built.step.layer, PosEmbed)
            raise Fault(
                "sharing",
                message,
                step.span,
                related=[*related, (built.step.span, difference)],
                help="give PosEmbed the longest length" if is_positions else None,
            )


class _Run(NamedTuple):
    """One run of a layer, and the `cin` of each block around it."""

    step: LayerStep
    widths: tuple[int, ...]


def _runs(step: Step, widths: tuple[int, ...] = ()) -> Iterator[_Run]:
    if isinstance(step, LayerStep):
        yield _Run(step, widths)
    inner = step.nested()
    if isinstance(step, BlockStep):
        x, inner = step.inputs[0].tensor, step.instance.steps
        widths += () if x.layout is Layout.IDS else (x.features,)
    for _ in range(step.times if isinstance(step, RepeatStep) else 1):
        for each in inner:
            yield from _runs(each, widths)


def _difference(built: _Run, needed: _Run) -> str | None:
    """Why the module of one run cannot serve another."""
    steps = built.step, needed.step
    has, needs = (
        each.ask(each.layer.weights) | each.ask(each.layer.buffers) for each in steps
    )
    for name in has:
        if name in needs and has[name] != needs[name]:
            return f"its {name} is {shape_text(has[name])}, but would have to be {shape_text(needs[name])}"
    first, second = (each.ask(each.layer.module) for each in steps)
    # `cin` is fixed when a block is built, even for a layer that has no module.
    follows_cin = built.widths != needed.widths and steps[0].layer != steps[1].layer
    if (
        follows_cin
        or has != needs
        or (first and vars(first)) != (second and vars(second))
    ):
        return "this would have to be built differently"
    return None


def opened_and_reused(bindings: Iterable[Binding]) -> list[Fault]:
    return [
        Fault(
            "ambiguous",
            "this label is inside layers that run more than once",
            binding.opened,
            related=[(binding.reused, "they run again here")],
            help="label the parts one by one, and reuse each",
        )
        for binding in bindings
        if binding.opened and binding.reused
    ]
