"""Write the classes and functions of one file: one for each block, unless its uses differ too much."""

import ast
from collections.abc import Collection, Hashable
from dataclasses import field
from functools import partial
from itertools import count
from typing import Any

from archdsl import limits
from archdsl.analysis.report import Report
from archdsl.diagnostics import Span
from archdsl.diagnostics.words import numbered
from archdsl.evaluate import plan
from archdsl.evaluate.plan import Argument, Path
from archdsl.graph import Graph
from archdsl.layers import Tensor
from archdsl.lower import dataflow, parameters, python
from archdsl.lower.constructor import Constructor
from archdsl.lower.declarations import Declaration
from archdsl.lower.forward import Forward
from archdsl.lower.members import Members, Submodule
from archdsl.lower.numbering import slots_of
from archdsl.lower.rounds import form_of
from archdsl.lower.run_time import ArgumentOrigin, RunTimeVariable, run_time_variables
from archdsl.lower.staged_evaluator import LetFunction, StagedEvaluator
from archdsl.lower.staged_wiring import StagedWirer
from archdsl.lower.staging import Decisions, ParameterOrigin
from archdsl.lower.translator import Translator
from archdsl.records import record
from archdsl.symbols import (
    Unwritable,
    ValueNeeded,
    Variable,
    key_of,
    kind_of,
    known,
    opaque,
    same,
    variables_of,
)
from archdsl.wiring import labels
from archdsl.wiring.circuit import BlockStep, Instance, LayerStep, Step, Wire

_SIZE = "input size"


@record
class _BlockClass:
    """The class of a block, as its callers see it."""

    declaration: Declaration
    variables: dict[str, Variable]
    """By the name of the value: a parameter, `cin`, or the features of a tensor passed in."""
    uses_input: list[bool] = field(default_factory=list)
    defaults: dict[Variable, Any] = field(default_factory=dict)
    is_recursive: bool = False
    numbers: dict[str, Variable] = field(default_factory=dict)
    """The parameters that `forward` takes, since they come from the sizes of tensors."""

    def construction(
        self, given: dict[str, Any], named: Collection[str], translate: Translator
    ) -> ast.Call:
        """The call of its constructor. Those in `named`, and constant flags, go by name."""
        call, by_name = python.call(self.declaration.reference), False
        for (name, variable), parameter in zip(
            self.variables.items(), self.declaration.parameters
        ):
            value = given[name]
            if isinstance(value, Variable):
                value.has_fixed_length |= variable.has_fixed_length
            is_default = not parameter.required and same(value, self.defaults[variable])
            by_name |= is_default or isinstance(value, bool) or name in named
            if not by_name:
                call.args.append(translate(value))
            elif not is_default:
                call.keywords.append(ast.keyword(parameter.name, translate(value)))
        return call


