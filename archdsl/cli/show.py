"""archdsl show"""

import click

from archdsl.analysis.locate import locate
from archdsl.cli import console, options


@click.command("show")
@click.argument("spec", shell_complete=options.complete_spec)
def command(spec: str) -> None:
    """Print the spec of a bundled net, a training run or a published model, to read or to edit.

    \b
    archdsl show resnet50
    archdsl show hf:openai-community/gpt2 > my_gpt.arch
    """
    console.say_file(locate(spec).text())
