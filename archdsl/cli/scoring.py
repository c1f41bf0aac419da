"""What `train`, `eval` and `predict` share: their options for data, and the table of scores."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from archdsl.cli import console, options
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.render import printable

if TYPE_CHECKING:
    from archdsl.analysis.runs import Normalisation
    from archdsl.training.scores import Scored


data_option = click.option(
    "--data",
    metavar="DATA",
    shell_complete=options.completing(
        lambda: ["digits", "MNIST", "Fashion-MNIST", "CIFAR-10"]
    ),
    help="A folder of classes, or of images and masks; an .npz file; module:function for a Dataset; "
    "or digits, MNIST, Fashion-MNIST or CIFAR-10.",
)


def weights_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Adds `weights`, `classes`, `mean` and `std` to a command's parameters."""
    for decorate in (
        click.option(
            "--std", metavar="R,G,B", help="Divide the pixels by this, after --mean."
        ),
        click.option(
            "--mean",
            metavar="R,G,B",
            help="Subtract this from the pixels, which are 0 to 1.  [default: automatic]",
        ),
        click.option(
            "--classes",
            metavar="NAMES",
            help="The classes in the outputs' order: cat,dog, a file of lines, or sorted.  "
            "[default: as the weights record them]",
        ),
        click.option(
            "--weights", metavar="SOURCE", help="A checkpoint, a run or hf:owner/name."
        ),
    ):
        command = decorate(command)
    return command


def require_extra() -> None:
    options.require_extra(
        "train",
        "accelerate",
        "torchmetrics",
        "matplotlib",
        "PIL",
        "sklearn",
        "torchvision",
    )


def normalisation(mean: str | None, std: str | None) -> "Normalisation | None":
    from archdsl.analysis.runs import Normalisation

    if mean is None and std is None:
        return None
    try:
        return Normalisation.model_validate(
            {"mean": str(mean).split(","), "std": str(std).split(",")}
        )
    except ValueError:
        raise UsageError(
            "give both --mean and --std, as in --mean 0.5,0.4,0.4 --std 0.25, with --std above 0"
        ) from None


def say_scores(scores: "Scored") -> None:
    if rows := scores.table():
        console.say_table(rows, numeric_from=1)
        console.say("")
    console.say(scores.summary())


def which_weights(source: str) -> str | None:
    """Says which weights are used, if a run has two sets."""
    from archdsl.analysis.runs import BEST_WEIGHTS

    if not (best := Path(source, BEST_WEIGHTS)).is_file():
        return None
    return printable(
        f"These are the last epoch's weights; for the best epoch's, add --weights {best}"
    )
