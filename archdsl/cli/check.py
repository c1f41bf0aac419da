"""archdsl check"""

import json
from typing import Any

import click

from archdsl.advice.review import review
from archdsl.analysis.checker import distinct
from archdsl.analysis.report import Report
from archdsl.analysis.table import table
from archdsl.cli import console, options
from archdsl.diagnostics import Diagnostic, UsageError


@click.command("check")
@options.net_options
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    help="Unfold repeats and blocks, and show the arithmetic.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead.")
def command(
    specs: tuple[str, ...],
    text: str | None,
    shape: str | None,
    settings: tuple[str, ...],
    verbose: bool,
    as_json: bool,
) -> None:
    """Verify nets, and print each layer's shape, parameters and MACs.

    SPEC is a file, file:Net, a folder, a bundled net's name, or - for standard input.
    Without one, every .arch file under specs/, or else under the current folder, is checked.

    \b
    archdsl check specs/alexnet.arch
    archdsl check resnet50 --input 3x256x256 --set classes=10
    """
    overrides = options.overrides(shape, settings)
    reports: list[Report] = []
    diagnostics: list[Diagnostic] = []
    unusable: list[str] = []
    for spec in options.expanded(specs, text):
        try:
            checked = review(options.located(spec), overrides)
        except UsageError as error:
            unusable.append(str(error))
        else:
            reports += checked.reports
            diagnostics += checked.diagnostics
    diagnostics = distinct(diagnostics)

    if as_json:
        problems = [
            *(diagnostic.to_json() for diagnostic in diagnostics),
            *map(_usage_json, unusable),
        ]
        console.say(
            json.dumps(
                {
                    "nets": [report.to_json() for report in reports],
                    "diagnostics": problems,
                }
            )
        )
    else:
        if tables := [
            table(report, verbose, console.paint)
            for report in reports
            if report.complete
        ]:
            console.say(
                "\n\n".join(text.rstrip() for text in tables) + "\n" * bool(diagnostics)
            )
        elif not (diagnostics or unusable):
            console.say(
                "There is no net to check; the names in the blocks are in order."
            )
        console.show_diagnostics(diagnostics)
    for message in unusable:
        console.complain(message)
    failed = any(diagnostic.severity == "error" for diagnostic in diagnostics)
    raise click.exceptions.Exit(2 if unusable else int(failed))


def _usage_json(message: str) -> dict[str, Any]:
    nowhere = dict.fromkeys(["help", "file", "line", "column"])
    return {
        "severity": "error",
        "code": "usage",
        "message": message,
        "notes": [],
        "related": [],
        **nowhere,
    }
