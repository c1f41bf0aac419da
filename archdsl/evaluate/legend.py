"""The layer calls of a `where` clause, and handing them out to the uses of their layers."""

from collections.abc import Iterator
from dataclasses import replace

from archdsl.diagnostics import Fault, Span
from archdsl.diagnostics.words import counted
from archdsl.evaluate import plan, values
from archdsl.evaluate.functions import BUILT_INS
from archdsl.layers import registry
from archdsl.layers.registry import Entry
from archdsl.symbols import EarlierFault


def fill(legend: plan.Legend, entries: list[plan.Part], mentioned: set[str]) -> None:
    """Sort the entries of a clause. `mentioned` holds the built-ins that its definition names."""
    used = {registry.find(name) for name in mentioned - BUILT_INS.keys()}
    by_layer: dict[Entry, list[plan.LayerCall]] = {}
    for call in (call for entry in entries for call in layer_calls(entry, "where")):
        if call.entry not in used:
            raise _idle(call, used)
        by_layer.setdefault(call.entry, []).append(call)
    for layer, calls in by_layer.items():
        if len(calls) == 1 and calls[0] in entries:
            legend.shared[layer] = calls[0].arguments
            continue
        for call in calls:
            if layer.layer.positional and not call.arguments.keys() & set(
                layer.layer.positional
            ):
                message = f"this entry has no size, but {layer.name} has several, which go to one use each"
                help = f"for all uses in the file, write `default {call.span.brief}`"
                raise Fault("legend", message, call.span, help=help)
        legend.listed[layer] = calls


def layer_calls(part: plan.Part, keyword: str) -> Iterator[plan.LayerCall]:
    """The calls that an entry of `where` or `default` stands for."""
    match part:
        case plan.LayerCall():
            yield part
        case plan.Repeat():
            yield from list(layer_calls(part.part, keyword)) * int(part.count)
        case plan.Chain():
            for item in part.parts:
                yield from layer_calls(item, keyword)
        case plan.Nothing():
            pass
        case plan.Broken(fault=fault):
            raise fault or EarlierFault()
        case _:
            values.require_decided(part)
            help = (
                "give a block its arguments where it is used"
                if isinstance(part, plan.BlockCall)
                else None
            )
            message = f"`{part.span.brief}` is not a built-in layer, so it cannot stand in `{keyword}`"
            raise Fault("legend", message, part.span, help=help)


def _idle(call: plan.LayerCall, used: set[Entry | None]) -> Fault:
    sibling = call.entry._replace(relu=not call.entry.relu)
    help = "remove the entry; a `where` reaches only the layers written in its own definition"
    if sibling in used:
        help = f"in a legend {call.entry.name} and {sibling.name} are different layers: write {sibling.name}"
    message = f"the legend has an entry for {call.entry.name}, which this definition never uses"
    return Fault("legend", message, call.name, help=help)


def hand_out(legend: plan.Legend, body: plan.Part) -> plan.Part:
    """Give each use of a layer with several entries the next of them, unrolling repeats."""
    uses: dict[Entry, list[Span]] = {layer: [] for layer in legend.listed}

    def is_use(part: plan.Part) -> bool:
        return (
            isinstance(part, plan.LayerCall)
            and part.legend is legend
            and part.entry in uses
        )

    seen_sources: set[plan.Label] = set()

    def give(part: plan.Part) -> plan.Part:
        # A tensor with a name is computed once, so its layers count where it is first used.
        if isinstance(part, plan.Ref) and part.label not in seen_sources:
            seen_sources.add(part.label)
            part.label.source = part.label.source and give(part.label.source)
        if isinstance(part, plan.LayerCall) and is_use(part):
            entries, seen = legend.listed[part.entry], uses[part.entry]
            seen.append(part.name)
            entry = entries[min(len(seen), len(entries)) - 1]
            return replace(part, arguments=entry.arguments | part.arguments)
        if isinstance(part, plan.Repeat | plan.Choice | plan.Loop) and any(
            map(is_use, part.walk())
        ):
            values.require_decided(part)
            assert isinstance(part, plan.Repeat)
            part = plan.Chain(
                part.span, (part.part,) * int(part.count), listed=True, stem=part.stem
            )
        return part.rewritten(give)

    result = give(body)
    for layer, entries in legend.listed.items():
        if len(uses[layer]) != len(entries):
            broken = [part for part in body.walk() if isinstance(part, plan.Broken)]
            if broken:
                # A faulty item may hide uses, so the counts say nothing yet.
                return plan.Chain(body.span, tuple(broken))
            raise _miscounted(layer, entries, uses[layer])
    return result


def _miscounted(layer: Entry, entries: list[plan.LayerCall], uses: list[Span]) -> Fault:
    have = counted(len(entries), "entry", "entries")
    return Fault(
        "legend",
        f"{layer.name} is used {counted(len(uses), 'time')}, but the legend has {have} for it",
        entries[-1].span,
        label=f"entry {len(entries)}",
        related=[
            (span, f"used {counted(uses.count(span), 'time')}")
            for span in list(dict.fromkeys(uses))[:6]
        ],
        help=f"give one entry for each use, in order; {layer.name}(…)^2 counts as two",
    )
