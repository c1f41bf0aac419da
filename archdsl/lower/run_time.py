"""Numbers that generated code reads from its tensors in `forward`, so that it takes any size."""

from typing import Any, NamedTuple

from archdsl.diagnostics import Span
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.symbols import Variable, variables_of


class SizeOrigin(NamedTuple):
    """The origin of one size in the `t.shape` that is written at `span`."""

    span: Span
    axis: int


class ArgumentOrigin(NamedTuple):
    """The origin of a block's parameter that gets its value in `forward`."""

    owner: Defined
    name: str


class RunTimeVariable(Variable):
    """A number that the constructor cannot know. If it needs one, that is built in."""


class MeasuredSize(RunTimeVariable):
    """The size of a tensor along `dim`, as PyTorch counts."""

    def __init__(self, origin: SizeOrigin, ref: plan.Ref, dim: int) -> None:
        super().__init__("size", origin=origin)
        self.ref, self.dim = ref, dim


def run_time_variables(value: Any) -> list[RunTimeVariable]:
    return [each for each in variables_of(value) if isinstance(each, RunTimeVariable)]
