"""archdsl diff"""

import click

from archdsl.analysis.difference import Difference
from archdsl.cli import console, options
from archdsl.cli.selection import Selection


@click.command("diff")
@click.argument("first", metavar="A", shell_complete=options.complete_spec)
@click.argument(
    "second", metavar="[B]", required=False, shell_complete=options.complete_spec
)
@click.option(
    "--set",
    "both",
    multiple=True,
    metavar="NAME=VALUE",
    help="Override a parameter of both.",
)
@click.option(
    "--set-a", multiple=True, metavar="NAME=VALUE", help="Override a parameter of A."
)
@click.option(
    "--set-b", multiple=True, metavar="NAME=VALUE", help="Override a parameter of B."
)
@click.option("--input", "shape", metavar="SHAPE", help="Override the input of both.")
@options.plugin_option
@options.json_option
def command(
    first: str,
    second: str | None,
    both: tuple[str, ...],
    set_a: tuple[str, ...],
    set_b: tuple[str, ...],
    shape: str | None,
    as_json: bool,
) -> None:
    """Show the layers that differ between two nets. Also, which of A's weights fit B.

    \b
    archdsl diff alexnet alexnet_two_gpu
    archdsl diff resnet18 --set-b classes=10
    """
    if second is None and not (set_a or set_b):
        raise click.UsageError(
            "give a second net, or --set-b to compare a net with itself"
        )
    old, new = (
        Selection([spec], None, options.overrides_of(shape, both + own)).sound_report()
        for spec, own in ((first, set_a), (second or first, set_b))
    )
    console.say_answer(Difference(old, new), as_json)
