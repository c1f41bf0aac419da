"""archdsl check"""

import json
from typing import Any

import click

from archdsl.advice.review import review
from archdsl.analysis.formats import Format
from archdsl.analysis.locate import Target
from archdsl.analysis.memory import Load
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.table import pasted, table
from archdsl.cli import console, options
from archdsl.cli.selection import Selection, located
from archdsl.diagnostics import Diagnostic, UsageError, distinct
from archdsl.diagnostics.render import printable
from archdsl.memo import Memos


@click.command("check")
@options.net_options
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    help="Unfold repeats and blocks, and show the arithmetic.",
)
@click.option(
    "--batch",
    type=click.IntRange(1, 2**31),
    metavar="N",
    help="Add receptive fields, and memory for N samples.",
)
@options.dtype_option
@options.optimizer_option("Of the training step; adam by default.")
@click.option(
    "--fix",
    is_flag=True,
    help="Apply the fixes that cannot change the meaning, and show the diff.",
)
@options.format_option
@options.json_option
def command(
    nets: Selection,
    verbose: bool,
    batch: int | None,
    dtype: str | None,
    optimizer: str | None,
    fix: bool,
    format: Format | None,
    as_json: bool,
) -> None:
    """Verify nets, and print each layer's shape, parameters and MACs.

    SPEC is a file, file:Net, a folder, a bundled net's name, hf:owner/name, or - for standard
    input. Without one, every .arch file under specs/, or else under the current folder, is checked.

    \b
    archdsl check specs/alexnet.arch
    archdsl check resnet50 --input 3x256x256 --set classes=10
    """
    load = (
        Load(batch or 1, dtype or "float32", optimizer or "adam")
        if batch or dtype or optimizer
        else None
    )
    reports: list[Report] = []
    diagnostics: list[Diagnostic] = []
    unusable: list[str] = []
    memos = Memos()
    for spec in nets.each():
        try:
            target = located(spec)
            checked = review(
                _mended(target, nets.overrides, as_json or bool(format))
                if fix
                else target,
                nets.overrides,
                memos,
            )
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
                    "nets": [report.to_json(load) for report in reports],
                    "diagnostics": problems,
                }
            )
        )
    elif format:
        tables = [
            pasted(each, format, verbose, load) + "\n"
            for each in reports
            if each.complete
        ]
        console.say_file("\n".join(tables))
        console.show_diagnostics(diagnostics)
    else:
        if tables := [
            table(report, verbose, load, console.paint)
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


def _mended(target: Target, overrides: Overrides, quiet_stdout: bool) -> Target:
    from difflib import unified_diff

    from archdsl import files
    from archdsl.advice.autofix import fixed

    before, after = target.source, fixed(target, overrides)
    if after != before:
        if after.path:
            files.write_text(after.path, after.text)
        diff = unified_diff(
            before.text.splitlines(),
            after.text.splitlines(),
            before.name,
            after.name,
            n=1,
            lineterm="",
        )
        roles = {"+": "good", "-": "error"}
        lines = (
            console.paint(
                printable(line.replace("\ufeff", "")), roles.get(line[:1], "")
            )
            for line in diff
        )
        console.say("\n".join(lines) + "\n", err=quiet_stdout)
    return target._replace(source=after)


def _usage_json(message: str) -> dict[str, Any]:
    nowhere = dict.fromkeys(["help", "file", "line", "column"])
    return {
        "severity": "error",
        "code": "usage",
        "message": message,
        "notes": [],
        "related": [],
        "fixes": [],
        **nowhere,
    }
