"""An epoch of `archdsl train`'s loop against a plain hand-written one, for each task."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import machine, ms, race, show

import archdsl
from archdsl.analysis.runs import Settings
from archdsl.training.corpora import Surveyed
from archdsl.training.loop import Trainer, accelerator_for, tuned
from archdsl.training.prepared import PreparedNet
from archdsl.training.tasks import task_of

BATCH, STEPS = 32, 16
SMALL_GPT = {"vocab": 500, "width": 64, "depth": 2, "heads": 2, "length": 32}
# Each net, with the shape of a label, its number of classes, and the loss as one would write it.
NETS = {
    "lenet5": ({"spec": "lenet5"}, (), 10, F.cross_entropy),
    "resnet18 at 64×64": (
        {"spec": "resnet18", "input": "3x64x64", "classes": 10},
        (),
        10,
        F.cross_entropy,
    ),
    "a small U-Net": (
        {"spec": "unet", "input": "3x32x32", "width": 8, "depth": 2},
        (32, 32),
        2,
        F.cross_entropy,
    ),
    "an MLP, regression": (
        {"text": "[20] → FC(128)^2 → Linear(1)"},
        (1,),
        None,
        F.mse_loss,
    ),
    "a small GPT": (
        {"spec": "gpt2", **SMALL_GPT},
        None,
        None,
        lambda y, ids: F.cross_entropy(y[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),
    ),
}


def by_hand(spec, arrays, loss):
    model = archdsl.load(**spec)
    optimiser = torch.optim.AdamW(model.parameters())
    x, y = (torch.from_numpy(arrays.get(name, arrays["x"])) for name in "xy")

    def epoch():
        for batch in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            loss(model(x[batch]), y[batch]).backward()
            optimiser.step()

    return epoch


def ours(spec, report, path):
    data = Surveyed(path, report)
    recipe = data.recipe(report, data.whole, None, None)
    model = PreparedNet(
        tuned(archdsl.load(**spec), report, BATCH, STEPS * BATCH), report, recipe
    )
    settings, examples = (
        Settings(epochs=100_000, batch=BATCH),
        data.posed(data.whole, report, recipe),
    )
    trainer = Trainer(
        model, task_of(recipe), examples, settings, accelerator_for("float32")
    )
    return lambda: list(trainer.epoch(0))


def row(name, spec, label, classes, loss):
    report, random, count = (
        archdsl.check(**spec),
        np.random.default_rng(0),
        STEPS * BATCH,
    )
    shape = count, *report.inputs[0]
    arrays = {
        "x": random.integers(500, size=shape)
        if label is None
        else random.random(shape, "f")
    }
    if label is not None:
        arrays["y"] = (
            random.integers(classes, size=(count, *label))
            if classes
            else random.random((count, *label), "f")
        )
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "data.npz"), **arrays)
        contenders = {
            "plain": by_hand(spec, arrays, loss),
            "ours": ours(spec, report, path),
        }
        plain, own = race(contenders, least=9).values()
    return [name, ms(plain / STEPS), ms(own / STEPS), f"{plain / own:.2f}×"]


if __name__ == "__main__":
    rows = [row(name, *case) for name, case in NETS.items()]
    show(
        f"One step at batch {BATCH} ({machine()})",
        [["Net", "By hand, ms", "archdsl, ms", "Speed-up"], *rows],
    )
