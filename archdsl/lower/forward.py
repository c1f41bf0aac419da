"""Write a class's `forward`."""

import ast
from collections.abc import Callable, Collection, Iterator
from itertools import chain, count
from typing import Any

from archdsl.analysis.side_files import constants_file
from archdsl.diagnostics import Span
from archdsl.layers import Formula, Tensor
from archdsl.layers.base import called_with
from archdsl.layers.functions.axes import Several
from archdsl.layers.functions.sources import Stored
from archdsl.lower import dataflow, python
from archdsl.lower.declarations import FormalParameter
from archdsl.lower.members import Members, Submodule
from archdsl.lower.naming import identifier
from archdsl.lower.nesting import Pending, is_in_equation, short_enough, wraps
from archdsl.lower.run_time import MeasuredSize, formula_of, run_time_variables
from archdsl.lower.staging import located
from archdsl.lower.steps import IfStep, LoopStep
from archdsl.lower.translator import Translator
from archdsl.symbols import Unwritable, Variable, variables_of
from archdsl.wiring.circuit import (
    BlockStep,
    GroupStep,
    LayerStep,
    ReuseStep,
    Step,
    Wire,
)


class _ForwardTranslator(Translator):
    """Reads the constructor's variables from `self`, and sizes from their tensors."""

    def __init__(self, members: Members, forward: "Forward") -> None:
        super().__init__(members.generator.function)
        self._members, self._forward = members, forward

    def variable(self, variable: Variable) -> ast.expr:
        if isinstance(variable, MeasuredSize):
            return self._forward.size(variable)
        if variable.value is not None and run_time_variables(variable):
            return self._forward.local(variable)
        if variable in self.names:
            self.used[variable] = None
            return self.declare(variable)
        return self._members.stored_variable(variable)


