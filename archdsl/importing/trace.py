"""What one run of a PyTorch model did, in the language's layers."""

from dataclasses import field
from typing import Any

import torch
from torch import nn

from archdsl.diagnostics import UsageError
from archdsl.layers import Tensor
from archdsl.records import record

BATCH = 2
DROPOUTS = ("DO", "DropPath")


class ImportRefused(UsageError):
    """The model does something that the language cannot say."""


class Lacking(Exception):
    """An operation has no layer. The message finishes "the language has no …"."""


def refusal(what: str, place: str, cure: str) -> ImportRefused:
    return ImportRefused(f"{what}:\n{place}\n{cure}")


@record
class Frame:
    """One call of a module. A `ModuleList`, which is never called, has one for each run of its entries."""

    module: nn.Module
    name: str
    called: bool = True


@record
class Value:
    tensor: Tensor
    op: "Op | None" = None
    name: str = ""
    """For an input of the model."""


@record
class Op:
    kind: str
    arguments: dict[str, Any]
    inputs: list[Value]
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """By their names in the layer that will hold them."""
    frames: tuple[Frame, ...] = ()
    place: str = ""
    """The line of the model that ran it, for messages."""
    like: Value | None = None
    """The earlier value whose size it resizes to."""
    output: Value = field(init=False)
    seen: torch.Tensor | None = None
    """A fingerprint of the output, for the proof."""

    @property
    def path(self) -> str:
        return ".".join(frame.name for frame in self.frames)

    @property
    def operands(self) -> list[Value]:
        return [*self.inputs, self.like] if self.like else self.inputs


@record
class Trace:
    """One run of a model."""

    inputs: list[Value]
    ops: list[Op]
    outputs: dict[str, Value]
