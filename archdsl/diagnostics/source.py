"""The text of a spec, and ranges within it."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

_LINE_BREAK = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Source:
    """A spec exactly as it was saved, so that edits keep its line ends and its BOM."""

    name: str
    text: str = field(repr=False)
    path: Path | None = None

    @cached_property
    def _line_starts(self) -> list[int]:
        first = int(self.text.startswith("\ufeff"))
        return [first, *(match.end() for match in _LINE_BREAK.finditer(self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of a character, both counted from 1."""
        line = max(bisect_right(self._line_starts, offset), 1)
        return line, max(offset - self._line_starts[line - 1], 0) + 1

    def line_start(self, number: int) -> int:
        return self._line_starts[number - 1]

    def line(self, number: int) -> str:
        starts = self._line_starts
        end = starts[number] if number < len(starts) else None
        return self.text[starts[number - 1] : end].rstrip("\r\n")


class Span(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def brief(self) -> str:
        """The text on one line, short enough to quote in a message."""
        text = " ".join(self.text.split())
        return text if len(text) <= 48 else f"{text[:47]}…"

    @property
    def line(self) -> int:
        return self.source.position(self.start)[0]

    def to(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end)

    def holds(self, other: "Span") -> bool:
        inside = self.start <= other.start and other.end <= self.end
        return inside and self.source is other.source


NOWHERE = Span(Source("", ""), 0, 0)
"""The place of what no spec has written."""
