"""archdsl train"""

import math
from pathlib import Path
from typing import Any

import click

from archdsl.analysis.locate import is_run, locate
from archdsl.cli import console, options, scoring
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.render import printable


@click.command("train")
@options.net_options
@scoring.data_option
@scoring.weights_options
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
    help="Samples in a step, over all processes.  [default: 32]",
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
@click.option(
    "--freeze",
    multiple=True,
    metavar="NAMES",
    help="Layers whose weights and statistics stay as they are, as in body or conv1,layer1.",
)
@click.option(
    "--augment",
    is_flag=True,
    default=None,
    help="Crop and flip the training images at random.",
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
    """Train a net on classes, masks, numbers or the next token, as its data implies.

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
    names = (name.strip() for each in chosen["freeze"] for name in each.split(","))
    chosen["freeze"] = tuple(filter(None, names)) or None
    target = nets.target() if nets.is_given else None
    if started and not data and ":" in started.data and not Path(started.data).exists():
        raise UsageError(
            f"a run's record never makes code run; to resume, give --data {started.data} again"
        )
    data = data or (started.data if started else None)
    if data is None or not (target or started):
        raise UsageError("a new run needs a SPEC and --data")

    from archdsl.training import corpora, loop, planning, running
    from archdsl.training.tasks import task_of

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
        gives_maps = corpora.gives_maps(target or locate(folder), nets.overrides)
        found = corpora.find(data, started, gives_maps)
    with loop.preparing(accelerator):
        plan = (planning.resumed if started else planning.new)(request, found)
    if started and accelerator.is_main_process:
        runs.tidy(folder)
    if plan is None:
        tell(f"{folder} has finished all its epochs.")
        return
    if accelerator.is_main_process:
        console.show_diagnostics(plan.report.diagnostics)
    tell(
        f"Training {plan.report.name} ({plan.report.params:,} parameters) on {accelerator.device}. "
        f"The task is {printable(str(task_of(plan.run)))}, with {len(plan.training):,} samples, "
        f"and {len(plan.validation):,} for validation. The learning rate peaks at {plan.run.settings.lr:g}."
    )
    if plan.copies:
        tell(
            f"Of the validation samples, {plan.copies:,} are copies of ones that are trained on."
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