class Generator:
    """One attempt at a file. It raises `Undecided` if more must be built in than `decisions` says."""

    def __init__(self, report: Report, decisions: Decisions) -> None:
        self.declarations: list[Declaration] = []
        """All but the net's, in the order they were finished, so that one mostly follows those it uses."""
        self._report, self._decisions = report, decisions
        self._switches = parameters.idle_switches(report.sound_circuit())
        self._evaluator = StagedEvaluator(decisions)
        self._wirer = StagedWirer(self._evaluator)
        self._blocks: dict[Hashable, _BlockClass] = {}
        self._unfinished: set[_BlockClass] = set()
        self._functions: dict[LetFunction, Declaration] = {}
        self._serials = count()

    def _declare(self, name: str) -> Declaration:
        # Until the file is complete it goes by a number, which no other name in the code can be.
        return Declaration(name, ast.Name(str(next(self._serials))))

    def net(self) -> tuple[Declaration, parameters.NetParameters]:
        report, evaluator = self._report, self._evaluator
        net = report.sound_circuit().defined
        found = parameters.of_net(report, evaluator)
        variables = list(found.defaults)
        local_names = evaluator.name_locals(found.scope)
        with evaluator.assuming(opaque(*variables)):
            instance = self._wirer.net(net, found.scope, report.given_input)

        declaration, outputs = self._declare(net.name), list(instance.outputs.values())
        members = Members(
            self,
            declaration,
            instance.steps,
            slots_of(instance),
            outputs,
            graph=report.flat,
        )
        declaration.parameters = parameters.signature(
            variables, found.defaults, members.translate
        )
        for variable, parameter in zip(variables[::-1], declaration.parameters[::-1]):
            if parameter.required:
                span = net.parameters[variable.name].span
                raise Unwritable(
                    variable, reason="cannot be a default in Python", span=span
                )
        declaration.body = parameters.preamble(
            found.defaults, evaluator.ruled_out, members.translate
        )
        _write_class(
            members,
            instance.inputs,
            instance,
            local_names,
            sized_by=evaluator.built_in_size,
        )
        return declaration, found

    def block(self, use: BlockStep, caller: Members) -> Submodule:
        call, defined = use.call, use.call.block
        tensors = [wire.tensor for wire in use.inputs]
        scope = self._evaluator.bind(
            defined, call.arguments, call.span, tensors[0].features
        )
        names = _feature_names(use)
        given = {name: x.features for name, x in zip(names, tensors)}
        given |= {name: scope.names[name] for name in defined.parameters}
        staged = {
            name: self._staged(ParameterOrigin(defined, name), value)
            for name, value in given.items()
        }
        inputs = [
            self._staged_tensor(x, staged[name], ParameterOrigin(defined, name))
            for name, x in zip(names, tensors)
        ]
        wants_output = use.output in caller.live[use] or not (use.taps and call.keep)
        paths = [()] * wants_output + list(use.taps)
        key = (
            defined,
            call.keep,
            *paths,
            *(
                (type(value), value.kind)
                if isinstance(value, Variable)
                else ("fixed", key_of(value))
                for value in staged.values()
            ),
            *(
                (
                    form_of(x),
                    *(n if known(n) else None for n in x.spatial + (x.batch or ())),
                )
                for x in inputs
            ),
        )
        is_base = not caller.slots[use].name
        if key not in self._blocks:
            # Recursion on a fixed value, stopped only by a variable, would need classes without end.
            if len(self._unfinished) > limits.CALL_DEPTH:
                raise ValueNeeded(*(given[name] for name in defined.parameters))
            graph = caller.graph if is_base else None
            self._write_block(key, use, staged, inputs, paths, graph)
        block = self._blocks[key]
        block.is_recursive |= block in self._unfinished
        named = {name for name, argument in call.arguments.items() if argument.named}
        if is_base:
            # `super().__init__` does not show whose parameters it fills.
            named |= {name for name in given if not isinstance(given[name], Variable)}
        return Submodule(
            block.declaration,
            partial(block.construction, given, named),
            [wire for wire, used in zip(use.inputs, block.uses_input) if used],
            [use.taps[path].outside if path else use.output for path in paths],
            numbers=[given[name] for name in block.numbers],
        )

    def _staged_tensor(
        self, x: Tensor, features: Any, origin: ParameterOrigin
    ) -> Tensor:
        """An input of a block, whose sizes are unknown but for those that its class is made for."""

        def staged(axis: str, size: Any) -> Any:
            own = origin._replace(name=f"{origin.name} {axis}")
            if not self._decisions.is_fixed(own):
                return opaque(Variable(_SIZE, origin=own))
            self._decisions.require_known(own, size)
            return size

        spatial = (staged(f"axis {at}", size) for at, size in enumerate(x.spatial))
        batch = x.batch and tuple(
            staged(f"item {at}", size) for at, size in enumerate(x.batch)
        )
        return x.resized(features, spatial)._replace(batch=batch)

    def _staged(self, origin: ParameterOrigin, value: Any) -> Any:
        """A variable for a block's parameter, or its value if the class is made for that value."""
        late, kind = ArgumentOrigin(*origin), kind_of(value)
        is_parameter = origin.name in origin.owner.parameters
        if (
            is_parameter
            and kind
            and run_time_variables(value)
            and not self._decisions.is_fixed(late)
        ):
            return RunTimeVariable(origin.name, kind, late)
        variable = self._decisions.variable(origin, kind)
        if variable is None or same(value, self._switches.get(origin)):
            self._decisions.require_known(origin, value)
            return value
        return variable

    def _write_block(
        self,
        key: Hashable,
        use: BlockStep,
        staged: dict[str, Any],
        inputs: list[Tensor],
        paths: list[Path],
        graph: Graph | None,
    ) -> None:
        defined, evaluator = use.call.block, self._evaluator
        variables = {
            name: value for name, value in staged.items() if isinstance(value, Variable)
        }
        numbers = {
            name: variables.pop(name)
            for name, value in staged.items()
            if isinstance(value, RunTimeVariable)
        }
        declaration = self._declare(defined.name)
        declaration.traits = [_trait(name, staged[name]) for name in defined.parameters]
        declaration.traits.append(f"{inputs[0].rank}d")
        block = self._blocks[key] = _BlockClass(declaration, variables, numbers=numbers)
        self._unfinished.add(block)

        span = defined.node.name.span
        arguments = {name: Argument(staged[name], span) for name in defined.parameters}
        scope = evaluator.bind(defined, arguments, span, inputs[0].features)
        local_names = evaluator.name_locals(scope)
        with evaluator.assuming(opaque(*variables.values(), *numbers.values())):
            passed = list(zip(use.passed, inputs[1:]))
            body = self._wirer.plan_of(use.call, scope, inputs[0], passed)
            instance = self._wirer.open(use.call, scope, inputs[0], passed, body)
            outputs = [_output_at(path, instance, use) for path in paths]
        block.uses_input = [wire.used or wire in outputs for wire in instance.inputs]
        # A tensor made from a size needs an input's device.
        block.uses_input[0] |= bool(numbers) and not any(block.uses_input)

        members = Members(
            self, declaration, instance.steps, slots_of(instance), outputs, graph=graph
        )
        block.defaults = parameters.of_block(defined, variables, evaluator)
        declaration.parameters = parameters.signature(
            variables.values(), block.defaults, members.translate
        )
        wires = [wire for wire, used in zip(instance.inputs, block.uses_input) if used]
        _write_class(members, wires, instance, local_names, numbers=numbers.values())

        for name, parameter in list(zip(variables, declaration.parameters)):
            if not (variables[name] in members.translate.used or block.is_recursive):
                declaration.parameters.remove(parameter)
                del variables[name]
        self._unfinished.remove(block)
        self.declarations.append(declaration)

    def anonymous(self, step: Step, caller: Members) -> Submodule:
        """A class for a merge that takes one place, or for a layer that PyTorch has only as a function."""
        if isinstance(step, LayerStep):
            declaration = self._declare(step.layer.kind)
        else:
            name = step.label.name if step.label else step.stem
            declaration = self._declare(f"{caller.declaration.wanted_name}_{name}")
        needed = (wire for wire in dataflow.writes(step) if wire in caller.live[step])
        outputs = list(dict.fromkeys([step.output, *needed]))
        steps: list[Step] = [step] if isinstance(step, LayerStep) else step.nested()
        members = Members(self, declaration, steps, caller.slots, outputs, root=step)
        sizes = variables_of(tuple(wire.tensor.shape for wire in outputs))
        if hidden := sizes & members.set_by_loops:
            raise Unwritable(*hidden, reason="has a size that only its own loop knows")
        inputs = list(dict.fromkeys(dataflow.reads(step)))
        reused = dataflow.reused_from_outside(step)
        numbers = dataflow.arguments_read(step)
        _write_class(members, inputs, None, [], reused, numbers)
        free = [
            each for each in members.translate.used if each not in members.set_by_loops
        ]
        declaration.parameters = parameters.signature(free, {}, members.translate)
        self.declarations.append(declaration)
        return Submodule(
            declaration,
            lambda translate: python.call(declaration.reference, *map(translate, free)),
            inputs,
            outputs,
            reused,
            numbers,
        )

    def function(self, function: LetFunction) -> ast.expr:
        if function not in self._functions:
            declaration = self._functions[function] = self._declare(function.name)
            translate = Translator(self.function)
            declaration.is_function = True
            declaration.parameters = parameters.signature(
                function.parameters, {}, translate
            )
            for variable in function.locals:
                translate.declare(variable)
            result = ast.Return(translate(function.result))
            declaration.body = [*translate.assignments(function.locals), result]
            declaration.returns = "int" if kind_of(function.result) is int else "float"
            self.declarations.append(declaration)
        return self._functions[function].reference


