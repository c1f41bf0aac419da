"""archdsl train"""

import math
from pathlib import Path
from typing import Any

import click

from archdsl.analysis.locate import is_run
from archdsl.cli import console, options, scoring
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.render import printable
from archdsl.diagnostics.words import abridged, listed


@click.command("train")
@options.net_options
@scoring.data_options
@click.option(
    "-o",
    "--out",
    "folder",
    required=True,
    metavar="RUN",
    type=click.Path(path_type=Path, file_okay=False),
    help="The folder to keep the run in.",
)
@click.option(
    "--resume", is_flag=True, help="Continue RUN from its last finished epoch."
)
@click.option(
    "--epochs", type=click.IntRange(1), help="Passes over the data.  [default: 20]"
)
@click.option(
    "--batch",
    type=click.IntRange(1),
    help="Images in a step, over all processes.  [default: 32]",
)
@click.option(
    "--lr",
    type=click.FloatRange(0, 1e6, min_open=True),
    help="The highest learning rate.  [default: lower for larger nets]",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    help="Fixes the weights, the order and the split.  [default: 0]",
)
@click.option(
    "--precision",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="The lower two use autocast.  [default: float32]",
)
def command(
    nets: Selection,
    data: str | None,
    classes: str | None,
    mean: str | None,
    std: str | None,
    folder: Path,
    resume: bool,
    **chosen: Any,
) -> None:
    """Train a net to classify images.

    \b
    archdsl train lenet5 --data digits --out runs/lenet5
    archdsl train resnet18 --data photos --weights hf:timm/resnet18.a1_in1k --out runs/photos
    archdsl train --resume --out runs/photos
    """
    scoring.require_extra()
    from archdsl.analysis import runs

    folder = folder.expanduser()
    started = runs.Run.read(folder) if resume and is_run(folder) else None
    if started is None:
        runs.require_vacant(folder)
    if math.isnan(chosen["lr"] or 0):
        raise UsageError("--lr must be a number")
    target = nets.target() if nets.is_given else None
    data = data or (started.data if started else None)
    if data is None or not (target or started):
        raise UsageError("a new run needs a SPEC and --data")

    from archdsl.training import loop, planning, running
    from archdsl.training.data import find

    request = planning.Request(
        folder,
        target,
        nets.overrides,
        scoring.normalisation(mean, std),
        classes,
        {name: value for name, value in chosen.items() if value is not None},
    )
    in_force = started.settings if started else planning.new_settings(request)
    accelerator = loop.accelerator_for(in_force.precision)
    tell = accelerator.on_main_process(console.say)
    with loop.preparing(accelerator, main_first=True):
        found = find(data, started)
    with loop.preparing(accelerator):
        plan = (planning.resumed if started else planning.new)(request, found)
    if started and accelerator.is_main_process:
        runs.tidy(folder)
    if plan is None:
        tell(f"{folder} has finished all its epochs.")
        return
    if accelerator.is_main_process:
        console.show_diagnostics(plan.report.diagnostics)
    names = printable(listed(abridged(plan.run.classes, 4)))
    tell(
        f"Training {plan.report.name} ({plan.report.params:,} parameters) on {accelerator.device}: "
        f"{len(plan.run.classes)} classes ({names}), {len(plan.training):,} images, "
        f"and {len(plan.validation):,} for validation. The learning rate peaks at {plan.run.settings.lr:g}."
    )
    if plan.copies:
        tell(
            f"Of the validation images, {plan.copies:,} are copies of ones that are trained on."
        )
    try:
        scores = running.train(plan, folder, accelerator, tell)
    except KeyboardInterrupt:
        tell("\nStopped. Run the same command with --resume to continue.")
        raise click.exceptions.Exit(130) from None
    if accelerator.is_main_process:
        console.say("")
        scoring.say_scores(scores)
    tell(f"The model and its pictures are in {folder}.")
    loop.leave(accelerator)
