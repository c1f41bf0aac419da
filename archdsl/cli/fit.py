"""archdsl fit"""

import json

import click

from archdsl.advice.budget import Trial, fit
from archdsl.analysis.expectations import Quantity
from archdsl.cli import console, options
from archdsl.diagnostics import UsageError


def _count(
    ctx: click.Context, parameter: click.Parameter, text: str | None
) -> int | None:
    quantity = None if text is None else Quantity.read(text)
    if text is not None and quantity is None:
        raise click.BadParameter("write a count such as 5000000, 5M or 1.2G")
    return None if quantity is None else quantity.value


@click.command("fit")
@options.net_options
@click.option(
    "--vary", required=True, metavar="NAME", help="The parameter of the net to vary."
)
@click.option(
    "--params", callback=_count, metavar="COUNT", help="The most parameters, as in 5M."
)
@click.option(
    "--macs", callback=_count, metavar="COUNT", help="The most MACs, as in 1.2G."
)
@options.json_option
def command(
    specs: tuple[str, ...],
    text: str | None,
    shape: str | None,
    settings: tuple[str, ...],
    vary: str,
    params: int | None,
    macs: int | None,
    as_json: bool,
) -> None:
    """Find the largest valid value of a parameter within a budget. Exits with 1 if none fits.

    \b
    archdsl fit unet --vary width --params 5M
    """
    budget = {
        name: most
        for name, most in [("params", params), ("macs", macs)]
        if most is not None
    }
    if not budget:
        raise UsageError("give a budget: --params 5M, --macs 1G, or both")
    report = options.sound_report(
        options.one_target(specs, text), options.overrides(shape, settings)
    )
    best, beyond = fit(report, vary, budget)

    def described(trial: Trial) -> str:
        return f"{vary}={trial.value}: {trial.params:,} parameters, {trial.macs:,} MACs"

    if as_json:
        console.say(
            json.dumps(
                {
                    "parameter": vary,
                    "best": best and best._asdict(),
                    "beyond": beyond and beyond._asdict(),
                }
            )
        )
    else:
        console.say(
            console.paint(described(best), "strong")
            if best
            else f"No value of {vary} is within the budget."
        )
        which = "next" if best else "smallest"
        console.say(
            f"The {which} valid value is over the budget, {described(beyond)}."
            if beyond
            else "No larger value is valid."
        )
    raise click.exceptions.Exit(0 if best else 1)
