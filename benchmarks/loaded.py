"""A loaded model against torchvision's hand-written one, with the optimised model beside them."""

import argparse
import copy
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


def without_in_place_relu(model):
    """As archdsl writes it: ReLU makes a new tensor, so hooks on the layer before it are safe."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = False
    return model


def compare(net, batch, device, seconds):
    shipped = torchvision.models.get_model(net.removesuffix("_torchvision")).to(device)
    loaded = archdsl.load(net, device=device, weights=shipped.state_dict())
    models = {
        "written": without_in_place_relu(shipped),
        "loaded": loaded,
        "in place": shipped,
    }
    x = torch.randn(batch, 3, 224, 224, device=device)
    everyone = models | {"optimised": archdsl.optimize(loaded, batch=batch)}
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
    return [
        _row(f"{net}, {batch}", times) for times in (inference, race(steps, seconds))
    ]


def _row(title, times):
    written = times.pop("written")
    return [
        title,
        ms(written),
        *(f"{each / written - 1:+.1%}" for each in times.values()),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seconds", type=float, default=5)
    given = parser.parse_args()
    inference, training = zip(
        *(
            compare(net, batch, given.device, given.seconds)
            for net in given.nets
            for batch in given.batches
        )
    )
    heading = ["Net, batch", "Hand-written, ms", "Loaded", "In-place ReLU"]
    print(f"{machine()}, torch {torch.__version__}, {given.device}")
    show(
        "Inference: time against the hand-written model",
        [[*heading, "Optimised"], *inference],
    )
    show("One training step", [heading, *training])
