"""archdsl fmt"""

from pathlib import Path

import click

from archdsl import files
from archdsl.cli import console
from archdsl.cli.selection import Selection
from archdsl.diagnostics import Fault
from archdsl.diagnostics.render import printable
from archdsl.evaluate.files import read
from archdsl.syntax.formatter import formatted


@click.command("fmt")
@click.argument(
    "paths",
    nargs=-1,
    metavar="[FILE]...",
    type=click.Path(exists=True, allow_dash=True),
)
@click.option(
    "--check",
    is_flag=True,
    help="Change nothing, and exit with 1 if a file would change.",
)
@click.option(
    "--ascii", is_flag=True, help="Write -> and x in place of the arrow and the cross."
)
def command(paths: tuple[str, ...], check: bool, ascii: bool) -> None:
    """Format specs in place. A file that does not parse is left as it is.

    FILE may be a folder, or - to go from standard input to standard output.

    \b
    archdsl fmt specs
    """
    failed = False
    for spec in Selection(paths).each():
        source = read(Path(spec)) if isinstance(spec, str) else spec.source
        try:
            text = formatted(source, ascii)
        except Fault as fault:
            console.show_diagnostics([fault.diagnostic])
            failed = True
            continue
        if source.path is None and not check:
            console.say_file(text)
        elif text != source.text:
            if source.path and not check:
                files.write_text(source.path, text)
            console.say(
                printable(f"{'Would format' if check else 'Formatted'} {source.name}")
            )
            failed |= check
    raise click.exceptions.Exit(int(failed))
