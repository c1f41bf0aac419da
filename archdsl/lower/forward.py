"""Write a class's `forward`."""

import ast
from collections.abc import Collection, Iterator
from itertools import chain, count
from typing import NamedTuple

from archdsl.layers import Tensor
from archdsl.layers.activation import Activation, Softmax
from archdsl.layers.base import called_with
from archdsl.layers.merge import Merge
from archdsl.layers.normalisation import Norm
from archdsl.lower import dataflow, python
from archdsl.lower.members import Members
from archdsl.lower.naming import identifier
from archdsl.lower.staged_evaluator import GivenActivation
from archdsl.lower.staging import located
from archdsl.lower.steps import IfStep, LoopStep
from archdsl.lower.translator import Translator
from archdsl.symbols import Variable
from archdsl.wiring.circuit import (
    BlockStep,
    GroupStep,
    LayerStep,
    ReuseStep,
    Step,
    Wire,
)

_ACTIVATIONS = Activation | GivenActivation
_DEEPEST_CALL = 3


class _Pending(NamedTuple):
    """A step's result that has not been given to a variable yet, so the next step may wrap it."""

    step: Step
    value: ast.expr
    depth: int


class _ForwardTranslator(Translator):
    """Reads the constructor's variables from `self`."""

    def __init__(self, members: Members) -> None:
        super().__init__(members.generator.function)
        self._members = members

    def variable(self, variable: Variable) -> ast.expr:
        if variable in self.names:
            return super().variable(variable)
        return self._members.stored_variable(variable)


