"""Build a layer that the checker has refused, to see whether PyTorch refuses it too."""

import pkgutil
import re
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import nn

from archdsl import helpers
from archdsl.layers import DType
from archdsl.wiring.circuit import LayerStep

NAMES = {"torch": torch, "nn": nn, "F": F}
for module in pkgutil.iter_modules(helpers.__path__):
    NAMES |= vars(import_module(f"{helpers.__name__}.{module.name}"))

# PyTorch would run these, but not as their author meant. The language refuses them on purpose.
ON_PURPOSE = [
    "branches of (Add|Sub|Res|Mul)",  # PyTorch broadcasts, from the last axis
    "is empty or lies outside",  # Python's slices are lenient
    "has no use with",
    "PosEmbed holds",
    "(Attention|Sinusoid) cannot split",  # our own modules rely on the checker
    "numbers for 1 features",
    "the mask of|`weight` is|p=causal|`score_bias` is",
    "has no (width|length) axis",
    "would hold one value|needs two positions",  # fails at batch 1, or in training
]


def assert_pytorch_refuses_too(report):
    step = next(iter(report.places.values())).step
    problem = step.problem
    if problem.code in ("layout", "sharing") or any(
        re.search(each, problem.message) for each in ON_PURPOSE
    ):
        return
    assert isinstance(step, LayerStep), problem
    layer, tensors = step.layer, [wire.tensor for wire in step.inputs]
    if len({(tensor.layout, tensor.rank) for tensor in tensors}) > 1 and step.fork:
        return
    inputs = [
        torch.ones(2, *x.shape, dtype=torch.long if x.dtype is DType.INTEGER else None)
        for x in tensors
    ]
    try:
        if module := step.ask(layer.module):
            built = eval(module.target, NAMES)(*module.arguments, **module.keywords)
            output = built(inputs[0], **dict(zip(step.input_names, inputs[1:])))
        else:
            formula = step.ask(layer.formula)
            text = formula.template.format(
                *(f"inputs[{i}]" for i in range(len(inputs))), **formula.values
            )
            output = eval(text, NAMES, {"inputs": inputs})
    except (RuntimeError, ValueError, IndexError, AssertionError, NotImplementedError):
        return
    assert output.numel() == 0, f"PyTorch runs what the checker refuses:\n{problem}"
