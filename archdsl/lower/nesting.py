"""When one call in `forward` is written inside the next, and when it gets a line of its own."""

import ast
from typing import NamedTuple

from archdsl.layers.activation import Activation, Softmax
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.conversions import ReadAs
from archdsl.layers.merge import Merge
from archdsl.layers.normalisation import Norm
from archdsl.lower.staged_evaluator import GivenActivation
from archdsl.wiring.circuit import Step

_ACTIVATIONS = Activation | GivenActivation
_DEEPEST_CALL = 3
_LONGEST_NESTED = 52


class Pending(NamedTuple):
    """A step's result that has not been given to a variable yet, so that a later step may wrap it."""

    step: Step
    value: ast.expr
    depth: int


def is_in_equation(step: Step) -> bool:
    return bool(step.equation) or isinstance(
        getattr(step, "layer", None), TensorFunction
    )


def short_enough(operands: list[Pending], step: Step) -> list[Pending]:
    """The pending operands of a step that fit on its line, the shortest first."""
    room = _LONGEST_NESTED * (1 + isinstance(getattr(step, "layer", None), ReadAs))
    kept = []
    for each in sorted(operands, key=lambda each: len(ast.unparse(each.value))):
        room -= len(ast.unparse(each.value))
        kept += [each] * (room >= 0)
    return kept


def wraps(step: Step, inputs: int, inner: Pending) -> bool:
    """Whether a layer in a chain takes the one before it in place, as a person would write it."""
    if inner.depth >= _DEEPEST_CALL:
        return False
    before, now = (getattr(each, "layer", None) for each in (inner.step, step))
    if isinstance(before, Norm) and inner.depth == 1:
        return True
    if isinstance(now, Merge):
        return not isinstance(before, Merge) and inputs == 2
    if isinstance(before, _ACTIVATIONS):
        return False
    if isinstance(now, Norm):
        return before is not None
    return isinstance(now, _ACTIVATIONS | Softmax)