class Forward:
    """Turns steps into statements, nesting short calls and giving each tensor a variable."""

    def __init__(self, members: Members, local_names: list[Variable]) -> None:
        self._members, self._live = members, members.live
        self._local_names = local_names
        self._translate = _ForwardTranslator(members, self)
        self._variables: dict[Wire, str] = {}
        self._attributes: dict[Wire, ast.expr] = {
            wire: ast.Attribute(python.SELF, name)
            for wire, name in members.constants.buffers.items()
        }
        self._wanted = _branch_names(members.steps)
        self._body: list[ast.stmt] = []
        self._pending: list[Pending] = []
        self._sizes: dict[Any, Wire] = {}
        """Those that the present step reads."""
        self._assigned: set[Variable] = set()
        """The `where` numbers that have been computed on every way to here."""
        self._shapes = _checked_shapes(members)
        self._last_shape = members.graph.inputs[0].shape if members.graph else ()
        self._own: dict[str, Callable[[], ast.expr]] = {
            "training": lambda: ast.Attribute(python.SELF, "training"),
            "dtype": lambda: python.call("float_dtype", python.SELF),
        }

    def begin(
        self,
        inputs: list[Wire],
        reused: Collection[Step],
        numbers: Collection[Variable],
    ) -> None:
        """Declare the parameters."""
        members = self._members
        parameters = members.declaration.forward_parameters
        names = [self._choose(wire, inputs) for wire in inputs]
        parameters += (f"{name.id}: Tensor" for name in names)
        if names:
            self._own["device"] = lambda: ast.Attribute(names[0], "device")
        for step in reused:
            name = Variable(f"shared_{members.slots[step].name}")
            members.local[step] = local = self._translate.declare(name)
            parameters.append(f"{local.id}: nn.Module")
        for number in numbers:
            parameters.append(
                str(FormalParameter(self._translate.declare(number).id, [number]))
            )

    def require_sizes(self, inputs: list[Wire], cause: Span) -> None:
        """Refuse other inputs than those that were checked, since one of their sizes is built in."""
        for wire in inputs:
            sizes = python.parsed(f"{self._variables[wire]}.shape[1:]")
            fits = ast.Compare(sizes, [ast.Eq()], [self._translate(wire.tensor.shape)])
            reason = f"this net takes only the size that it was built for, because of {cause.brief}"
            self._body.append(
                ast.Expr(python.call("torch._assert", fits, ast.Constant(reason)))
            )

    def write(self, keys: list[str]) -> None:
        """Give the class its `forward`. With `keys`, the outputs are returned as a dict."""
        members, outputs = self._members, self._members.outputs
        declaration = members.declaration
        for key, wire in zip(keys, outputs):
            wire.name = key
        self._steps(members.steps)

        if self._pending and not keys and outputs == [self._pending[-1].step.output]:
            self._assign(self._pending[:-1])
            self._add(ast.Return(self._pending[0].value), self._pending[0].step)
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

    def size(self, size: MeasuredSize) -> ast.expr:
        if size not in self._sizes:
            raise Unwritable(size)
        method = ast.Attribute(self._value(self._sizes[size]), "size")
        return python.call(method, ast.Constant(size.dim))

    def local(self, variable: Variable) -> ast.expr:
        """A `where` number that comes from a size. It is computed where it is first needed."""
        name = self._translate.declare(variable)
        if variable not in self._assigned:
            self._body.append(python.assign(name, self._translate(variable.value)))
            self._assigned.add(variable)
        return name

    def _choose(self, wire: Wire, live: Collection[Wire]) -> ast.Name:
        """Choose a variable for a wire, among those that no wire in `live` has and nothing pending reads."""
        held = {self._variables.get(other) for other in live if other is not wire}
        held.update(self._translate.names.values())
        for each in self._pending:
            held.update(getattr(node, "id", None) for node in ast.walk(each.value))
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

    def _assign(self, results: list[Pending]) -> None:
        """Give these pending results to variables."""
        live = self._live[self._pending[-1].step] if results else frozenset()
        for result in list(results):
            self._pending = [each for each in self._pending if each is not result]
            target = self._choose(result.step.output, live | self._live[result.step])
            if ast.dump(target) != ast.dump(result.value):
                self._add(python.assign(target, result.value), result.step)

    def _value(self, wire: Wire) -> ast.expr:
        return self._attributes.get(wire) or ast.Name(self._variables[wire])

    def _read(self, wires: Collection[Wire] = ()) -> list[ast.expr]:
        """Assign every pending result to a variable, and give the expressions for these wires."""
        self._assign(self._pending)
        return list(map(self._value, wires))

    def _operands(
        self, step: Step, wires: list[Wire], repeated: Collection[Wire] = ()
    ) -> tuple[list[ast.expr], int]:
        """The expressions for a step's inputs, and how deeply calls will be nested in its own.

        The step's expression has each wire in `repeated` more than once.
        """
        self._sizes = step.sizes or {}
        needs_variable = {*repeated, *self._sizes.values(), *self._live[step]}
        nested = [
            each
            for each in self._pending
            if wires.count(wire := each.step.output) == 1
            and not (wire in needs_variable or wire.name)
        ]
        if is_in_equation(step) or any(is_in_equation(each.step) for each in nested):
            nested = short_enough(nested, step)
        else:
            nested = [each for each in nested if wraps(step, len(wires), each)]
        # In an equation, one operand may wait while the other is computed.
        waiting = [
            each
            for each in self._pending
            if is_in_equation(each.step)
            and step.equation
            and not (each.step.output.name or each.step.output in dataflow.reads(step))
        ]
        self._assign([each for each in self._pending if each not in nested + waiting])
        self._pending = waiting
        values = {each.step.output: each.value for each in nested}
        depth = 1 + max((each.depth for each in nested), default=0)
        return [values.get(wire) or self._value(wire) for wire in wires], depth

    def _steps(self, steps: list[Step]) -> None:
        skipped: set[Step] = set(self._members.constants.steps.values())
        for position, step in enumerate(steps):
            if step in skipped:
                continue
            with located(step.span):
                pieces = _pieces(steps, position)
                if pieces and skipped.isdisjoint(pieces):
                    self._unpack(pieces)
                    skipped.update(pieces)
                else:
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
        elif isinstance(step, LayerStep) and isinstance(step.layer, Stored):
            stored = self._members.path(step, self._translate)
            if step.layer.init is None:
                words = [self._members.slots[step].name]
                if file := constants_file(step.call.span.source):
                    words.append(f"{file} and the weights")
                stored = python.call("loaded", stored, *map(ast.Constant, words))
            self._attributes[step.output] = stored
        elif isinstance(step, LayerStep) and self._members.is_inline(step):
            formula = formula_of(step)
            assert formula is not None
            self._formula(step, formula)
        elif not (submodule := self._members.submodule(step)):
            self._call(step, step, step.inputs)
        elif submodule.outputs == [step.output] and step.output not in submodule.inputs:
            self._call(step, step, submodule.inputs, submodule)
        else:
            self._sizes = step.sizes or {}
            arguments = [*self._read(submodule.inputs), *self._others(submodule)]
            value = python.call(self._module(step), *arguments)
            self._assign_all(submodule.outputs, value, self._live[step])

    def _assign_all(
        self, wires: list[Wire], value: ast.expr, live: Collection[Wire]
    ) -> None:
        for wire in wires:
            self._variables.pop(wire, None)
        targets: list[ast.expr] = [
            self._choose(wire, live) if wire in live else ast.Name("_")
            for wire in wires
        ]
        self._body.append(python.assign(python.one_or_tuple(targets), value))

    def _unpack(self, pieces: list[LayerStep]) -> None:
        """Write all the results of one call, as in `q, k, v = t.chunk(3)`."""
        last = pieces[-1]
        assert isinstance(last.layer, Several)
        self._formula(last, last.layer.whole_call(last.x))
        self._assign(self._pending[:-1])
        value, wires = self._pending.pop().value, [each.output for each in pieces]
        self._assign_all(wires, value, self._live[last])

    def _others(self, submodule: Submodule) -> list[ast.expr]:
        """What a generated `forward` takes after its tensors."""
        return [
            *map(self._module, submodule.reused),
            *map(self._translate, submodule.numbers),
        ]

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
        self, step: Step, module: Step, inputs: list[Wire], own: Submodule | None = None
    ) -> None:
        operands, depth = self._operands(step, inputs)
        if dataflow.leading_flatten(step, self._members.slots[step].in_sequence):
            operands = [python.call("torch.flatten", operands[0], ast.Constant(1))]
        arguments = [
            self._module(module),
            *operands,
            *(self._others(own) if own else ()),
        ]
        names = step.input_names if isinstance(step, LayerStep) and not own else ()
        self._pending.append(
            Pending(step, called_with(python.call, arguments, names), depth)
        )

    def _formula(self, step: LayerStep, formula: Formula) -> None:
        repeated = [
            wire
            for slot, wire in enumerate(step.inputs)
            if formula.template.count(f"{{{slot}}}") > 1
        ]
        operands, depth = self._operands(step, step.inputs, repeated)
        needed = variables_of(tuple(formula.values.values()))
        # In the order of the spec, not that of PyTorch's arguments.
        for variable in filter(needed.__contains__, self._local_names):
            self.local(variable)
        value = self._translate.formula(formula, operands, self._own)
        self._members.declaration.note(value, step.layer)
        self._pending.append(Pending(step, value, depth))

    def _block(self, steps: list[Step], result: Wire, variable: str) -> list[ast.stmt]:
        """The statements of an arm or a loop's body, which leave its result in `variable`."""
        outer = self._body, self._wanted, dict(self._variables), set(self._assigned)
        self._body, self._wanted = [], self._wanted | {result: variable}
        self._steps(steps)
        self._copy(result, variable)
        body = self._body
        self._body, self._wanted, self._variables, self._assigned = outer
        return body

    def _copy(self, wire: Wire, variable: str) -> None:
        (source,) = self._read([wire])
        if self._variables.get(wire) != variable:
            self._body.append(python.assign(ast.Name(variable), source))

    def _continue_in(self, step: Step, live: Collection[Wire]) -> str:
        """The variable for a step's output: that of its input if nothing else needs it."""
        self._read()
        x = step.inputs[0]
        if x in live or x in self._attributes:
            return self._choose(step.output, live).id
        self._variables[step.output] = self._variables[x]
        return self._variables[x]

    def _branch(self, step: IfStep) -> None:
        variable = self._continue_in(step, self._live[step])
        first, second = (self._block(*arm, variable) for arm in step.arms)
        if list(map(ast.dump, first)) != list(map(ast.dump, second)):
            condition = self._members.flags.get(step, step.condition)
            first = self._translate.branch(condition, first, second)
        self._body += first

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


def _pieces(steps: list[Step], start: int) -> list[LayerStep]:
    """The steps of a `split` or `topk` that starts here, if it has several results."""
    found: list[LayerStep] = []
    for step in map(steps.__getitem__, range(start, len(steps))):
        if not (
            isinstance(step, LayerStep)
            and getattr(step.layer, "piece", None) == len(found)
        ):
            break
        found.append(step)
    is_whole = found[1:] and all(each.inputs == found[0].inputs for each in found)
    return found if is_whole else []


def _branch_names(steps: list[Step]) -> dict[Wire, str]:
    """Where `x`, `y` and `z` would not do, a merge's branches are `branch1`, `branch2` and so on."""
    makers = {step.output: step for step in steps if step.inputs}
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
