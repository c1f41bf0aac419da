"""Write a class's `forward`."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, count
from typing import NamedTuple

from archdsl.layers import Formula
from archdsl.layers.activation import Activation, Softmax
from archdsl.layers.merge import Merge
from archdsl.layers.normalisation import Norm
from archdsl.lower import dataflow
from archdsl.lower.drafts import if_statement, indented
from archdsl.lower.expressions import Printer, unique
from archdsl.lower.members import Members
from archdsl.lower.staged_evaluator import GivenActivation
from archdsl.symbols import Binds, Sym, Variable
from archdsl.wiring.circuit import (
    BlockStep,
    GroupStep,
    IfStep,
    LayerStep,
    LoopStep,
    ReuseStep,
    Step,
    Wire,
    all_steps,
)

_ACTIVATIONS = Activation | GivenActivation
_DEEPEST_CALL = 3
_LONGEST_OPERAND = 48


class _Expression(NamedTuple):
    """A step's result that has not been given to a variable yet, so the next step may wrap it."""

    step: Step
    text: str
    depth: int = 1
    atomic: bool = True


class _ForwardPrinter(Printer):
    """Reads the constructor's variables from `self`."""

    def __init__(self, members: Members) -> None:
        super().__init__(members.library.function)
        self._members = members

    def variable(self, variable: Variable) -> str:
        return (
            super().variable(variable)
            if variable in self.names
            else self._members.stored_variable(variable)
        )


