"""archdsl sizes"""

import json

import click

from archdsl.advice import sizes
from archdsl.analysis.checker import check_file, the_report
from archdsl.cli import console, options
from archdsl.diagnostics.render import printable


@click.command("sizes")
@options.net_options
@options.json_option
def command(
    specs: tuple[str, ...],
    text: str | None,
    shape: str | None,
    settings: tuple[str, ...],
    as_json: bool,
) -> None:
    """Say which input sizes a net takes, and which of them fit the same weights.

    \b
    archdsl sizes unet
    """
    target = options.one_target(specs, text)
    report = the_report(
        check_file(target, options.overrides(shape, settings), only_one=True), target
    )
    axes = sizes.explore(report)
    if as_json:
        console.say(
            json.dumps({"name": report.name, "axes": [axis.to_json() for axis in axes]})
        )
    else:
        console.say("\n".join(map(printable, sizes.summary(report, axes).splitlines())))
