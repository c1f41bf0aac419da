"""The classes and functions of one generated file: one for each block, unless its uses differ too much."""

from collections.abc import Hashable
from dataclasses import field, replace
from typing import Any

from archdsl import limits
from archdsl.analysis.report import Report
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.evaluate.plan import Argument, Path
from archdsl.layers import Tensor
from archdsl.lower import dataflow
from archdsl.lower.defaults import block_defaults, net_parameters
from archdsl.lower.drafts import (
    Call,
    Draft,
    assignments,
    derived_defaults,
    refusals,
    signature,
)
from archdsl.lower.expressions import Function, Printer
from archdsl.lower.members import Members
from archdsl.lower.rounds import form_of
from archdsl.lower.staged_evaluator import StagedEvaluator
from archdsl.lower.staged_wiring import StagedWirer
from archdsl.lower.staging import Decisions, Parameter, is_open, open_values
from archdsl.lower.writing import write_class
from archdsl.records import record
from archdsl.symbols import (
    Undecided,
    Variable,
    key_of,
    kind_of,
    known,
    opaque,
    same,
    variables_of,
)
from archdsl.wiring import labels
from archdsl.wiring.circuit import BlockStep, GroupStep, Instance, LayerStep, Step, Wire

_SIZE = "input size"


@record
class _Block:
    """The class of a block, as its callers see it."""

    draft: Draft
    variables: dict[str, Variable]
    """By the name of the value: a parameter, `cin`, or the features of a tensor passed in."""
    inputs: list[bool] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)
    writing: bool = True
    recursive: bool = False


class Library:
    def __init__(self, decisions: Decisions) -> None:
        self.drafts: list[Draft] = []
        """In the order they were finished, so that a class mostly follows those it uses."""
        self.imports: set[str] = set()
        self._decisions = decisions
        self._evaluator = StagedEvaluator(decisions)
        self._wirer = StagedWirer(self._evaluator)
        self._blocks: dict[Hashable, _Block] = {}
        self._functions: dict[Function, Draft] = {}
        self._marks = 0

    def _draft(self, name: str, variant: str = "") -> Draft:
        self._marks += 1
        # Private-use characters: printed strings are ASCII, and no identifier has one.
        return Draft(f"\ue000{self._marks}\ue001", name, variant)

    def require_import(self, module: str) -> None:
        self.imports.add(module)

    def _staged(self, owner: Defined, name: str, value: Any) -> Any:
        """A variable for a parameter, or its value if the class must be made for that value."""
        variable = self._decisions.variable(Parameter(owner, name), kind_of(value))
        if variable is not None:
            return variable
        _require_known(value)
        return value

    def net(self, report: Report) -> tuple[Draft, dict[str, Any]]:
        """The net's class, and the parameters that it could not keep."""
        example = report.sound_circuit()
        net = example.defined
        scope, defaults, fixed = net_parameters(report, self._evaluator)
        variables = list(defaults)
        local_names = self._evaluator.name_locals(scope)
        with self._evaluator.assuming(opaque(*variables)):
            instance = self._wirer.net(net, scope, report.given_input)

        draft, outputs = self._draft(net.name), list(instance.outputs.values())
        members = Members(self, net.name, instance.steps, outputs, example=example)
        draft.parameters = signature(variables, defaults, members.printer)
        if undefaulted := [
            variable
            for variable, each in zip(variables, draft.parameters)
            if each.required
        ]:
            raise Undecided(undefaulted[-1])
        ruled_out = {
            each: self._evaluator.ruled_out.get(each, []) for each in variables
        }
        write_class(
            draft,
            members,
            instance.inputs,
            outputs,
            instance=instance,
            local_names=local_names,
            opening=[
                *derived_defaults(defaults, members.printer),
                *refusals(ruled_out, members.printer),
            ],
        )
        self.drafts.append(draft)
        return draft, fixed

    def block(
        self, use: BlockStep, wants_output: bool, example: Instance | None
    ) -> Call:
        call, defined = use.call, use.call.block
        tensors = [wire.tensor for wire in use.inputs]
        scope = self._evaluator.bind(
            defined, call.arguments, call.span, tensors[0].features
        )
        names = _feature_names(use)
        given = {name: x.features for name, x in zip(names, tensors)} | {
            name: scope.names[name] for name in defined.parameters
        }
        staged = {
            name: self._staged(defined, name, value) for name, value in given.items()
        }
        sized = self._decisions.is_fixed(Parameter(defined, _SIZE))
        if sized:
            _require_known(tuple(x.spatial for x in tensors))
        paths = [()] * wants_output + list(use.taps)
        key = (
            defined,
            call.keep,
            *paths,
            *(
                value.kind if isinstance(value, Variable) else ("fixed", key_of(value))
                for value in staged.values()
            ),
            *((form_of(x), x.spatial if sized else None) for x in tensors),
        )
        if key not in self._blocks:
            # Recursion on a fixed value, stopped only by an open one, would need classes without end.
            undecided = [
                given[name] for name in defined.parameters if not known(given[name])
            ]
            if (
                sum(other.writing for other in self._blocks.values())
                > limits.CALL_DEPTH
            ):
                raise Undecided(*undecided)
            size = Variable(_SIZE, origin=Parameter(defined, _SIZE))
            inputs = [
                x.resized(
                    staged[name], None if sized else (opaque(size) for _ in x.spatial)
                )
                for name, x in zip(names, tensors)
            ]
            self._write_block(key, use, staged, inputs, paths, example)
        block = self._blocks[key]
        block.recursive |= block.writing
        wires = {path: use.taps[path].outside if path else use.output for path in paths}
        return Call(
            block.draft,
            lambda show: _construction(block, given, call, show),
            [wire for wire, used in zip(use.inputs, block.inputs) if used],
            [wires[path] for path in paths],
        )

    def _write_block(
        self,
        key: Hashable,
        use: BlockStep,
        staged: dict[str, Any],
        inputs: list[Tensor],
        paths: list[Path],
        example: Instance | None,
    ) -> None:
        defined = use.call.block
        variables = {
            name: value for name, value in staged.items() if isinstance(value, Variable)
        }
        fixed = [
            value
            for name, value in staged.items()
            if name in defined.parameters and name not in variables
        ]
        block = self._blocks[key] = _Block(
            self._draft(defined.name, _variant(fixed)), variables
        )
        span = defined.node.name.span
        arguments = {name: Argument(staged[name], span) for name in defined.parameters}
        scope = self._evaluator.bind(defined, arguments, span, inputs[0].features)
        local_names = self._evaluator.name_locals(scope)
        with self._evaluator.assuming(opaque(*variables.values())):
            body = self._wirer.plan_of(defined, scope)
            instance = self._wirer.open(
                use.call, scope, inputs[0], list(zip(use.passed, inputs[1:])), body
            )
            outputs = [
                labels.tensor_at(instance.labels, path, use.span)
                if path
                else instance.output
                for path in paths
            ]
        block.inputs = [wire.used or wire in outputs for wire in instance.inputs]

        members = Members(self, defined.name, instance.steps, outputs, example=example)
        defaults = block_defaults(defined, variables, self._evaluator)
        block.draft.parameters = signature(
            list(variables.values()), defaults, members.printer
        )
        block.defaults = {variable.name: value for variable, value in defaults.items()}
        used_inputs = [
            wire for wire, used in zip(instance.inputs, block.inputs) if used
        ]
        write_class(
            block.draft,
            members,
            used_inputs,
            outputs,
            instance=instance,
            local_names=local_names,
        )

        # Input widths are parameters only where they are needed.
        for name, parameter in list(zip(variables, block.draft.parameters)):
            if not (
                name in defined.parameters
                or variables[name] in members.printer.used
                or block.recursive
            ):
                block.draft.parameters.remove(parameter)
                del variables[name]
        block.writing = False
        self.drafts.append(block.draft)

    def anonymous(self, step: Step, outputs: list[Wire], owner: str) -> Call:
        """A class for a merge that takes one place, or for a layer that PyTorch has only as a function."""
        steps: list[Step]
        if isinstance(step, LayerStep):
            draft, steps = self._draft(step.layer.kind), [step]
        else:
            assert isinstance(step, GroupStep)
            draft, steps = (
                self._draft(f"{owner}_{step.label.name if step.label else step.stem}"),
                step.steps,
            )
        members = Members(self, draft.wanted_name, steps, outputs, root=step)
        # The caller cannot read a variable that a loop in here starts.
        sizes = variables_of(tuple(wire.tensor.shape for wire in outputs))
        if hidden := sizes & members.set_by_loops:
            raise Undecided(*hidden)
        inputs, modules = dataflow.reads(step), dataflow.reused_from_outside(step)
        inputs = list(dict.fromkeys(inputs))
        write_class(draft, members, inputs, outputs, modules=modules)
        free = [
            variable
            for variable in members.printer.used
            if variable not in members.set_by_loops
        ]
        draft.parameters = signature(free, {}, members.printer)
        self.drafts.append(draft)
        return Call(
            draft,
            lambda show: f"{draft.mark}({', '.join(map(show, free))})",
            inputs,
            outputs,
            modules,
        )

    def function(self, function: Function) -> str:
        if function not in self._functions:
            draft = self._functions[function] = replace(
                self._draft(function.defined.name), is_function=True
            )
            show = Printer(self.function)
            draft.parameters = signature(function.parameters, {}, show)
            for variable in function.locals:
                show.declare(variable)
            result = f"return {show(function.result)}"
            draft.body = [*assignments(function.locals, show), result]
            draft.returns = "int" if kind_of(function.result) is int else "float"
            self.drafts.append(draft)
        return self._functions[function].mark


