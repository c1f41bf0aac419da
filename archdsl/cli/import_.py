"""archdsl import"""

import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from archdsl import files
from archdsl.advice.review import review
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.cli import console
from archdsl.diagnostics import Source
from archdsl.diagnostics.render import printable
from archdsl.diagnostics.words import listed

if TYPE_CHECKING:
    from archdsl.importing import ImportedSpec


@click.command("import")
@click.argument("model", metavar="MODULE:NAME")
@click.option(
    "--input",
    "shape",
    metavar="SHAPE",
    help="The model's input, as in 3x224x224, or 'Inputs(a=[8], b=[4])' for several.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file to write. A map and constants go beside it.",
)
@click.option(
    "--meta",
    is_flag=True,
    help="Give the parameters no memory, and prove only shapes and counts.",
)
@click.option(
    "--time-first",
    is_flag=True,
    help="The model takes [length, batch, …]. Its spec takes the batch first.",
)
def command(
    model: str, shape: str | None, output: Path | None, meta: bool, time_first: bool
) -> None:
    """Write a spec for a PyTorch model. This runs the model's Python, unlike other commands.

    MODULE is a module or a .py file. NAME is a model in it, or a class or function that makes
    one; its arguments are Python literals, or calls of MODULE's names. timm:NAME needs no --input.
    If the model is broken, the fault is explained and the exit status is 1.

    \b
    archdsl import torchvision.models:resnet50 --input 3x224x224
    archdsl import 'model.py:Net(3, classes=2)' --input 3x32x32 -o net.arch
    archdsl import timm:resnet26d
    """
    from archdsl.importing import finding, from_module, result

    output = None if str(output) == "-" else output
    is_file = output is not None and not _is_stream(output)
    if output and is_file:
        result.require_vacant(output)
    # What the model's own code prints must not end up in the spec, and libraries' warnings name their lines.
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        found = finding.find(model, shape, meta)
        spec = from_module(
            found.model, found.input, name=found.name, time_first=time_first
        )

    for fault in spec.faults:
        console.complain(fault + "\n")
    for warning in spec.warnings:
        _warn(warning)
    if output and is_file:
        written = spec.save(output)
        text = output.read_text("utf-8")
        if written[1:]:
            console.say(printable(f"Wrote {listed(written)}."), err=True)
    else:
        text = _alone(spec)
        if output:
            files.write_text(output, text)
        else:
            console.say_file(text)
    checked = review(Target(Source(str(output or "<imported>"), text)), Overrides())
    console.show_diagnostics(checked.diagnostics)
    raise click.exceptions.Exit(1 if spec.faults or checked.errors else 0)


def _is_stream(path: Path) -> bool:
    is_device = path.exists() and not path.is_file()
    return is_device or (path.is_file() and files.open_descriptor(path) is not None)


def _alone(spec: "ImportedSpec") -> str:
    """The spec's text, for a stream that no file can go beside."""
    if not spec.side_files:
        return spec
    names = listed(f"a {suffix}" for suffix in spec.side_files)
    note = f"This spec needs {names} file beside it; import it with -o to get that."
    _warn(note)
    return spec.with_comments([note])


def _warn(message: str) -> None:
    lines = "\n".join(map(printable, message.splitlines()))
    console.say(f"{console.paint('warning', 'warning')}: {lines}", err=True)
