"""archdsl eval"""

import json
from pathlib import Path

import click

from archdsl.cli import console, options, scoring
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError


@click.command("eval")
@options.net_options
@scoring.data_option
@scoring.weights_options
@click.option(
    "-o",
    "--out",
    "folder",
    type=click.Path(path_type=Path, file_okay=False),
    help="A folder for the pictures.  [default: RUN/eval]",
)
@options.json_option
def command(
    nets: Selection,
    data: str | None,
    weights: str | None,
    classes: str | None,
    mean: str | None,
    std: str | None,
    folder: Path | None,
    as_json: bool,
) -> None:
    """Score a run, or a spec with --weights, on labelled data.

    \b
    archdsl eval runs/lenet5 --data digits --json
    archdsl eval resnet18 --weights photos.safetensors --data photos/test --classes sorted --mean 0 --std 1
    """
    scoring.require_extra()
    target = nets.target()
    weights = weights or target.weights
    if weights is None:
        raise UsageError(
            "a spec has no weights to score; give --weights, or a run's folder in its place"
        )
    if data is None:
        raise UsageError("give --data, the samples to score on")

    from archdsl.analysis.runs import Run
    from archdsl.training import charts, corpora, loop
    from archdsl.training.evaluation import Question, evaluate

    accelerator = loop.accelerator_for("float32")
    with loop.preparing(accelerator, main_first=True):
        found = corpora.find(
            data, Run.behind(weights), corpora.gives_maps(target, nets.overrides)
        )
    asked = Question(
        target, nets.overrides, weights, scoring.normalisation(mean, std), classes
    )
    result = evaluate(asked, found, accelerator)
    loop.leave(accelerator)
    if not accelerator.is_main_process:
        return
    if as_json:
        answer = result.scores.to_json() | {"trained_on": result.trained_on}
        console.say(json.dumps(answer, indent=2))
    else:
        scoring.say_scores(result.scores)
    console.say(result.description(), err=True)
    if remark := scoring.which_weights(weights):
        console.say(remark, err=True)
    folder = folder or (target.run and target.run / "eval")
    if folder and charts.draw_scores(result.scores, folder):
        console.say(f"The pictures are in {folder}.", err=True)
