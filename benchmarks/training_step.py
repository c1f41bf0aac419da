"""An epoch of `archdsl train`'s loop against a plain hand-written one, on images in memory."""

import numpy as np
import torch
import torch.nn.functional as F
from common import machine, ms, race, show

import archdsl
from archdsl.analysis.runs import Preprocessing, Settings
from archdsl.training.classifier import Classifier
from archdsl.training.data import Sample
from archdsl.training.images import Images
from archdsl.training.loop import Trainer, accelerator_for, tuned

NETS = {
    "three layers": (
        {"text": "1×8×8 → CNN(16, 3, p=1) → CNN(32, 3, p=1) → MP(2) → Linear(10)"},
        20,
    ),
    "lenet5": ({"spec": "lenet5"}, 20),
    "resnet18 at 64×64": ({"spec": "resnet18", "input": "3x64x64", "classes": 10}, 2),
}
BATCH = 32


def by_hand(spec, images):
    model = archdsl.load(**spec)
    optimiser = torch.optim.AdamW(model.parameters())
    inputs = images.pixels / 255

    def epoch():
        for batch in torch.randperm(len(inputs)).split(BATCH):
            optimiser.zero_grad()
            F.cross_entropy(model(inputs[batch]), images.labels[batch]).backward()
            optimiser.step()

    return epoch


def ours(spec, report, images):
    given = Preprocessing(image=report.inputs[0], mean=[0], std=[1])
    model = Classifier(
        tuned(archdsl.load(**spec), report, BATCH, len(images)), report, given
    )
    trainer = Trainer(
        model, images, Settings(epochs=10_000, batch=BATCH), accelerator_for("float32")
    )
    return lambda: list(trainer.epoch(0))


if __name__ == "__main__":
    rows, random = (
        [["Net", "By hand, ms", "archdsl, ms", "Speed-up"]],
        np.random.default_rng(0),
    )
    for name, (spec, steps) in NETS.items():
        report = archdsl.check(**spec)
        samples = [
            Sample(random.integers(256, size=(8, 8), dtype=np.uint8), str(n % 10))
            for n in range(steps * BATCH)
        ]
        images = Images(samples, list("0123456789"), report.inputs[0])
        plain, own = race(
            {"plain": by_hand(spec, images), "ours": ours(spec, report, images)},
            least=25,
        ).values()
        rows.append([name, ms(plain / steps), ms(own / steps), f"{plain / own:.2f}×"])
    show(f"One step at batch {BATCH} ({machine()})", rows)
