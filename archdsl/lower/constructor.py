"""Write a class's `__init__`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from archdsl.lower import dataflow
from archdsl.lower.drafts import if_statement, indented
from archdsl.lower.expressions import variables_in
from archdsl.lower.members import Members, computed_name, member
from archdsl.symbols import Binds, Sym, Variable, known, same
from archdsl.wiring.circuit import (
    Arm,
    BlockStep,
    GroupStep,
    IfStep,
    LayerStep,
    LoopStep,
    ReuseStep,
    Step,
    all_steps,
)

Body = TypeVar("Body")


class Constructor:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._show = members.printer
        self._loops = 0
        groups = [
            step for step in all_steps(members.steps) if isinstance(step, GroupStep)
        ]
        # A flatten that takes no place in a Sequential is done by the Linear after it.
        self._flattened = {
            step.output
            for step in all_steps(members.steps)
            if dataflow.is_unnamed_flatten(step)
            and step not in map(dataflow.leading_flatten, groups)
        }

    def statements(self, steps: list[Step]) -> list[str]:
        return [line for step in steps for line in self._statement(step)]

    def ties(self) -> list[str]:
        lines = []
        repeated = {
            step
            for again in all_steps(self._members.steps)
            if isinstance(again, ReuseStep)
            for step in all_steps(again.steps)
        }
        for step in all_steps(self._members.steps):
            if isinstance(step, LayerStep) and step.tie and step not in repeated:
                embed = "self"
                for inner in (
                    inner for each in step.tie for inner in each.lineage() if inner.name
                ):
                    embed = member(embed, inner, self._show)
                source = step.tie[-1]
                if (
                    isinstance(source, LayerStep)
                    and getattr(source.layer, "init", None) is None
                ):
                    lines.append(f"nn.init.normal_({embed}.weight, std=0.02)")
                lines.append(
                    f"{self._members.path(step, self._show)}.weight = {embed}.weight"
                )
        return list(dict.fromkeys(lines))

    def _statement(self, step: Step) -> list[str]:
        if isinstance(step, ReuseStep) or self._members.is_inline(step):
            return []
        if isinstance(step, IfStep):
            return self._branch(step)
        if isinstance(step, LoopStep):
            return self._cycle(step)
        if (module := self._module(step)) is not None:
            return [self._assignment(step, module)]
        return [
            self._assignment(step, "nn.Sequential()"),
            *self.statements(step.nested()),
        ]

    def _assignment(self, step: Step, module: str) -> str:
        holder = self._members.holder(step, self._show)
        if step.in_sequence:
            return (
                f'{holder}.add_module("{step.name}", {module})'
                if step.label
                else f"{holder}.append({module})"
            )
        if step.label or known(step.number):
            return f"{holder}.{step.name} = {module}"
        return f"{holder}.add_module({computed_name(step, self._show)}, {module})"

    def _module(self, step: Step) -> str | None:
        """The expression that makes a step's module; None for a `Sequential` that needs statements."""
        if call := self._members.call(step):
            return call.construct(self._show)
        if isinstance(step, LayerStep):
            return self._layer(step)
        if not _is_expression(step.nested()):
            return None
        return f"nn.Sequential({', '.join(self._entries(step.nested()))})"

    def _layer(self, step: LayerStep) -> str:
        module = step.ask(step.layer.module)
        assert module is not None
        target = (
            module.target
            if isinstance(module.target, str)
            else self._show(module.target, Binds.INDEX)
        )
        if step.inputs[0] in self._flattened and target == "nn.Linear":
            target = "FlattenLinear"
        if (
            isinstance(module.target, str)
            and "." in target
            and not target.startswith("nn.")
        ):
            self._members.library.require_import(target.rpartition(".")[0])
        text = f"{target}({self._show.arguments(module)})"
        if module.init is None:
            return text
        std = "" if module.init.std is None else f", std={self._show(module.init.std)}"
        return f"{module.init.name}({text}{std})"

    def _entries(self, steps: list[Step]) -> list[str]:
        entries = []
        for step in _placed(steps):
            if isinstance(step, LoopStep):
                header, (entry,) = self._loop(
                    step, Binds.OR, partial(self._entries, step.steps)
                )
                entries.append(f"*({entry} {header})")
            elif isinstance(step, IfStep):
                first, second = (self._entries(arm.steps)[0] for arm in step.arms)
                entries.append(
                    f"{first} if {self._show(step.condition, Binds.OR)} else {second}"
                )
            else:
                entries.append(self._module(step) or "")
        return entries

    def _branch(self, step: IfStep) -> list[str]:
        chosen = self._members.one_module(step)
        if chosen and all(
            _is_expression(each.nested()) or not _is_sequential(each)
            for each in step.nested()
        ):
            first, second = self._each_arm(
                step,
                lambda arm: (
                    self._module(arm.steps[0]) if arm.steps else "nn.Identity()"
                ),
            )
            return [
                self._assignment(
                    chosen,
                    f"{first} if {self._show(step.condition, Binds.OR)} else {second}",
                )
            ]

        arms = self._each_arm(
            step,
            lambda arm: (
                self.statements(arm.steps)
                + self._update(step.running, arm.output.tensor.features)
            ),
        )
        if chosen:
            arms = [
                lines or [self._assignment(chosen, "nn.Identity()")] for lines in arms
            ]
        lines, condition = [], step.condition
        if not (chosen or step.in_sequence or self._loops or _is_simple(condition)):
            flag = self._members.flags[step] = (
                f"self.{self._members.attribute(_flag_name(step))}"
            )
            lines, condition = (
                [f"{flag} = {self._show(condition)}"],
                Sym(flag, kind=bool),
            )
        return lines + if_statement(condition, arms[0], arms[1], self._show)

    def _each_arm(self, step: IfStep, write: Callable[[Arm], Body]) -> list[Body]:
        written = []
        for arm, holds in zip(step.arms, (True, False)):
            with self._show.given(step.condition, holds):
                written.append(write(arm))
        return written

    def _update(self, variable: Variable | None, value: Any) -> list[str]:
        if variable is None or same(value, variable):
            return []
        name, text = self._show.declare(variable), self._show(value)
        in_place = re.fullmatch(rf"{name} (\+|-|\*|//) (\w+)", text)
        return [
            f"{name} {in_place[1]}= {in_place[2]}" if in_place else f"{name} = {text}"
        ]

    def _cycle(self, step: LoopStep) -> list[str]:
        variable, first, following = step.running or (None, None, None)
        start = self._update(variable, first)

        def body() -> list[str]:
            return self.statements(step.steps) + self._update(variable, following)

        header, lines = self._loop(step, Binds.CHOICE, body)
        return [*start, f"{header}:", *indented(lines)] if lines else start

    def _loop(
        self, step: LoopStep, binds: Binds, write_body: Callable[[], Body]
    ) -> tuple[str, Body]:
        self._loops += 1
        own = set(variables_in(step.target))
        with self._show.binding(
            list(dict.fromkeys([*variables_in(step.target), step.index]))
        ):
            body = write_body()
            items = self._show(step.items, binds) if body else ""
            target = step.index if step.target is None else step.target
            if own and step.index not in own and step.index in self._show.used:
                target, items = (step.index, step.target), f"enumerate({items})"
            header = f"for {self._show.target(target)} in {items}"
        self._loops -= 1
        return header, body


