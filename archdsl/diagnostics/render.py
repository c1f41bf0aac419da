"""A diagnostic as text for a terminal."""

import unicodedata
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from archdsl.diagnostics.source import Span

if TYPE_CHECKING:
    from archdsl.diagnostics.record import Diagnostic

Paint = Callable[[str, str], str]
"""Colours a text by its role: error, warning, frame, strong or good."""

_EXCERPT = 110


def plain(text: str, role: str) -> str:
    return text


def printable(text: str) -> str:
    """Make a user's text safe to show: no control character reaches the terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else " " if char.isspace() else "\ufffd"
        for char in text
    )


def width(text: str) -> int:
    """The number of terminal cells that a text takes."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)


def render(diagnostic: "Diagnostic", paint: Paint = plain) -> str:
    severity = diagnostic.severity
    marks = [(diagnostic.span, diagnostic.label, severity)]
    related = [(span, label, "frame") for span, label in diagnostic.related]
    home = diagnostic.span.source.name
    ordered = sorted(
        [*marks, *related],
        key=lambda mark: (
            mark[0].source.name != home,
            mark[0].source.name,
            mark[0].line,
        ),
    )
    gutter = " " * max(len(str(span.line)) for span, _, _ in ordered)

    lines = [
        paint(f"{severity}[{diagnostic.code}]", severity)
        + paint(f": {printable(diagnostic.message)}", "strong")
    ]
    for name, group in groupby(ordered, key=lambda mark: mark[0].source.name):
        in_file = list(group)
        anchor = diagnostic.span if name == home else in_file[0][0]
        line, column = anchor.source.position(anchor.start)
        lines.append(
            paint(f"{gutter}┌─ ", "frame") + printable(f"{name}:{line}:{column}")
        )
        lines.extend(_excerpts(in_file, gutter, paint))
    help = [f"help: {diagnostic.help}"] if diagnostic.help else []
    lines.extend(
        paint(f"{gutter}= ", "frame") + printable(note)
        for note in diagnostic.notes + help
    )
    return "\n".join(lines)


def _excerpts(
    marks: list[tuple[Span, str, str]], gutter: str, paint: Paint
) -> Iterator[str]:
    """Each line of the source, then its underlines. Those that do not touch share a row."""
    rows: dict[tuple[int, str], list[list[tuple[int, str, str]]]] = {}
    for span, label, role in sorted(marks, key=lambda mark: mark[0].start):
        number, column = span.source.position(span.start)
        text, start = _window(span.source.line(number), column - 1)
        length = max(width(text[start : start + span.end - span.start]), 1)
        underline = (
            f"{('─' if role == 'frame' else '^') * length} {printable(label)}".rstrip()
        )
        below, left = rows.setdefault((number, text), []), width(text[:start])
        row = next(
            (row for row in below if row[-1][0] + width(row[-1][1]) < left), None
        )
        if row is None:
            below.append(row := [])
        row.append((left, underline, role))

    for (number, text), below in rows.items():
        yield paint(f"{number:>{len(gutter)}}│ ", "frame") + text
        for row in below:
            ends = [0, *(left + width(underline) for left, underline, _ in row)]
            cells = (
                " " * (left - end) + paint(underline, role)
                for (left, underline, role), end in zip(row, ends)
            )
            yield paint(f"{gutter}│ ", "frame") + "".join(cells)


def _window(line: str, start: int) -> tuple[str, int]:
    """The part of a long line around `start`, and where `start` falls in it."""
    if start > _EXCERPT * 2 // 3 and len(line) > _EXCERPT:
        line, start = "…" + line[start - _EXCERPT // 3 :], _EXCERPT // 3 + 1
    return printable(line if len(line) <= _EXCERPT else line[:_EXCERPT] + "…"), start
