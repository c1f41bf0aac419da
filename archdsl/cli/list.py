"""archdsl list"""

import click

from archdsl.analysis.checker import check_file
from archdsl.analysis.locate import locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.table import aligned
from archdsl.cli import console
from archdsl.layers.tensor import shape_text
from archdsl.memo import Memos
from archdsl.resources import bundled_nets


@click.command("list")
def command() -> None:
    """List the bundled nets. Any command takes their names as SPEC.

    \b
    archdsl list | grep resnet
    """
    rows = [["Net", "File", "Input", "Parameters", "MACs"]]
    names, memos = ["Takes --set"], Memos()
    for path in dict.fromkeys(bundled_nets().values()):
        for report in check_file(locate(path), Overrides(), memos).reports:
            names.append(", ".join(report.sound_circuit().arguments))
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
    heading, *lines = (
        f"{line}  {own}".rstrip() for line, own in zip(aligned(rows, 3), names)
    )
    console.say("\n".join([console.paint(heading, "strong"), *lines]))
