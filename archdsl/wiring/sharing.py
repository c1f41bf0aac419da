"""The checks on shared weights: `Reuse` and `tie`."""

from collections.abc import Iterable

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan
from archdsl.layers import Layout
from archdsl.layers.embedding import Embed
from archdsl.layers.linear import Linear
from archdsl.layers.tensor import differ
from archdsl.symbols import EarlierFault, ValueNeeded, known
from archdsl.wiring.circuit import Binding, LayerStep, ReuseStep, Step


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
    alike = len({(x.layout, x.rank, x.features) for x in (first, second)}) == 1
    if not alike or (first != second and step.original.params != step.twin.params):
        message = f"layers built for {first.describe()} cannot be reused on {second.describe()}"
        raise Fault(
            "sharing",
            message,
            step.span,
            related=[(step.original.span, "first used here")],
        )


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
