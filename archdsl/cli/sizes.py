"""archdsl sizes"""

import click

from archdsl.advice.sizes import explore
from archdsl.cli import console, options
from archdsl.cli.selection import Selection


@click.command("sizes")
@options.net_options
@options.json_option
def command(
    nets: Selection,
    as_json: bool,
) -> None:
    """Say which input sizes a net takes. Also, which of them fit the same weights.

    \b
    archdsl sizes unet
    """
    console.say_answer(explore(nets.report()), as_json)
