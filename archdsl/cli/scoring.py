"""What `train` and `eval` share: their options for data, and the table of scores."""

from typing import TYPE_CHECKING

import click

from archdsl.cli import console, options
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.render import printable

if TYPE_CHECKING:
    from archdsl.analysis.runs import Normalisation
    from archdsl.training.scores import Scores


def data_options(command: options.Command) -> options.Command:
    """Adds `data`, `weights`, `classes`, `mean` and `std` to a command's parameters."""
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
        click.option(
            "--data",
            metavar="DATA",
            shell_complete=options.completing(
                lambda: ["digits", "MNIST", "Fashion-MNIST", "CIFAR-10"]
            ),
            help="digits, MNIST, Fashion-MNIST, CIFAR-10, or a folder with one of images per class.",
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


def say_scores(scores: "Scores") -> None:
    rows = [
        [
            printable(name),
            *(f"{count:,}" for count in (tp, fp, fn, tn)),
            *("-" if ratio is None else f"{ratio:.4f}" for ratio in ratios),
        ]
        for name, tp, fp, fn, tn, *ratios in scores.per_class
    ]
    console.say_table(
        [["Class", "TP", "FP", "FN", "TN", "Precision", "Recall", "AP"], *rows],
        numeric_from=1,
    )
    console.say(
        "\nAccuracy {accuracy:.2%}, top-5 {top5:.2%}, mAP {map:.2%}, on {samples:,} images".format(
            **scores.to_json()
        )
    )
