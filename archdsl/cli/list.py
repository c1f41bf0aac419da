"""archdsl list"""

import click

from archdsl.analysis.checker import check_file
from archdsl.analysis.locate import bundled_nets, locate
from archdsl.analysis.overrides import Overrides
from archdsl.cli import console
from archdsl.layers.tensor import shape_text
from archdsl.memo import Memos


@click.command("list")
def command() -> None:
    """List the bundled nets. Any command takes their names as SPEC.

    \b
    archdsl list | grep resnet
    """
    rows = [["Net", "File", "Input", "Parameters", "MACs"]]
    memos = Memos()
    for path in dict.fromkeys(bundled_nets().values()):
        for report in check_file(locate(path), Overrides(), memos).reports:
            inputs = ", ".join(map(shape_text, report.inputs))
            rows.append(
                [
                    report.name,
                    path.name,
                    inputs,
                    f"{report.params:,}",
                    f"{report.macs:,}",
                ]
            )
    console.say_table(rows, numeric_from=3)
