"""The error that everything in this package raises."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import counted

if TYPE_CHECKING:
    from archdsl.runtime.tracing.trace import Gap, Trace

_MOST_PLACES = 3


class ImportRefused(UsageError):
    """The model has a mistake, or does something that the language cannot say."""


def refusal(what: str, place: str, cure: str) -> ImportRefused:
    return ImportRefused(f"{what}:\n{place}\n{cure}")


def explained(gaps: Sequence["Gap"]) -> list[str]:
    """A message for each trouble, with its first few places."""
    places: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for gap in gaps:
        # Without a line of the user's own, the place is the layer, which may be named already.
        is_said = gap.what.startswith(f"{gap.place.strip()} ")
        places[gap.what, gap.cure]["" if is_said else gap.place] = None
    messages = []
    for (what, cure), lines in places.items():
        shown, more = list(lines)[:_MOST_PLACES], len(lines) - _MOST_PLACES
        shown += [f"  and {counted(more, 'more place')}"] * (more > 0)
        headline = what + ":" * any(shown)
        messages.append("\n".join(filter(None, [headline, *shown, cure])))
    return messages


def refuse_obstacles(trace: "Trace", prefix: str = "") -> None:
    """What is wrong with the model comes before what the language lacks."""
    if gaps := trace.obstacles():
        raise ImportRefused(prefix + "\n\n".join(explained(gaps)))
