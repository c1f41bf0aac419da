"""What each code means, for `explain` and for the manual."""

import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

_PREAMBLE = """# Errors and warnings

<!-- Written by `python -m archdsl.diagnostics.codes > docs/errors.md`. -->

One run reports every independent fault, each once. After a syntax error it stops.
`archdsl explain CODE` prints an entry of this page.

A fix in a `help` line has been run through the checker before it is offered.
[`check --fix`](commands.md#check) applies those that cannot change the meaning.

A warning does not change the exit status. To silence one, end its line with `# allow: CODE`.
On a line of its own, that comment covers the whole file."""


class Explanation(NamedTuple):
    about: str
    wrong: str
    cure: str
    right: str
    warning: bool = False
    command: str = "check"
    """The one that reports it."""


def all_codes() -> dict[str, Explanation]:
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: Explanation(**entry) for name, entry in entries.items()}


def manual_page() -> str:
    sections = [_PREAMBLE]
    for title, warning in [("Errors", False), ("Warnings", True)]:
        sections.append(f"## {title}")
        sections += [
            f"### {name}\n\n{code.about}\n\n```text\n{code.wrong}\n```\n\n"
            f"{code.cure}\n\n```arch\n{code.right}\n```"
            for name, code in sorted(all_codes().items())
            if code.warning == warning
        ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(manual_page().encode())
