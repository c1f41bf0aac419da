"""A report as HTML, for Jupyter."""

from archdsl.analysis.report import Report
from archdsl.analysis.table import cells_of, summary
from archdsl.diagnostics import UsageError
from archdsl.drawing import picture
from archdsl.templating import template


def as_html(report: Report) -> str:
    try:
        svg = picture(report).svg() if report.circuit else ""
    except UsageError:
        svg = ""
    rows, notes = (
        (cells_of(report), list(summary(report))) if report.complete else ([], [])
    )
    return template("report.html.jinja").render(
        report=report, rows=rows, notes=notes, svg=svg
    )
