"""Numbers that generated code reads from its tensors in `forward`, so that it takes any size."""

from typing import Any, NamedTuple

from archdsl.diagnostics import Span
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.layers import Formula, Module
from archdsl.symbols import Variable, variables_of
from archdsl.wiring.circuit import BlockStep, LayerStep, Step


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


def run_time_arguments(step: Step) -> list[RunTimeVariable]:
    """The sizes that only `forward` knows, among the arguments of a layer or a block."""
    if isinstance(step, LayerStep):
        return run_time_variables(tuple(vars(step.layer).values()))
    if isinstance(step, BlockStep):
        given = step.call.arguments.values()
        return run_time_variables(tuple(each.value for each in given))
    return []


def formula_of(step: LayerStep) -> Formula | None:
    layer = step.layer
    return step.ask(layer.functional if run_time_arguments(step) else layer.formula)


def module_of(step: LayerStep) -> Module | None:
    """A step's module.

    None if it has none, or if a formula spares the constructor a size that it cannot know.
    """
    if run_time_arguments(step) and formula_of(step):
        return None
    return step.ask(step.layer.module)
