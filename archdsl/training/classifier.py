"""A net as a classifier: from pixels of 0 to 255 to logits."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archdsl.analysis.report import Report
from archdsl.analysis.runs import Decoding, Normalisation, Preprocessing
from archdsl.diagnostics import UsageError
from archdsl.graph import Node
from archdsl.layers import Layout
from archdsl.layers.tensor import shape_text
from archdsl.runtime.modules import module_for
from archdsl.training.images import ImageShape, image_shape

_SQUASHING = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}


def image_for(report: Report, classes: int) -> ImageShape:
    """The image that a net takes. Raises `UsageError` unless it gives one score for each class."""
    if len(report.inputs) != 1 or len(report.outputs) != 1:
        raise UsageError(
            f"{report.name} is not a classifier: it must have one input and one output"
        )
    taken = report.flat.inputs[0].tensor
    image = image_shape(taken.shape) if taken.layout is not Layout.IDS else None
    if image is None:
        raise UsageError(
            f"images cannot be brought to {report.name}'s input, {taken}; give one such as --input 3x32x32"
        )
    (shape,) = report.outputs
    if not prod(shape) == max(shape) == classes:
        raise UsageError(
            f"{report.name} gives {shape_text(shape)} outputs, but the data has {classes} classes; "
            f"end it in Linear({classes}), or in Linear(classes) with `classes` as a parameter of the net"
        )
    (output,) = report.flat.outputs.values()
    if not output.tensor.dtype.is_float:
        raise UsageError(
            f"{report.name} gives {output.tensor.dtype.value}s, which have no gradient; "
            "end it in a score for each class"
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


class Classifier(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, report: Report, given: Preprocessing) -> None:
        super().__init__()
        self.net = net
        self._shape = report.inputs[0]
        self._squashing = _last_squashing(report)
        for name, values in [("mean", given.mean), ("std", given.std)]:
            self.register_buffer(
                name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False
            )

    def forward(self, pixels: Tensor) -> Tensor:
        x = ((pixels - self.mean) / self.std).view(-1, *self._shape)
        if self._squashing is None:
            logits: Tensor = self.net(x)
            return logits.flatten(1)
        # It may be a module or a call, at any depth, so its input is caught on the way in.
        last = _LastInput(self._squashing)
        with last:
            self.net(x)
        return last.tensor.flatten(1)


def _last_squashing(report: Report) -> str | None:
    (output,) = report.flat.outputs.values()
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