def _write_class(
    members: Members,
    inputs: list[Wire],
    instance: Instance | None,
    local_names: list[Variable],
    reused: Collection[Step] = (),
    numbers: Collection[Variable] = (),
    sized_by: Span | None = None,
) -> None:
    """Add the statements of `__init__`, and write `forward`. `instance` is None for an anonymous class."""
    declaration, translate = members.declaration, members.translate
    measured = [each for each in local_names if run_time_variables(each)]
    local_names = [each for each in local_names if not run_time_variables(each)]
    for variable in local_names:
        translate.declare(variable)
    base = members.submodule(instance.alias) if instance and instance.alias else None
    initialise = base.construct(translate) if base else python.call("")
    initialise.func = python.inherited("__init__")
    constructor = Constructor(members)
    statements = [] if base else constructor.statements(members.steps)
    statements += constructor.ties(members.steps) if instance else []
    statements += members.constants.statements()

    is_inherited = base and (base.inputs, base.outputs) == (inputs, members.outputs)
    has_own_arguments = (
        numbers or (base and base.numbers) or any(wire.name for wire in inputs)
    )
    if not is_inherited or has_own_arguments or sized_by:
        keys = list(filter(None, instance.outputs)) if instance else []
        forward = Forward(members, measured)
        forward.begin(inputs, reused, numbers)
        if sized_by:
            forward.require_sizes(inputs, sized_by)
        forward.write(keys)

    stored = [
        python.assign(ast.Attribute(python.SELF, name), translate(variable))
        for variable, name in members.stored.items()
    ]
    declaration.body += [*translate.assignments(local_names), *stored, *statements]
    if base:
        declaration.base = base.declaration
        declaration.body.append(ast.Expr(initialise))
    elif declaration.body:
        declaration.body.insert(0, ast.Expr(initialise))


def _output_at(path: Path, instance: Instance, use: BlockStep) -> Wire:
    if not path:
        return instance.output
    wire = labels.tensor_at(instance.labels, path, use.span)
    wire.name = wire.name or path[-1]
    return wire


def _feature_names(use: BlockStep) -> list[str]:
    """A name for the number of features of each input, apart from those of the parameters."""
    names: list[str] = []
    for wanted in ["cin", *(f"{label.name}_channels" for label in use.passed)]:
        taken = {*names, *use.call.block.parameters}
        names.append(numbered(wanted, taken.__contains__))
    return names


def _trait(name: str, value: Any) -> str:
    """A word for what a class assumes of one of its block's parameters."""
    match value:
        case plan.BlockCall():
            return value.block.name
        case plan.LayerCall():
            return value.entry.name
        case Variable(kind=tuple()):
            return "PerAxis"
        case True:
            return name
        case int() | str() if value is not False:
            return str(value)
    return ""
