"""Tables to paste into a README, a spreadsheet or a paper. Whatever a cell holds stays text."""

import io
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from archdsl.diagnostics.render import printable

Format = Literal["markdown", "csv", "latex"]

_COUNT = re.compile(r"\d{1,3}(,\d{3})*")
_IN_LATEX = str.maketrans(
    {
        **{each: f"\\{each}" for each in "#$%&_{}"},
        **{each: f"{{{each}}}" for each in "[]*"},
        **{each: f"${each}$" for each in "<>|"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        '"': "''",
        "×": r"$\times$",
        "→": r"$\rightarrow$",
        "…": r"\ldots{}",
        "–": "--",
        "−": "$-$",
        "·": r"$\cdot$",
    }
)


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]
    """The first is the heading. Two spaces at the start of a cell indent it by one level."""
    numeric_from: int
    has_total: bool = False

    def written(self, format: Format) -> str:
        width = len(self.rows[0])
        rows = [[*map(printable, row), *[""] * (width - len(row))] for row in self.rows]
        return {"markdown": _markdown, "csv": _csv, "latex": _latex}[format](
            self._replace(rows=rows)
        )

    def cells(self, escape: Callable[[str], str], indent: str) -> list[list[str]]:
        return [
            [
                indent * ((len(cell) - len(cell.lstrip())) // 2) + escape(cell.strip())
                for cell in row
            ]
            for row in self.rows
        ]

    def alignments(self, left: str, right: str) -> list[str]:
        return [left] * self.numeric_from + [right] * (
            len(self.rows[0]) - self.numeric_from
        )


def _markdown(table: Table) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word means nothing to Markdown.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    head, *body = table.cells(escape, "&emsp;")
    return "\n".join(
        f"| {' | '.join(row)} |"
        for row in (head, table.alignments("---", "--:"), *body)
    )


def _csv(table: Table) -> str:
    def escape(text: str) -> str:
        if _COUNT.fullmatch(text):
            return text.replace(",", "")
        # A spreadsheet would run a cell that starts like a formula.
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

    import csv

    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(table.cells(escape, ""))
    return file.getvalue().rstrip("\n")


def latex_text(text: str) -> str:
    return text.translate(_IN_LATEX)


def _latex(table: Table) -> str:
    head, *body = (
        f"  {' & '.join(row)} \\\\" for row in table.cells(latex_text, r"\quad ")
    )
    if table.has_total:
        body.insert(-1, r"  \hline")
    start = rf"\begin{{tabular}}{{{''.join(table.alignments('l', 'r'))}}}"
    return "\n".join(
        [start, r"  \hline", head, r"  \hline", *body, r"  \hline", r"\end{tabular}"]
    )
