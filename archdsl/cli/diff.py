"""archdsl diff"""

import click

from archdsl.analysis.difference import Difference
from archdsl.cli import console, options
from archdsl.cli.selection import Selection


@click.command("diff")
@click.argument("first", metavar="A", shell_complete=options.complete_spec)
@click.argument("second", metavar="B", shell_complete=options.complete_spec)
@options.plugin_option
@options.json_option
def command(first: str, second: str, as_json: bool) -> None:
    """Show the layers that differ between two nets. Also, which of A's weights fit B.

    \b
    archdsl diff alexnet alexnet_two_gpu
    """
    old, new = (Selection([spec]).sound_report() for spec in (first, second))
    console.say_answer(Difference(old, new), as_json)
