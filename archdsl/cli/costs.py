"""archdsl costs"""

import click

from archdsl.analysis.overrides import Overrides
from archdsl.cli import console, options
from archdsl.cli.selection import Selection


@click.command("costs")
@options.net_options
@click.option(
    "--in",
    "names",
    multiple=True,
    metavar="NAMES",
    help="The variables, as in width,depth.",
)
@click.option(
    "--format",
    type=click.Choice(["text", "latex"]),
    default="text",
    help="How to write them.",
)
@options.json_option
def command(
    nets: Selection, names: tuple[str, ...], format: str, as_json: bool
) -> None:
    """Give a net's parameters, MACs and output as exact formulas. A name in --input is a variable too.

    \b
    archdsl costs gpt2 --in width,depth
    archdsl costs alexnet --input '[3, H, W]'
    """
    from archdsl.formulas import derive

    report = nets._replace(
        overrides=Overrides(nets.overrides.parameters)
    ).sound_report()
    variables = [name for each in names for name in each.replace(",", " ").split()]
    costs = derive(report, variables, nets.overrides.input)
    if format == "latex" and not as_json:
        console.say(costs.latex())
    else:
        console.say_answer(costs, as_json)
