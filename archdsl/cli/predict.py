"""archdsl predict"""

import json
from pathlib import Path
from typing import Any

import click

from archdsl.cli import console, options, scoring
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.render import printable


@click.command("predict")
@options.net_options
@scoring.weights_options
@click.option(
    "--top",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="How many classes to give.",
)
@click.option(
    "-o",
    "--out",
    "folder",
    type=click.Path(path_type=Path, file_okay=False),
    default="predictions",
    show_default=True,
    help="The folder for masks.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list instead.")
def command(
    nets: Selection,
    weights: str | None,
    classes: str | None,
    mean: str | None,
    std: str | None,
    top: int,
    folder: Path,
    as_json: bool,
) -> None:
    """Give classes, masks or numbers. The arguments are a run, and then files or folders.

    \b
    archdsl predict runs/lenet5 seven.png
    archdsl predict resnet18 photos --weights hf:timm/resnet18.a1_in1k --json
    """
    scoring.require_extra()
    first = int(nets.text is None)
    paths = [Path(each).expanduser() for each in nets.specs[first:]]
    if not paths:
        raise UsageError("give a run, and then the files or folders to predict for")
    report = nets._replace(specs=nets.specs[:first]).sound_report()

    from archdsl.training import labels
    from archdsl.training.answers import Answering
    from archdsl.training.loop import best_device
    from archdsl.training.predicting import Predictor

    given = scoring.normalisation(mean, std)
    predictor = Predictor(
        report,
        weights,
        device=best_device(),
        mean=given.mean if given else None,
        std=given.std if given else None,
        classes=labels.listed_in(classes) if classes else None,
    )
    if remark := scoring.which_weights(predictor.weights):
        console.say(remark, err=True)
    complaints = []

    def complain(message: str) -> None:
        complaints.append(message)
        console.complain(message)

    opening = "["
    for answer in Answering(predictor, top, folder, complain).to(paths):
        console.say(
            opening + json.dumps(answer) if as_json else printable(_line(answer))
        )
        opening = ","
    if as_json:
        console.say("[]" if opening == "[" else "]")
    raise click.exceptions.Exit(2 if complaints else 0)


def _line(answer: dict[str, Any]) -> str:
    name = answer["file"] + (f"[{answer['row']}]" if "row" in answer else "")
    if "top" in answer:
        return f"{name}: " + ", ".join(
            f"{x['class']} {x['probability']:.1%}" for x in answer["top"]
        )
    value = answer.get("mask") or answer["value"]
    return f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}"
