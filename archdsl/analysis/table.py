"""A net's table as text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from archdsl import limits
from archdsl.analysis.expectations import trace_text
from archdsl.analysis.rows import Row, rows
from archdsl.diagnostics.render import Paint, plain, printable, width
from archdsl.diagnostics.words import listed

if TYPE_CHECKING:
    from archdsl.analysis.report import Report

_MARKS = {"held": ("✓", "good"), "failed": ("✗", "error"), "skipped": ("-", "warning")}
_DEEPEST_INDENT = 12


def table(report: "Report", verbose: bool = False, paint: Paint = plain) -> str:
    """With `verbose`, every layer has a row, with the arithmetic of its parameters."""
    assert report.circuit is not None
    heading = ["Name", "Layer", "Arguments", "Output", "Parameters", "MACs"]
    body = [
        [source.name, "", "", str(source.tensor), "", ""]
        for source in report.flat.inputs
    ]
    with limits.deep_stack():
        body += [_cells(row, verbose) for row in rows(report.circuit, unfold=verbose)]
    total = [
        "Total",
        "",
        "",
        ", ".join(str(wire.tensor) for wire in report.circuit.outputs.values()),
    ]
    total += [f"{report.params:,}", f"{report.macs:,}"]

    head, *lines, foot = aligned([heading, *body, total], numeric_from=4)
    rule = paint("─" * max(width(head), width(foot)), "frame")
    title = paint(printable(report.name), "strong")
    return "\n".join(
        [
            title,
            paint(head, "strong"),
            rule,
            *lines,
            rule,
            paint(foot, "strong"),
            *_summary(report, paint),
        ]
    )


def aligned(table: Iterable[Sequence[str]], numeric_from: int) -> list[str]:
    """Lines with their cells in columns, those from `numeric_from` on set to the right."""
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(width, column)) for column in zip(*cells)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - width(cell))
        return gap + cell if column >= numeric_from else cell + gap

    return [
        "  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip()
        for row in cells
    ]


def _cells(row: Row, verbose: bool) -> list[str]:
    params = f"{row.params:,}" if row.params else ""
    if verbose and row.arithmetic and row.arithmetic != str(row.params):
        params = f"{row.arithmetic} = {params or 0}"
    return [
        "  " * min(row.depth, _DEEPEST_INDENT) + row.name,
        row.kind if row.times == 1 else f"{row.kind} ×{row.times}",
        row.arguments,
        str(row.output),
        params,
        f"{row.macs:,}" if row.macs else "",
    ]


def _summary(report: "Report", paint: Paint) -> Iterator[str]:
    yield ""
    if report.sizes:
        yield f"Sizes: {trace_text(report.sizes)}"
    if buffers := report.flat.buffers:
        yield f"Buffers: {buffers:,} values, not counted as parameters"
    for text, status, _ in report.expectations:
        reason = (
            f" (skipped: {listed(report.overridden)} overridden)"
            if status == "skipped"
            else ""
        )
        yield f"{paint(*_MARKS[status])} {printable(text)}{reason}"
