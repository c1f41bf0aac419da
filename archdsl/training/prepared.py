"""A net with what goes around it: from the data's own values to logits or scaled numbers."""

from collections.abc import Callable
from contextlib import nullcontext
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.advice.review import review_one
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.runs import Decoding, Normalisation, Preprocessing, Recipe
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.graph import Node, Value
from archdsl.layers import DType, Layout
from archdsl.layers.tensor import shape_text
from archdsl.runtime.modules import module_for
from archdsl.training.images import ImageShape, image_shape

_SQUASHING = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}


def with_classes(
    target: Target, overrides: Overrides, count: int | None
) -> tuple[Report, Overrides]:
    """The checked net, with its `classes` parameter, if it has one, set to `count`."""
    report = review_one(target, overrides)
    if count and report.circuit and "classes" in report.circuit.defined.parameters:
        overrides = overrides.over(Overrides({"classes": Expression(str(count))}))
        report = review_one(target, overrides)
    report.sound_circuit()
    return report, overrides.over(target.saved)


def output_of(report: Report) -> Value:
    outputs = report.flat.outputs
    if len(outputs) > 1 and "logits" not in outputs:
        raise UsageError(
            f"{report.name} gives {listed(outputs)}, so it is unclear what to train; "
            "end it in one output, or name one `logits`"
        )
    output = outputs.get("logits") or next(iter(outputs.values()))
    if not output.tensor.dtype.is_float:
        raise UsageError(
            f"{report.name} gives {output.tensor.dtype.value}s, which have no gradient; "
            "end it in a score for each class"
        )
    return output


def image_input(report: Report) -> ImageShape:
    taken, *others = (x.tensor for x in report.flat.inputs)
    if others:
        raise UsageError(
            f"{report.name} has several inputs, and an image is one; give the data as an .npz file"
        )
    image = image_shape(taken.shape) if taken.layout is not Layout.IDS else None
    if image is None:
        raise UsageError(
            f"images cannot be brought to {report.name}'s input, {taken}; give one such as --input 3x32x32"
        )
    return image


def image_for(report: Report, classes: int) -> ImageShape:
    """The image that a net takes. Raises `UsageError` unless its outputs suit the classes."""
    image, shape = image_input(report), output_of(report).shape
    if not (prod(shape) == max(shape) == classes or (prod(shape), classes) == (1, 2)):
        raise UsageError(
            f"{report.name} gives {shape_text(shape)} outputs, but the data has {classes} classes; "
            f"end it in Linear({classes}), or in Linear(classes) with `classes` as a parameter of the net"
        )
    return image


def preprocessing(
    image: ImageShape, decoding: Decoding, normalisation: Normalisation
) -> Preprocessing:
    if {len(normalisation.mean), len(normalisation.std)} - {1, image[0]}:
        raise UsageError(
            f"--mean and --std must have one value, or one for each of the input's {image[0]} channels"
        )
    return Preprocessing(
        image=image,
        resize=decoding.resize,
        white=decoding.white,
        mean=normalisation.mean,
        std=normalisation.std,
    )


class PreparedNet(nn.Module):
    """A net behind the preparation of its inputs.

    It gives numbers as [batch, numbers], and logits as [batch, positions, classes].
    """

    mean: Tensor | None
    std: Tensor | None

    def __init__(self, net: nn.Module, report: Report, recipe: Recipe) -> None:
        super().__init__()
        self.net, self._task = net, recipe.task
        self._inputs = [value.tensor for value in report.flat.inputs]
        self._output = output_of(report).tensor
        self._squashing = None if recipe.task == "numbers" else _last_squashing(report)
        given, unit, axes = (
            recipe.scaling,
            1,
            self._inputs[0].rank * (self._inputs[0].feature_axis == 1),
        )
        if recipe.preprocessing:
            given, unit, axes = recipe.preprocessing, 255, 2
        for name in ("mean", "std"):
            values = (
                None
                if given is None
                else unit * torch.tensor(getattr(given, name)).view(-1, *[1] * axes)
            )
            self.register_buffer(name, values, persistent=False)

    def inputs(self, *raw: Tensor) -> list[Tensor]:
        """What the net itself takes."""
        if self.mean is not None and self.std is not None:
            raw = ((raw[0] - self.mean) / self.std,)
        return [
            (x if taken.dtype is DType.INTEGER else x.float()).reshape(
                len(x), *taken.shape
            )
            for x, taken in zip(raw, self._inputs)
        ]

    def forward(self, *raw: Tensor) -> Tensor:
        # A last softmax may be a module or a call, at any depth, so its input is caught on the way in.
        last = _LastInput(self._squashing) if self._squashing else None
        with last or nullcontext():
            found = self.net(*self.inputs(*raw))
        y: Tensor = (
            found.get("logits", next(iter(found.values())))
            if isinstance(found, dict)
            else found
        )
        y = last.tensor.reshape(y.shape) if last else y
        if self._task == "numbers":
            return y.reshape(len(y), -1)
        if self._task == "class":
            y = y.reshape(len(y), 1, -1)
        else:
            y = y.movedim(self._output.feature_axis, -1).reshape(
                len(y), -1, self._output.features
            )
        # One output is the log-odds of the second of two classes.
        return F.pad(y, (1, 0)) if y.size(-1) == 1 else y


def _last_squashing(report: Report) -> str | None:
    output = output_of(report)
    node = output.producer
    while node and _keeps_the_order(node):
        node = node.inputs[0].producer
    return _SQUASHING.get(node.kind) if node else None


def _keeps_the_order(node: Node) -> bool:
    """Whether it gives the scores as it gets them, with at most other axes of size 1."""
    if node.kind not in ("Rearrange", "[]"):
        return node.kind in ("Flatten", "Reshape", "Id", "read_as", "unfold")
    # Either can also reorder, so the answer is read off the places themselves.
    if node.inputs[1:] or prod(node.x.shape) != prod(node.shape):
        return False
    places = torch.arange(prod(node.shape))
    moved = module_for(node, {})(places.view(1, *node.x.shape))
    return torch.equal(moved.flatten(), places)


class _LastInput(TorchFunctionMode):
    tensor: Tensor

    def __init__(self, function: str) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ == self._function:
            self.tensor = args[0]
        return func(*args, **kwargs or {})
