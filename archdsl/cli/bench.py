"""archdsl bench"""

import time

import click

from archdsl.cli import console, options
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError


@click.command("bench")
@options.net_options
@click.option(
    "--batch",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="Samples in each call.",
)
@click.option("--device", help="Such as cpu or cuda.  [default: cuda if there is one]")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    default="float32",
    help="The optimised model's precision.",
)
@click.option(
    "--training",
    is_flag=True,
    help="Time a forward and backward pass instead of inference.",
)
@click.option(
    "--profile",
    is_flag=True,
    help="Also time each layer of the plain model in inference.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=1.0,
    show_default=True,
    help="How long to time each model.",
)
def command(
    nets: Selection,
    batch: int,
    device: str | None,
    dtype: str,
    training: bool,
    profile: bool,
    seconds: float,
) -> None:
    """Time a net with random weights, plain and optimised.

    \b
    archdsl bench resnet18 --batch 8 --profile
    """
    report = nets.sound_report()
    if training and not report.params:
        raise UsageError(f"{report.name} has no parameters to train")

    import torch

    from archdsl.runtime import building, examples, timing
    from archdsl.runtime.tuning import optimize

    place = building.usable_device(
        device or ("cuda" if torch.cuda.is_available() else "cpu")
    )
    plain = building.build(report, place, None)
    inputs = examples.example_inputs(report.flat, batch, place, torch.float32)
    start = time.perf_counter()
    fast = optimize(plain, batch, dtype=getattr(torch, dtype), training=training)
    set_up = time.perf_counter() - start

    work = timing.training_step if training else timing.inference
    times = {
        name: timing.seconds(work(model, inputs), place, seconds)
        for name, model in [("plain", plain), ("optimised", fast)]
    }
    rows = [
        [
            name,
            f"{1000 * each:,.2f}",
            f"{batch / each:,.1f}",
            f"{times['plain'] / each:.2f}×",
        ]
        for name, each in times.items()
    ]
    title = f"{report.name}, {'training' if training else 'inference'} at batch {batch} on {place}"
    console.say_table([[title, "ms", "Samples/s", "Speed-up"], *rows], numeric_from=1)
    console.say(
        f"\nOptimising took {set_up:.1f} s. {getattr(fast, 'tuning', '')}".rstrip()
    )

    if profile:
        layers = timing.profile(plain, inputs)
        total = sum(layers.values())
        rows = [
            [
                node.name,
                node.kind,
                str(node.tensor),
                f"{1000 * each:,.3f}",
                f"{each / total:.1%}",
                f"{batch * node.macs / each / 1e9:,.0f}" if node.macs else "",
            ]
            for node, each in layers.items()
        ]
        console.say("")
        console.say_table(
            [["Name", "Layer", "Output", "ms", "Share", "GMAC/s"], *rows],
            numeric_from=3,
        )
