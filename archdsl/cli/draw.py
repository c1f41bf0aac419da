"""archdsl draw"""

from pathlib import Path

import click

from archdsl import files
from archdsl.cli import console, options
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError
from archdsl.drawing import Direction, Style, picture
from archdsl.drawing.tikz import tikz


@click.command("draw")
@options.net_options
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="A .svg, .png or .pdf file, or .tex for TikZ.  [default: SVG to standard output]",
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
@click.option(
    "--direction",
    type=click.Choice(["down", "right"]),
    default="down",
    show_default=True,
    help="Which way a block diagram runs.",
)
def command(
    nets: Selection,
    output: Path | None,
    style: Style,
    depth: int,
    direction: Direction,
) -> None:
    """Draw a net. One with a fault in its sizes is drawn as far as it goes.

    \b
    archdsl draw resnet50 -o resnet50.svg
    archdsl draw alexnet --style volumes -o alexnet.png
    """
    suffix = output.suffix.lower() if output else ".svg"
    if suffix not in (".svg", ".png", ".pdf", ".tex"):
        raise UsageError(f"{output} must end in .svg, .png, .pdf or .tex")
    report = nets.report()
    canvas = picture(report, style, depth, direction)
    text = tikz(canvas) if suffix == ".tex" else canvas.svg()
    if output is None:
        console.say_file(text)
    else:
        content = (
            _converted(text, suffix) if suffix in (".png", ".pdf") else text.encode()
        )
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