class Forward:
    def __init__(
        self, members: Members, inputs: list[Wire], modules: list[Step]
    ) -> None:
        self._members = members
        self._show = _ForwardPrinter(members)
        self._variables: dict[Wire, str] = {}
        self._lines: list[str] = []
        self._pending: _Expression | None = None
        self._target: tuple[Wire, str] | None = None
        self._nesting = 0
        example = members.example
        self._shapes = (
            {_key(step): step.output.tensor for step in all_steps(example.steps)}
            if example
            else {}
        )
        self._last_shape = example.inputs[0].tensor.shape if example else ()

        self.parameters = [f"{self._assign(wire, inputs)}: Tensor" for wire in inputs]
        for step in modules:
            members.borrowed[step] = self._show.declare(Variable(f"shared_{step.name}"))
            self.parameters.append(f"{members.borrowed[step]}: nn.Module")

    def body(self, outputs: list[Wire], names: list[str] | None = None) -> list[str]:
        """With `names`, the outputs are returned as a dict."""
        for name, wire in zip(names or (), outputs):
            wire.name = name
        self._steps(self._members.steps)
        last = self._pending
        if last and not names and outputs == [last.step.output]:
            return [*self._lines, f"return {last.text}{self._comment(last.step)}"]
        self._flush()
        results = [self._variables[wire] for wire in outputs]
        if names:
            results = [
                f"{{{', '.join(f'{name!a}: {result}' for name, result in zip(names, results))}}}"
            ]
        return [*self._lines, f"return {', '.join(results)}"]

    def _assign(self, wire: Wire, live: Collection[Wire]) -> str:
        """Choose a variable for a wire, among those that no wire in `live` has."""
        held = {
            self._variables.get(other) for other in live if other is not wire
        } | set(self._show.names.values())
        wanted = [self._target[1]] if self._target and self._target[0] is wire else []
        wanted += [unique(wire.name, held.__contains__)] if wire.name else []
        names: Iterator[str] = chain(
            wanted, "xyz", (f"x{number}" for number in count(2))
        )
        self._variables[wire] = name = next(name for name in names if name not in held)
        return name

    def _comment(self, step: Step) -> str:
        tensor = None if self._nesting else self._shapes.get(_key(step))
        if tensor is None or tensor.shape == self._last_shape:
            return ""
        self._last_shape = tensor.shape
        return f"  # {tensor}"

    def _flush(self) -> None:
        if self._pending:
            step, text, _, _ = self._pending
            self._pending = None
            self._lines.append(
                f"{self._assign(step.output, self._members.live(step))} = {text}{self._comment(step)}"
            )

    def _steps(self, steps: list[Step]) -> None:
        members = self._members
        for step in steps:
            if isinstance(step, IfStep):
                if chosen := members.one_module(step):
                    self._call(step, members.path(chosen, self._show), step.inputs)
                else:
                    self._branch(step)
            elif isinstance(step, LoopStep):
                self._cycle(step)
            elif isinstance(step, ReuseStep):
                self._steps(step.steps)
            elif isinstance(step, GroupStep) and step.sequential:
                self._sequential(step)
            elif isinstance(step, LayerStep) and members.is_inline(step):
                formula = step.ask(step.layer.formula)
                assert formula is not None
                self._formula(step, formula, step.inputs)
            else:
                self._module(step)

    def _sequential(self, step: GroupStep) -> None:
        if not dataflow.is_plain_call(step, self._members.live(step)):
            self._steps(step.steps)
        elif step.output is not step.inputs[0]:
            argument = (
                "torch.flatten({0}, 1)" if dataflow.leading_flatten(step) else "{0}"
            )
            self._formula(
                step, Formula(f"{_literal(self._path(step))}({argument})"), step.inputs
            )

    def _path(self, step: Step) -> str:
        path = self._members.path(step, self._show)
        return "super().forward" if path == "self" else path

    def _module(self, step: Step) -> None:
        call = self._members.call(step)
        if call is None:
            assert isinstance(step, LayerStep)
            self._call(step, self._path(step), step.inputs, step.input_names)
            return
        modules = [self._members.path(module, self._show) for module in call.modules]
        if call.outputs == [step.output] and step.output not in call.inputs:
            self._call(step, self._path(step), call.inputs, modules=modules)
            return
        self._flush()
        arguments = ", ".join(
            [*(self._variables[wire] for wire in call.inputs), *modules]
        )
        live = self._members.live(step)
        text = f"{self._path(step)}({arguments})"
        for wire in call.outputs:
            self._variables.pop(wire, None)
        results = ", ".join(
            self._assign(wire, live) if wire in live else "_" for wire in call.outputs
        )
        self._lines.append(f"{results} = {text}")

    def _call(
        self,
        step: Step,
        path: str,
        inputs: list[Wire],
        keywords: Collection[str] = (),
        modules: Collection[str] = (),
    ) -> None:
        prefixes = [""] * (len(inputs) - len(keywords)) + [
            f"{name}=" for name in keywords
        ]
        arguments = [
            *(f"{prefix}{{{number}}}" for number, prefix in enumerate(prefixes)),
            *map(_literal, modules),
        ]
        self._formula(
            step, Formula(f"{_literal(path)}({', '.join(arguments)})"), inputs
        )

    def _formula(self, step: Step, formula: Formula, inputs: list[Wire]) -> None:
        template, inner = formula.template, self._pending
        if not (inner and self._wraps(step, template, inputs, inner)):
            self._flush()
            inner = None
        operands = [
            inner.text if inner and wire is inner.step.output else self._variables[wire]
            for wire in inputs
        ]
        values = {
            name: self._show(
                value, Binds.CHOICE if _is_delimited(name, template) else Binds.SIGN
            )
            for name, value in formula.values.items()
            if f"{{{name}}}" in template
        }
        depth = inner.depth + 1 if inner else 1
        self._pending = _Expression(
            step, template.format(*operands, **values), depth, _is_atomic(template)
        )

    def _wraps(
        self, step: Step, template: str, inputs: list[Wire], inner: _Expression
    ) -> bool:
        """Whether a step takes the pending expression in place, as a person would write it."""
        wire = inner.step.output
        if inputs.count(wire) != 1 or wire in self._members.live(step) or wire.name:
            return False
        slot = str(inputs.index(wire))
        if template.count(f"{{{slot}}}") != 1 or not (
            inner.atomic or _is_delimited(slot, template)
        ):
            return False
        if inner.depth >= _DEEPEST_CALL or len(inner.text) > _LONGEST_OPERAND:
            return False
        before, now = (
            each.layer if isinstance(each, LayerStep) else None
            for each in (inner.step, step)
        )
        if isinstance(before, Norm) and inner.depth == 1:
            return True
        if isinstance(now, Merge):
            return not isinstance(before, Merge)
        if isinstance(now, Norm):
            return before is not None and not isinstance(before, _ACTIVATIONS)
        return isinstance(now, _ACTIVATIONS | Softmax) and not isinstance(
            before, _ACTIVATIONS
        )

    def _block(self, steps: list[Step], result: Wire, variable: str) -> list[str]:
        """The lines of an arm or a loop's body, which leave its result in `variable`."""
        outer = self._lines, self._target, dict(self._variables)
        self._lines, self._target = [], (result, variable)
        self._nesting += 1
        self._steps(steps)
        self._flush()
        lines = self._lines
        if self._variables[result] != variable:
            lines.append(f"{variable} = {self._variables[result]}")
        self._nesting -= 1
        self._lines, self._target, self._variables = outer
        return lines

    def _continue_in(self, step: Step, live: Collection[Wire]) -> str:
        """The variable for a step's output: that of its input if nothing else needs it."""
        x = step.inputs[0]
        if x in live:
            return self._assign(step.output, live)
        self._variables[step.output] = self._variables[x]
        return self._variables[x]

    def _branch(self, step: IfStep) -> None:
        self._flush()
        variable = self._continue_in(step, self._members.live(step))
        first, second = (
            self._block(arm.steps, arm.output, variable) for arm in step.arms
        )
        flag = self._members.flags.get(step)
        self._lines += if_statement(
            Sym(flag, kind=bool) if flag else step.condition, first, second, self._show
        )

    def _cycle(self, step: LoopStep) -> None:
        self._flush()
        needed = {
            *self._members.live(step),
            *(wire for inner in step.steps for wire in dataflow.reads(inner)),
        }
        before = self._variables[step.inputs[0]]
        variable = self._variables[step.carried] = self._continue_in(step, needed)
        if variable != before:
            self._lines.append(f"{variable} = {before}")

        (only, *others), group = step.steps or [step], step.parent
        each_entry = (
            group
            and step.in_sequence
            and group.steps == [step]
            and not others
            and isinstance(only, LayerStep | BlockStep | GroupStep)
        )
        index = Variable("layer") if each_entry else step.index
        with self._show.binding([index]):
            if each_entry:
                self._members.borrowed[only] = self._show(index)
            lines = self._block(step.steps, step.result, variable)
            self._members.borrowed.pop(only, None)
            items = (
                self._path(group)
                if group and each_entry
                else f"range({self._show(step.length)})"
            )
            self._lines += (
                [f"for {self._show.target(index)} in {items}:", *indented(lines)]
                if lines
                else []
            )


def _key(step: Step) -> tuple[str, ...]:
    """Finds the same step in the checker's circuit, which has actual shapes."""
    return (
        tuple(each.name for each in step.lineage()) if step.name else (str(id(step)),)
    )


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _is_delimited(slot: str, template: str) -> bool:
    """Whether any expression may stand in a slot without parentheses."""
    return bool(re.search(rf"[(\[,=:] ?\{{{slot}\}}[)\],:]", template))


def _is_atomic(template: str) -> bool:
    """Whether a template has no operator outside its brackets."""
    while (shorter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", template)) != template:
        template = shorter
    return " " not in template
