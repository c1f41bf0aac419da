"""A net's table as text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from archdsl import limits
from archdsl.analysis.expectations import trace_text
from archdsl.analysis.formats import Format, Table
from archdsl.analysis.memory import Load
from archdsl.analysis.outline import shortened, sizes_text
from archdsl.analysis.receptive import receptive_fields
from archdsl.analysis.rows import Row, rows
from archdsl.diagnostics.render import Paint, plain, printable, width
from archdsl.diagnostics.words import in_bytes, listed
from archdsl.layers.tensor import shape_text

if TYPE_CHECKING:
    from archdsl.analysis.report import Report

_MARKS = {"held": ("✓", "good"), "failed": ("✗", "error"), "skipped": ("-", "warning")}
_OPTIMIZERS = {
    "adam": "Adam",
    "adamw": "AdamW",
    "momentum": "SGD and momentum",
    "sgd": "SGD",
}
_DEEPEST_INDENT, _WIDEST_EQUATION = 12, 60


def table(
    report: "Report",
    verbose: bool = False,
    load: Load | None = None,
    paint: Paint = plain,
) -> str:
    """The table that `check` prints.

    `verbose` gives each layer a row and shows the arithmetic. `load` adds receptive fields and memory.
    """
    head, *lines, foot = aligned(cells_of(report, verbose, load), numeric_from=4)
    rule = paint("─" * max(map(width, [head, foot])), "frame")
    title = paint(printable(report.name), "strong")
    return "\n".join(
        [
            title,
            paint(head, "strong"),
            rule,
            *lines,
            rule,
            paint(foot, "strong"),
            "",
            *summary(report, load, paint),
        ]
    )


def pasted(
    report: "Report", format: Format, verbose: bool = False, load: Load | None = None
) -> str:
    return Table(cells_of(report, verbose, load), 4, has_total=True).written(format)


@limits.deep
def cells_of(
    report: "Report", verbose: bool = False, load: Load | None = None
) -> list[list[str]]:
    """The heading, the rows and the total."""
    assert report.circuit is not None
    heading = ["Name", "Layer", "Arguments", "Output", "Parameters", "MACs"]
    body = [
        [source.name, "", "", str(source.tensor), "", ""]
        for source in report.flat.inputs
    ]
    outputs = ", ".join(str(wire.tensor) for wire in report.circuit.outputs.values())
    total = ["Total", "", "", outputs, f"{report.params:,}", f"{report.macs:,}"]
    listed_rows = list(rows(report.flat, unfold=verbose))
    cells = [_cells(row) for row in listed_rows]
    if load:
        heading.append("Receptive field")
        fields = receptive_fields(report.flat)
        for row, line in zip(listed_rows, cells):
            field = None if row.params is None else fields.get(row.outputs[0])
            line.append(shape_text(field) if isinstance(field, tuple) else field or "")
    return [heading, *body, *cells, total]


def aligned(table: Iterable[Sequence[str]], numeric_from: int) -> list[str]:
    """Lines with their cells in columns, those from `numeric_from` on set to the right."""
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(width, column)) for column in zip_longest(*cells, fillvalue="")]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - width(cell))
        return gap + cell if column >= numeric_from else cell + gap

    return [
        "  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip()
        for row in cells
    ]


def _cells(row: Row) -> list[str]:
    params = f"{row.params:,}" if row.params else ""
    if row.arithmetic and row.arithmetic != str(row.params):
        params = f"{row.arithmetic} = {params or 0}"
    is_equation = row.kind == "Equation"
    return [
        "  " * min(row.depth, _DEEPEST_INDENT) + row.name,
        row.kind if row.times == 1 else f"{row.kind} ×{row.times}",
        shortened(row.arguments, _WIDEST_EQUATION) if is_equation else row.arguments,
        sizes_text([value.tensor for value in row.outputs]),
        params,
        f"{row.macs:,}" if row.macs else "",
    ]


def summary(
    report: "Report", load: Load | None = None, paint: Paint = plain
) -> Iterator[str]:
    published = report.target and report.target.published
    if published and published.left_out:
        yield f"This is {printable(published.spec.name)} without {published.left_out}."
    if report.sizes:
        yield f"Sizes: {trace_text(report.sizes)}"
    if report.active_params != report.params:
        counts = f"{report.active_params:,} of {report.params:,}"
        yield f"Active parameters: {counts}, with only the chosen experts"
    if buffers := report.flat.buffers:
        yield f"Buffers: {buffers:,} values, not counted as parameters"
    if load:
        yield from _memory(report, load)
    for text, status, _ in report.expectations:
        reason = (
            f" (skipped: {listed(report.overridden)} overridden)"
            if status == "skipped"
            else ""
        )
        yield f"{paint(*_MARKS[status])} {printable(text)}{reason}"


def _memory(report: "Report", load: Load) -> Iterator[str]:
    weights, activations, training = map(in_bytes, report.memory(*load))
    yield (
        f"Memory in {load.dtype} at batch {load.batch}, "
        "without kernels' workspaces or the allocator's overhead:"
    )
    step = f"a step with {_OPTIMIZERS[load.optimizer]} {training}"
    yield f"  weights {weights}; activations in inference {activations}; {step}"
    if cache := report.cache(load.batch, load.dtype):
        growth = (
            f"{in_bytes(cache.per_token)} for each token; " if cache.per_token else ""
        )
        total = f"{in_bytes(cache.at_length)} for the batch at {cache.length:,} tokens"
        yield f"  cache in generating: {growth}{total}"
