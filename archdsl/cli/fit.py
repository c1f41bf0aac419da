"""archdsl fit"""

import click

from archdsl.advice.budget import fit
from archdsl.cli import console, options
from archdsl.cli.selection import Selection


@click.command("fit")
@options.net_options
@click.option(
    "--vary", required=True, metavar="NAME", help="The parameter of the net to vary."
)
@click.option("--params", metavar="COUNT", help="The most parameters, as in 5M.")
@click.option("--macs", metavar="COUNT", help="The most MACs, as in 1.2G.")
@options.json_option
def command(
    nets: Selection,
    vary: str,
    params: str | None,
    macs: str | None,
    as_json: bool,
) -> None:
    """Find the largest valid value of a parameter within a budget. Exits with 1 if none fits.

    \b
    archdsl fit unet --vary width --params 5M
    """
    fitted = fit(nets.sound_report(), vary, params=params, macs=macs)
    console.say_answer(fitted, as_json)
    raise click.exceptions.Exit(0 if fitted.best else 1)
