"""A loaded model against torchvision's hand-written one, with the optimised model beside them."""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from common import machine, ms, race, show

import archdsl

NETS = ["alexnet_torchvision", "vgg16", "resnet18", "resnet50"]


def infer(model, x):
    with torch.inference_mode():
        model(x).sum().item()


def step(model, optimiser, x):
    optimiser.zero_grad()
    loss = F.cross_entropy(
        model(x), torch.zeros(len(x), dtype=torch.long, device=x.device)
    )
    loss.backward()
    optimiser.step()
    loss.item()


def compare(net, batch, device, seconds):
    written = torchvision.models.get_model(net.removesuffix("_torchvision")).to(device)
    models = {
        "written": written,
        "loaded": archdsl.load(net, device=device, weights=written),
    }
    x = torch.randn(batch, 3, 224, 224, device=device)
    everyone = models | {"optimised": archdsl.optimize(models["loaded"], batch=batch)}
    inference = race(
        {name: partial(infer, model.eval(), x) for name, model in everyone.items()},
        seconds,
    )
    steps = {
        name: partial(
            step, model.train(), torch.optim.SGD(model.parameters(), lr=1e-6), x
        )
        for name, model in models.items()
    }
    training = race(steps, seconds)
    return [
        f"{net}, {batch}",
        ms(inference["written"]),
        f"{inference['loaded'] / inference['written'] - 1:+.1%}",
        f"{inference['written'] / inference['optimised']:.2f}×",
        ms(training["written"]),
        f"{training['loaded'] / training['written'] - 1:+.1%}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seconds", type=float, default=5)
    given = parser.parse_args()
    heading = [
        "Net, batch",
        "Inference, ms",
        "Loaded",
        "Optimised",
        "Training step, ms",
        "Loaded",
    ]
    rows = [
        compare(net, batch, given.device, given.seconds)
        for net in given.nets
        for batch in given.batches
    ]
    show(
        f"Against torchvision on {given.device} ({machine()}, torch {torch.__version__})",
        [heading, *rows],
    )
