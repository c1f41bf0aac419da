"""archdsl compare"""

import click

from archdsl.advice.lineup import line_up
from archdsl.analysis.formats import Format
from archdsl.analysis.overrides import Expression, listed_values
from archdsl.cli import console, options
from archdsl.cli.selection import Selection, located
from archdsl.diagnostics import UsageError, distinct
from archdsl.memo import Memos


@click.command("compare")
@options.net_options
@click.option(
    "--sweep",
    "sweeps",
    multiple=True,
    metavar="NAME=A,B",
    help="Give each of these values of a parameter, or of `input`, a row.",
)
@options.format_option
@options.json_option
def command(
    nets: Selection, sweeps: tuple[str, ...], format: Format | None, as_json: bool
) -> None:
    """Put the sizes and costs of several nets, or settings, side by side.

    \b
    archdsl compare resnet50 vit_b_16 convnext_tiny
    archdsl compare gpt2 --sweep width=384,768 --sweep depth=6,12 --format latex
    """
    sweep: dict[str, list[Expression]] = {}
    for each in sweeps:
        name, _, values = each.partition("=")
        if not values.strip():
            raise UsageError(
                f"--sweep takes NAME=A,B, as in width=256,512, not {each!r}"
            )
        sweep.setdefault(name.strip(), []).extend(listed_values(values))
    lineup = line_up(
        [(located(spec), nets.overrides) for spec in nets.each()], sweep, Memos()
    )
    if format and not as_json:
        console.say_file(lineup.written(format) + "\n")
    else:
        console.say_answer(lineup, as_json)
    errors = distinct(error for row in lineup.rows for error in row.report.errors)
    console.show_diagnostics(errors)
    raise click.exceptions.Exit(int(bool(errors)))
