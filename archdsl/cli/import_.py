"""archdsl import"""

import runpy
import sys
from contextlib import redirect_stdout
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from archdsl import files
from archdsl.advice.review import review
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.cli import console
from archdsl.diagnostics import Source, UsageError


@click.command("import")
@click.argument("model", metavar="MODULE:NAME")
@click.option(
    "--input",
    "shape",
    required=True,
    metavar="SHAPE",
    help="The model's input, as in 3x224x224.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file to write.",
)
def command(model: str, shape: str, output: Path | None) -> None:
    """Write a spec for a PyTorch model. This runs the model's Python, unlike other commands.

    MODULE is a module or a .py file. NAME is a model in it, or a class or function that makes
    one without arguments. If the model is broken, the fault is explained and the exit status is 1.

    \b
    archdsl import torchvision.models:resnet50 --input 3x224x224
    archdsl import model.py:Net --input 1x28x28 -o net.arch
    """
    if output and output.is_file():
        raise UsageError(
            f"{output} exists, and may have been edited; remove it, or choose another name"
        )

    from archdsl.importing import from_module

    # What the model's own code prints must not end up in the spec.
    with redirect_stdout(sys.stderr):
        text = from_module(
            _make(model), shape, name=model.rpartition(":")[2].rpartition(".")[2]
        )
    if output:
        files.write_text(output, text)
    else:
        console.say_file(text)
    checked = review(Target(Source(str(output or "<imported>"), text)), Overrides())
    console.show_diagnostics(checked.diagnostics)
    raise click.exceptions.Exit(1 if checked.errors else 0)


def _make(model: str) -> Any:
    from torch import nn

    place, _, name = model.rpartition(":")
    if not place:
        raise UsageError(
            f"write the model as module:name or file.py:name, not {model!r}"
        )
    first, *rest = name.split(".")
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    try:
        names = (
            runpy.run_path(place, run_name=Path(place).stem)
            if is_file
            else vars(import_module(place))
        )
        if first not in names:
            raise UsageError(f"{place} has no {first}")
        found = reduce(getattr, rest, names[first])
        return found if isinstance(found, nn.Module) else found()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"making {model} failed: {type(error).__name__}: {error}"
        ) from error
