"""Compute once, in the constructor, what depends on no input and no weight."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from archdsl.layers import DType
from archdsl.layers.functions.conversions import Cast
from archdsl.layers.functions.indexing import Index
from archdsl.layers.noise import Noise
from archdsl.lower import dataflow, python
from archdsl.lower.run_time import run_time_variables
from archdsl.lower.staging import located
from archdsl.symbols import Variable
from archdsl.wiring.circuit import LayerStep, Step, Wire

if TYPE_CHECKING:
    from archdsl.lower.members import Members

_LONGEST_NESTED = 50


class Constants:
    """The constant steps of one class. Each tensor that `forward` needs of them is a buffer."""

    def __init__(self, members: "Members") -> None:
        self._members = members
        steps = list(_always_run(members.steps))
        self._users: dict[Wire, list[Step]] = defaultdict(list)
        self.steps: dict[Wire, LayerStep] = {}
        """By their outputs, in order."""
        for step in steps:
            if isinstance(step, LayerStep) and self._is_constant(step):
                self.steps[step.output] = step
        for step in steps if self.steps else ():
            for wire in dataflow.reads(step):
                self._users[wire].append(step)
        while late := list(filter(self._must_wait, self.steps)):
            for wire in late:
                del self.steps[wire]
        self.buffers = {
            wire: members.attribute(wire.name or self._name_for(wire))
            for wire in self.steps
            if self._late_users(wire) or wire in members.outputs
        }

    def _is_constant(self, step: LayerStep) -> bool:
        if step.output.tensor.is_batched and not step.inputs:
            return False
        if not all(wire in self.steps for wire in step.inputs):
            return False
        if not self._members.is_inline(step) or isinstance(step.layer, Noise):
            return False
        formula = step.ask(step.layer.formula)
        return (
            formula is not None
            and not run_time_variables(tuple(formula.values.values()))
            and not any(slot in formula.template for slot in ("{training}", "{dtype}"))
        )

    def _name_for(self, wire: Wire) -> str:
        if wire.tensor.dtype is DType.BOOLEAN:
            return "mask"
        layers = (getattr(user, "layer", None) for user in self._users[wire])
        looks_up = any(isinstance(layer, Index) for layer in layers)
        return "index" if looks_up and wire.tensor.dtype is DType.INTEGER else "table"

    def _late_users(self, wire: Wire) -> list[Step]:
        return [user for user in self._users[wire] if user.output not in self.steps]

    def _must_wait(self, wire: Wire) -> bool:
        """Whether a constant has to be computed in `forward`, and not kept as a buffer.

        `model.half()` rounds a buffer, which is harmless only if it is about to be rounded anyway.
        """
        if not all(each in self.steps for each in self.steps[wire].inputs):
            return True
        layers = (getattr(user, "layer", None) for user in self._late_users(wire))
        return wire.tensor.dtype is DType.FLOAT32 and (
            wire in self._members.outputs
            or not all(isinstance(layer, Cast) for layer in layers)
        )

    def statements(self) -> list[ast.stmt]:
        translate = self._members.translate
        statements: list[ast.stmt] = []
        values: dict[Wire, ast.expr] = {}
        for wire, step in self.steps.items():
            formula = step.ask(step.layer.formula)
            assert formula is not None
            with located(step.span):
                value = translate.formula(
                    formula, [values[each] for each in step.inputs], {}
                )
            self._members.declaration.note(value, step.layer)
            uses = sum(each.inputs.count(wire) for each in set(self._users[wire]))
            is_used_again = any(user.output in self.steps for user in self._users[wire])
            is_long = len(ast.unparse(value)) > _LONGEST_NESTED
            if (is_used_again and (uses > 1 or wire.name)) or (is_long and uses):
                name = translate.declare(Variable(wire.name or self._name_for(wire)))
                statements.append(python.assign(name, value))
                value = name
            values[wire] = value
            if wire in self.buffers:
                register = python.call(
                    ast.Attribute(python.SELF, "register_buffer"),
                    ast.Constant(self.buffers[wire]),
                    value,
                    persistent=ast.Constant(False),
                )
                statements.append(ast.Expr(register))
                self._members.declaration.attributes[self.buffers[wire]] = "Tensor"
        return statements


def _always_run(steps: list[Step]) -> Iterator[Step]:
    """These steps, with each `Sequential` opened."""
    for step in steps:
        if dataflow.is_sequential(step):
            yield from _always_run(step.nested())
        else:
            yield step