def _feature_names(use: BlockStep) -> list[str]:
    """A name for the number of features of each input, apart from those of the parameters."""
    names: list[str] = []
    for wanted in ["cin", *(f"{label.name}_channels" for label in use.passed)]:
        taken = {*names, *use.call.block.parameters}
        names.append(
            next(
                name
                for name in (
                    f"{wanted}{number or ''}" for number in range(len(taken) + 1)
                )
                if name not in taken
            )
        )
    return names


def _require_known(value: Any) -> None:
    """Raise `Undecided` if a value, or a plan within it, still depends on a variable."""
    if is_open(value):
        raise Undecided(*open_values(value))


def _variant(fixed: list[Any]) -> str:
    blocks = [value.block.name for value in fixed if isinstance(value, plan.BlockCall)]
    return "".join(
        blocks
        + [value.entry.name for value in fixed if isinstance(value, plan.LayerCall)]
    )


def _construction(
    block: _Block, given: dict[str, Any], call: plan.BlockCall, show: Printer
) -> str:
    """The call of a block's constructor, with each argument by name if the spec gave it so."""
    arguments, by_name = [], False
    for name, parameter in zip(block.variables, block.draft.parameters):
        value = given[name]
        if not parameter.required and same(value, block.defaults[name]):
            by_name = True
            continue
        by_name |= (
            kind_of(value) is bool
            and known(value)
            or (name in call.arguments and call.arguments[name].named)
        )
        arguments.append(f"{parameter.name}={show(value)}" if by_name else show(value))
    return f"{block.draft.mark}({', '.join(arguments)})"
