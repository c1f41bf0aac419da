"""Make edits to a spec's text, and find their places in the result."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import replace

from archdsl.diagnostics import Diagnostic, Edit, Source, Span

_ABOUT_CALLS = ("call", "input-size", "value")


class Revision:
    """A source with edits that do not overlap. It translates offsets between the two texts."""

    def __init__(self, original: Source, edits: Iterable[Edit]) -> None:
        self.original = original
        self.edits = sorted(edits, key=lambda edit: (edit.span.start, edit.span.end))
        self.places: dict[Edit, range] = {}
        """Where the text of each edit stands in `source`."""
        pieces: list[str] = []
        self._old_ends, self._new_ends = [0], [0]
        for edit in self.edits:
            kept = original.text[self._old_ends[-1] : edit.span.start]
            start = self._new_ends[-1] + len(kept)
            pieces += [kept, edit.text]
            self.places[edit] = range(start, start + len(edit.text))
            self._old_ends.append(edit.span.end)
            self._new_ends.append(self.places[edit].stop)
        pieces.append(original.text[self._old_ends[-1] :])
        self.source = replace(original, text="".join(pieces))

    def original_span(self, span: Span) -> Span:
        """Where a span of `source` came from."""

        def back(offset: int, edit: int) -> int:
            return offset - self._new_ends[edit] + self._old_ends[edit]

        # A deletion that touches the span is not part of it.
        start = back(span.start, bisect_right(self._new_ends, span.start) - 1)
        first = bisect_left(self._new_ends, span.end)
        ends_with_edit = self._new_ends[first : first + 1] == [span.end]
        end = back(span.end, first if ends_with_edit else first - 1)
        return Span(self.original, start, max(start, end))


def edited(source: Source, edits: Iterable[Edit]) -> Source:
    return Revision(source, edits).source


def faulted_range(error: Diagnostic) -> range:
    """The text that an error casts doubt on."""
    # A name comes just before its arguments, which a wrong name would not suit.
    return range(error.span.start - 2 * (error.code in _ABOUT_CALLS), error.span.end)
