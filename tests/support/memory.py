"""Measure the memory of PyTorch's tensors by following each storage from its birth to its death."""

import weakref
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import archdsl
from archdsl.runtime.examples import example_inputs, results


class Peak(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.now = self.most = 0
        self.storages = weakref.WeakSet()
        self.count(tensors)

    def count(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self.storages:
                self.storages.add(storage)
                self.change(storage.nbytes())
                weakref.finalize(storage, self.change, -storage.nbytes())

    def change(self, size):
        self.now += size
        self.most = max(self.most, self.now)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        self.count(results(output))
        return output


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "sgd": torch.optim.SGD,
}


def measured(net, batch, dtype="float32", optimizer="adam", **overrides):
    """In bytes: the weights, the peak in inference without them, and the peak in a training step."""
    dtype = getattr(torch, dtype)
    model = archdsl.load(net, dtype=dtype, **overrides)
    inputs = example_inputs(
        archdsl.check(net, **overrides).flat, batch, torch.device("cpu"), dtype
    )
    state = list(model.state_dict().values())
    weights = Peak(state).most
    with torch.no_grad(), Peak([*state, *inputs]) as inference:
        model.eval()(*inputs)

    optimiser = OPTIMIZERS[optimizer](model.train().parameters())
    with Peak([*state, *inputs]) as training:
        # The second step is the first to start with Adam's moments in place.
        for _ in range(2):
            optimiser.zero_grad()
            sum(map(loss, results(model(*inputs)))).backward()
            optimiser.step()
    return weights, inference.most - weights, training.most


def loss(scores):
    rows = scores.reshape(-1, scores.size(-1))
    return F.cross_entropy(rows, torch.zeros(len(rows), dtype=torch.long))
