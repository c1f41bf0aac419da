"""Time a net, plain and optimised."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from archdsl.graph import Node
from archdsl.layers.base import called_with
from archdsl.runtime import examples
from archdsl.runtime.building import origin_of, require_values
from archdsl.runtime.tuning.program import program_of


def seconds(call: Callable[[], object], device: torch.device, budget: float) -> float:
    """The median time of at least three calls, after one to warm up."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < budget:
        start = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def inference(model: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    model.eval()
    return torch.no_grad()(lambda: model(*inputs))


def training_step(model: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    """The forward and backward passes, without an optimiser."""
    if origin := origin_of(model):
        require_values(model, origin.graph)
    model.train()

    def step() -> None:
        model.zero_grad()
        torch.stack(
            [y.square().mean() for y in examples.results(model(*inputs))]
        ).sum().backward()

    return step


def profile(model: nn.Module, inputs: tuple[Tensor, ...]) -> dict[Node, float]:
    """The seconds that each layer of a built model takes alone, in inference."""
    origin = origin_of(model)
    assert origin
    graph, modules = program_of(model.eval(), origin)
    values = dict(zip(graph.inputs, inputs))
    times = {}
    with torch.no_grad():
        for node in graph:
            given = [values[value] for value in node.inputs]
            call = partial(called_with, modules[node], given, node.input_names)
            values[node.output] = call()
            times[node] = seconds(call, inputs[0].device, 0.005)
            for value in set(node.inputs):
                if graph.users(value)[-1] is node:
                    del values[value]
    return times