def _is_simple(condition: Sym) -> bool:
    """Whether a condition reads well enough in `forward`: a flag, or one variable against a number."""
    return (
        all(known(each) or isinstance(each, Variable) for each in condition.operands)
        and len(condition.variables) == 1
    )


def _is_sequential(step: Step) -> bool:
    return isinstance(step, GroupStep) and step.sequential


def _placed(steps: list[Step]) -> list[Step]:
    """The steps that take a place in a `Sequential`."""
    return [
        step
        for step in steps
        if not (isinstance(step, ReuseStep) or dataflow.is_unnamed_flatten(step))
    ]


def _is_expression(steps: list[Step]) -> bool:
    """Whether the entries of a `Sequential` can be the arguments of its constructor."""

    def is_one_entry(inner: list[Step]) -> bool:
        entries = _placed(inner)
        return (
            len(entries) == 1
            and isinstance(entries[0], LayerStep | BlockStep | GroupStep)
            and not entries[0].label
        )

    for step in _placed(steps):
        if isinstance(step, LoopStep):
            fits = not step.running and is_one_entry(step.steps)
        elif isinstance(step, IfStep):
            fits = all(is_one_entry(arm.steps) for arm in step.arms)
        else:
            fits = not step.label
        if not fits:
            return False
    return True


def _flag_name(step: IfStep) -> str:
    steps = step.arms[0].steps
    if steps and isinstance(steps[-1], LayerStep) and steps[-1].layer.kind == "Res":
        return "residual"
    names = [
        inner.label.name if inner.label else inner.stem for inner in all_steps(steps)
    ]
    return next((f"use_{name.rstrip('_')}" for name in names if name), "skip")
