"""Hold a report against the module that PyTorch builds and runs."""

import subprocess

import torch
from ruff.__main__ import find_ruff_bin

import archdsl
from archdsl.runtime import examples
from archdsl.runtime.building import Origin, classes_of
from archdsl.runtime.tuning.program import program_of
from archdsl.runtime.tuning.runner import as_module


def inputs_for(report, batch=2, device="cpu", dtype=torch.float32):
    return examples.example_inputs(report.flat, batch, torch.device(device), dtype)


def assert_same_weights(model, report):
    built = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert built == report.flat.state_shapes
    assert sum(parameter.numel() for parameter in model.parameters()) == report.params


def assert_agrees(model, report):
    """The module has the reported weights and shapes, and computes what the checked graph says."""
    assert_same_weights(model, report)
    model.eval().double()
    inputs = inputs_for(report, dtype=torch.float64)
    graph = as_module(program_of(model, Origin(report.flat, classes_of(model))))
    shapes = []
    for module in graph.children():
        module.register_forward_hook(
            lambda _, __, output: shapes.append(tuple(output.shape[1:]))
        )
    with examples.comparable():
        expected = examples.results(graph(*inputs))
        assert shapes == [node.shape for node in report.layers]
        found = examples.results(model(*inputs))
    assert [tuple(tensor.shape[1:]) for tensor in found] == report.outputs
    torch.testing.assert_close(found, expected, equal_nan=True)


def checked_model(text, **overrides):
    report = archdsl.check(text=text, **overrides)
    model = archdsl.load(text=text, **overrides)
    assert_agrees(archdsl.load(text=text, **overrides), report)
    return model


def perturb(model):
    """Move every weight and statistic off its starting value, so that none can hide a fault."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("running_var"):
                tensor.mul_(1 + 0.2 * noise.abs())
            elif tensor.dim() > 1 and tensor.any():
                tensor.mul_(1 + 0.1 * noise)
            else:
                tensor.add_(0.05 * noise)
    return model


def calibrated(model, x):
    """With true statistics in its norms, the signal reaches the end of a freshly made net."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(x)
    return perturb(model).eval()


def assert_same_logits(models, reference, x):
    with torch.no_grad():
        expected = reference(x)
        for model in models:
            assert examples.relative_error(model(x), expected) <= 1e-4
    assert examples.relative_error(expected[0], expected[1]) > 1e-2, (
        "the output hardly depends on the input"
    )


def assert_ruff_clean(source):
    for command in (["check"], ["format", "--check"]):
        arguments = [find_ruff_bin(), *command, "--isolated", "--stdin-filename=net.py"]
        done = subprocess.run(
            arguments, input=source.encode(), capture_output=True, check=False
        )
        assert done.returncode == 0, done.stdout.decode() + source


def classes_in(source):
    """The classes that some generated source defines, in order."""
    names = {"__name__": "generated"}
    exec(source, names)  # noqa: S102
    return [
        value
        for value in names.values()
        if isinstance(value, type) and value.__module__ == "generated"
    ]


def net_class(source):
    """The last class in some generated source, which is the net's."""
    return classes_in(source)[-1]
