"""archdsl fit"""

import click

from archdsl.advice.budget import Usage, fit
from archdsl.cli import console, options
from archdsl.cli.selection import Selection


@click.command("fit")
@options.net_options
@click.option(
    "--vary",
    required=True,
    metavar="NAME",
    help="A parameter of the net; or batch, length or size.",
)
@click.option("--params", metavar="COUNT", help="The most parameters, as in 5M.")
@click.option("--macs", metavar="COUNT", help="The most MACs, as in 1.2G.")
@click.option("--memory", metavar="BYTES", help="The most memory, as in 24G.")
@click.option(
    "--batch",
    type=click.IntRange(1, 2**31),
    default=1,
    metavar="N",
    help="The samples in memory at once.",
)
@options.dtype_option
@options.optimizer_option("Count the memory of a training step, not that of inference.")
@options.json_option
def command(
    nets: Selection,
    vary: str,
    params: str | None,
    macs: str | None,
    memory: str | None,
    batch: int,
    dtype: str | None,
    optimizer: str | None,
    as_json: bool,
) -> None:
    """Find the largest valid value of a parameter within a budget. Exits with 1 if none fits.

    \b
    archdsl fit unet --vary width --params 5M
    archdsl fit gpt2 --vary batch --memory 24G --optimizer adamw
    """
    usage = Usage(batch, dtype or "float32", optimizer)
    fitted = fit(
        nets.sound_report(), vary, usage, params=params, macs=macs, memory=memory
    )
    console.say_answer(fitted, as_json)
    raise click.exceptions.Exit(0 if fitted.best else 1)
