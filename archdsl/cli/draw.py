"""archdsl draw"""

from pathlib import Path

import click

from archdsl import files
from archdsl.cli import console, options
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError
from archdsl.drawing import Style, picture


@click.command("draw")
@options.net_options
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="A .svg, .png or .pdf file.  [default: SVG to standard output]",
)
@click.option(
    "--style",
    type=click.Choice(["blocks", "volumes"]),
    default="blocks",
    show_default=True,
    help="A block diagram, or the feature maps to scale.",
)
@click.option(
    "--depth",
    type=click.IntRange(0),
    default=0,
    help="Open this many levels of blocks in place.",
)
def command(
    nets: Selection,
    output: Path | None,
    style: Style,
    depth: int,
) -> None:
    """Draw a net. One with a fault in its sizes is drawn as far as it goes.

    \b
    archdsl draw resnet50 -o resnet50.svg
    archdsl draw alexnet --style volumes -o alexnet.png
    """
    suffix = output.suffix.lower() if output else ".svg"
    if suffix not in (".svg", ".png", ".pdf"):
        raise UsageError(f"{output} must end in .svg, .png or .pdf")
    report = nets.report()
    svg = picture(report, style, depth).svg()
    if output is None:
        console.say_file(svg)
    else:
        content = svg.encode() if suffix == ".svg" else _converted(svg, suffix)
        files.write_bytes(output, content)
    console.show_diagnostics(report.diagnostics)
    raise click.exceptions.Exit(0 if report.ok else 1)


def _converted(svg: str, suffix: str) -> bytes:
    options.require_extra("draw", "vl_convert")
    import vl_convert

    return (
        vl_convert.svg_to_png(svg, scale=2)
        if suffix == ".png"
        else vl_convert.svg_to_pdf(svg)
    )
