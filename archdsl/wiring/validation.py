"""Turn a layer call into a layer, or say which argument is wrong or missing."""

from collections import Counter
from typing import Any

from archdsl.diagnostics import Diagnostic, Fault, Span
from archdsl.diagnostics.words import listed
from archdsl.evaluate import plan, values
from archdsl.layers import Layer
from archdsl.layers.experts import MoE
from archdsl.layers.fields import BadArgument
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.layers.registry import Entry
from archdsl.memo import Memos
from archdsl.symbols import ValueNeeded, known


def missing_arguments(call: plan.LayerCall) -> list[str]:
    given = call.effective()
    fields = call.entry.layer.argument_fields
    return [
        name
        for name, field in fields.items()
        if name not in given and field.is_required
    ]


def validated(call: plan.LayerCall, memos: Memos) -> Layer:
    if (layer := memos.layers.get(call.final_key)) is not None:
        return layer
    given = call.effective()
    arguments = {
        name: True if name == "tie" and isinstance(value, plan.Ref) else value
        for name, (value, _, _) in given.items()
        if name not in call.entry.layer.named_inputs
    }
    try:
        return memos.layers.remember(call.final_key, call.entry.layer(**arguments))
    except BadArgument as bad:
        name, wanted = bad.name, bad.wanted
    if wanted is None:
        from archdsl.layers.reference import signature

        has_legend = not issubclass(call.entry.layer, TensorFunction | Rearrange | MoE)
        code = "missing-size" if has_legend else "call"
        written = signature(call.entry.layer)
        if name not in call.entry.layer.positional:
            written = f"{name}=… in {written}"
        help = None if has_legend else f"write {written}"
        raise Fault(code, f"{call.entry.name} needs `{name}`", call.name, help=help)
    if name not in given:
        raise Fault("value", f"{call.entry.name}: {wanted}", call.span)
    value, span, _ = given[name]
    if not known(value):
        raise ValueNeeded(value, reason="must be a constant", span=span)
    raise Fault(
        "value",
        f"`{name}` of {call.entry.name} must be {wanted}, not {values.describe(value)}",
        span,
        help=_advice(wanted, value),
        related=[] if call.span.holds(span) else [(call.name, "used here")],
    )


def _advice(wanted: str, value: Any) -> str | None:
    if wanted.startswith("a whole") and isinstance(value, float):
        return values.HOW_TO_ROUND
    if wanted.endswith("from 0 to 1") and values.is_number(value) and 1 < value <= 100:
        return f"for {value}% write {value / 100}"
    return None


def missing_sizes(calls: list[plan.LayerCall]) -> Diagnostic:
    """One error for all the layers of a definition that lack a size, with the clause to fill in."""
    uses = Counter((call.entry, tuple(missing_arguments(call))) for call in calls)
    entries = [
        _entry_to_fill(entry, names, count) for (entry, names), count in uses.items()
    ]
    spans: list[Span] = list(dict.fromkeys(call.name for call in calls))
    names = list(dict.fromkeys(call.entry.name for call in calls))
    if len(calls) == 1:
        needs = listed(f"`{name}`" for name in missing_arguments(calls[0]))
        message = f"{names[0]} needs {needs}, and sizes are never guessed"
    else:
        message = f"no size is given for {listed(names)}, and sizes are never guessed"
    return Diagnostic(
        "missing-size",
        message,
        spans[0],
        related=[(span, "") for span in spans[1:8]],
        help=f"give the sizes in the calls, or fill in this legend: where {', '.join(entries)}",
    )


def _entry_to_fill(entry: Entry, names: tuple[str, ...], count: int) -> str:
    leading = entry.layer.positional[: len(names)] == names
    call = (
        f"{entry.name}({', '.join(name if leading else f'{name}=…' for name in names)})"
    )
    if count == 1 or "out" not in names:
        return call
    return ", ".join([call] * count) if count <= 8 else f"{call}^{count}"