class Forward:
    """Turns steps into statements, nesting short calls and giving each tensor a variable."""

    def __init__(self, members: Members) -> None:
        self._members, self._live = members, members.live
        self._translate = _ForwardTranslator(members)
        self._variables: dict[Wire, str] = {}
        self._wanted = _branch_names(members.steps)
        self._body: list[ast.stmt] = []
        self._pending: _Pending | None = None
        self._shapes = _checked_shapes(members)
        self._last_shape = members.graph.inputs[0].shape if members.graph else ()

    def write(
        self, inputs: list[Wire], reused: Collection[Step], keys: list[str]
    ) -> None:
        """Give the class its `forward`. With `keys`, the outputs are returned as a dict."""
        members, outputs = self._members, self._members.outputs
        declaration = members.declaration
        parameters = declaration.forward_parameters
        parameters += (f"{self._choose(wire, inputs).id}: Tensor" for wire in inputs)
        for step in reused:
            name = Variable(f"shared_{members.slots[step].name}")
            members.local[step] = local = self._translate.declare(name)
            parameters.append(f"{local.id}: nn.Module")
        for key, wire in zip(keys, outputs):
            wire.name = key
        self._steps(members.steps)

        last = self._pending
        if last and not keys and outputs == [last.step.output]:
            self._add(ast.Return(last.value), last.step)
        else:
            results = self._read(outputs)
            named = ast.Dict(list(map(ast.Constant, keys)), results)
            self._body.append(
                ast.Return(named if keys else python.one_or_tuple(results))
            )
        several = f"tuple[{', '.join(['Tensor'] * len(outputs))}]"
        declaration.returns = (
            "dict[str, Tensor]" if keys else several if outputs[1:] else "Tensor"
        )
        declaration.forward = self._body

    def _choose(self, wire: Wire, live: Collection[Wire]) -> ast.Name:
        """Choose a variable for a wire, among those that no wire in `live` has."""
        held = {self._variables.get(other) for other in live if other is not wire}
        held.update(self._translate.names.values())
        wanted = [self._wanted[wire]] if wire in self._wanted else []
        wanted += [identifier(wire.name, held.__contains__)] if wire.name else []
        names: Iterator[str] = chain(wanted, "xyz", (f"x{n}" for n in count(2)))
        self._variables[wire] = name = next(name for name in names if name not in held)
        self._translate.reserved.add(name)
        return ast.Name(name)

    def _add(self, statement: ast.stmt, step: Step) -> None:
        """Add the statement that ends with a step, with its shape as a comment if that is new."""
        self._body.append(statement)
        tensor = self._shapes.get(step)
        if tensor and tensor.shape != self._last_shape:
            self._last_shape = tensor.shape
            self._members.declaration.comments[statement] = str(tensor)

    def _read(self, wires: Collection[Wire] = ()) -> list[ast.expr]:
        """Assign the pending result to a variable, and give the variables of these wires."""
        if self._pending:
            (step, value, _), self._pending = self._pending, None
            target = self._choose(step.output, self._live[step])
            self._add(python.assign(target, value), step)
        return [ast.Name(self._variables[wire]) for wire in wires]

    def _operands(self, step: Step, wires: list[Wire]) -> tuple[list[ast.expr], int]:
        """The expressions for a step's inputs, and how deeply calls will be nested in its own."""
        inner = self._pending
        if not (inner and self._wraps(step, wires, inner)):
            return self._read(wires), 1
        self._pending = None
        return [
            inner.value
            if wire is inner.step.output
            else ast.Name(self._variables[wire])
            for wire in wires
        ], inner.depth + 1

    def _wraps(self, step: Step, inputs: list[Wire], inner: _Pending) -> bool:
        """Whether a step takes the pending expression in place, as a person would write it."""
        wire = inner.step.output
        if inputs.count(wire) != 1 or wire in self._live[step] or wire.name:
            return False
        if inner.depth >= _DEEPEST_CALL:
            return False
        before, now = (getattr(each, "layer", None) for each in (inner.step, step))
        if isinstance(before, Norm) and inner.depth == 1:
            return True
        if isinstance(now, Merge):
            return not isinstance(before, Merge) and len(inputs) == 2
        if isinstance(before, _ACTIVATIONS):
            return False
        if isinstance(now, Norm):
            return before is not None
        return isinstance(now, _ACTIVATIONS | Softmax)

    def _steps(self, steps: list[Step]) -> None:
        for step in steps:
            with located(step.span):
                self._step(step)

    def _step(self, step: Step) -> None:
        if isinstance(step, IfStep):
            if chosen := self._members.one_module(step):
                self._call(step, chosen, step.inputs)
            else:
                self._branch(step)
        elif isinstance(step, LoopStep):
            self._loop(step)
        elif isinstance(step, ReuseStep):
            self._steps(step.steps)
        elif dataflow.is_sequential(step):
            if not dataflow.is_plain_call(step, self._live[step]):
                self._steps(step.nested())
            elif step.output is not step.inputs[0]:
                self._call(step, step, step.inputs)
        elif isinstance(step, LayerStep) and self._members.is_inline(step):
            self._formula(step)
        elif not (submodule := self._members.submodule(step)):
            self._call(step, step, step.inputs)
        elif submodule.outputs == [step.output] and step.output not in submodule.inputs:
            self._call(step, step, submodule.inputs, submodule.reused)
        else:
            arguments = [
                *self._read(submodule.inputs),
                *map(self._module, submodule.reused),
            ]
            value, live = python.call(self._module(step), *arguments), self._live[step]
            for wire in submodule.outputs:
                self._variables.pop(wire, None)
            targets: list[ast.expr] = [
                self._choose(wire, live) if wire in live else ast.Name("_")
                for wire in submodule.outputs
            ]
            self._body.append(python.assign(python.one_or_tuple(targets), value))

    def _module(self, step: Step) -> ast.expr:
        """The expression for a step's module. One whose name is computed is first put in a variable."""
        path = self._members.path(step, self._translate)
        if path is python.SELF:
            return python.inherited("forward")
        if not isinstance(path, ast.Call):
            return path
        local = self._translate.declare(Variable((step.stem or "").rstrip("_")))
        self._body.append(python.assign(local, path))
        return local

    def _call(
        self,
        step: Step,
        module: Step,
        inputs: list[Wire],
        reused: Collection[Step] = (),
    ) -> None:
        operands, depth = self._operands(step, inputs)
        if dataflow.leading_flatten(step, self._members.slots[step].in_sequence):
            operands = [python.call("torch.flatten", operands[0], ast.Constant(1))]
        arguments = [self._module(module), *operands, *map(self._module, reused)]
        names = step.input_names if isinstance(step, LayerStep) else ()
        self._pending = _Pending(
            step, called_with(python.call, arguments, names), depth
        )

    def _formula(self, step: LayerStep) -> None:
        formula = step.ask(step.layer.formula)
        assert formula is not None
        operands, depth = self._operands(step, step.inputs)
        value = python.filled(
            formula.template,
            lambda slot: (
                operands[slot]
                if isinstance(slot, int)
                else self._translate(formula.values[slot])
            ),
        )
        self._pending = _Pending(step, value, depth)

    def _block(self, steps: list[Step], result: Wire, variable: str) -> list[ast.stmt]:
        """The statements of an arm or a loop's body, which leave its result in `variable`."""
        outer = self._body, self._wanted, dict(self._variables)
        self._body, self._wanted = [], self._wanted | {result: variable}
        self._steps(steps)
        self._copy(result, variable)
        body = self._body
        self._body, self._wanted, self._variables = outer
        return body

    def _copy(self, wire: Wire, variable: str) -> None:
        (source,) = self._read([wire])
        if self._variables[wire] != variable:
            self._body.append(python.assign(ast.Name(variable), source))

    def _continue_in(self, step: Step, live: Collection[Wire]) -> str:
        """The variable for a step's output: that of its input if nothing else needs it."""
        self._read()
        x = step.inputs[0]
        if x in live:
            return self._choose(step.output, live).id
        self._variables[step.output] = self._variables[x]
        return self._variables[x]

    def _branch(self, step: IfStep) -> None:
        variable = self._continue_in(step, self._live[step])
        first, second = (self._block(*arm, variable) for arm in step.arms)
        condition = self._members.flags.get(step, step.condition)
        self._body += self._translate.branch(condition, first, second)

    def _loop(self, step: LoopStep) -> None:
        reads = (wire for inner in step.steps for wire in dataflow.reads(inner))
        variable = self._continue_in(step, {*self._live[step], *reads})
        self._variables[step.carried] = variable
        self._copy(step.inputs[0], variable)

        # A loop that fills a whole Sequential with one module a round runs over that Sequential.
        group, in_sequence, _, _ = self._members.slots[step]
        (only, *others), translate = step.steps or [step], self._translate
        is_module = isinstance(only, LayerStep | BlockStep | GroupStep)
        fills_group = group and in_sequence and group.steps == [step]
        group = group if fills_group and is_module and not others else None
        index = Variable("layer") if group else step.counter.variable
        with translate.binding(index):
            if group:
                self._members.local[only] = translate(index)
            body = self._block(step.steps, step.result, variable)
            self._members.local.pop(only, None)
            items = self._module(group) if group else translate.range(step.counter)
            self._body += python.for_loop(translate.target(index), items, body)


def _branch_names(steps: list[Step]) -> dict[Wire, str]:
    """Where `x`, `y` and `z` would not do, a merge's branches are `branch1`, `branch2` and so on."""
    makers = {step.output: step for step in steps}
    names = {}
    for step in steps:
        if isinstance(step, LayerStep) and step.fork and len(step.inputs) > 2:
            for number, wire in enumerate(step.inputs, start=1):
                while wire in makers and wire is not step.fork[1] and not wire.name:
                    names[wire] = f"branch{number}"
                    wire = makers.pop(wire).inputs[0]
    return names


def _checked_shapes(members: Members) -> dict[Step, Tensor]:
    """What the checker found each step to give. A step in an `if` or a loop has no one shape."""
    graph = members.graph
    if graph is None:
        return {}
    by_path = {node.name: node.tensor for node in graph.nodes}
    for region, outputs in graph.region_outputs.items():
        if region.attribute:
            by_path.setdefault(region.path, outputs[""].tensor)
    paths = [(step, members.slots[step].name) for step in members.steps]
    for step, path in paths:
        if isinstance(step, GroupStep):
            paths += (
                (each, f"{path}.{members.slots[each].name}") for each in step.steps
            )
    return {step: by_path[path] for step, path in paths if path in by_path}
