"""Everything that the command line prints goes through here."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterable
from typing import Any, Protocol

import click

from archdsl.analysis.table import aligned
from archdsl.diagnostics import Diagnostic
from archdsl.diagnostics.render import Paint, printable, render

_IN_ASCII = str.maketrans(
    {
        "→": "->",
        "×": "x",
        "…": "~",
        "─": "-",
        "┌": ",",
        "│": "|",
        "✓": "+",
        "✗": "!",
        "·": "*",
    }
)
_COLOURS = {"error": "red", "warning": "yellow", "frame": "blue", "good": "green"}


def survive_any_encoding() -> None:
    def in_ascii(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        text = error.object[error.start : error.end].translate(_IN_ASCII)
        return text.encode("ascii", "replace").decode(), error.end

    codecs.register_error("archdsl", in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="archdsl")


def paint(text: str, role: str) -> str:
    """Click removes the colour again where the output is not a terminal."""
    if os.environ.get("NO_COLOR"):
        return text
    return click.style(
        text, fg=_COLOURS.get(role), bold=role in ("error", "warning", "strong")
    )


def say(text: str, err: bool = False) -> None:
    click.echo(text, file=sys.stderr if err else sys.stdout)


class Answer(Protocol):
    def to_json(self) -> dict[str, Any]: ...

    def text(self, paint: Paint) -> str: ...


def say_answer(answer: Answer, as_json: bool) -> None:
    say(json.dumps(answer.to_json()) if as_json else answer.text(paint))


def say_table(rows: list[list[str]], numeric_from: int) -> None:
    heading, *lines = aligned(rows, numeric_from)
    say("\n".join([paint(heading, "strong"), *lines]))


def say_file(text: str) -> None:
    """The content of a file is UTF-8, whatever the console's encoding."""
    click.echo(text.encode(), nl=False)


def complain(message: str) -> None:
    say(
        f"{paint('error', 'error')}: "
        + "\n".join(map(printable, message.splitlines())),
        err=True,
    )


def show_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        say(render(diagnostic, paint) + "\n", err=True)
