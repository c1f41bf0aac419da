"""Write the statements of `__init__` that make a class's modules."""

import ast
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

from archdsl.layers.functions.sources import Stored
from archdsl.lower import dataflow, python
from archdsl.lower.members import Members, member, name_of
from archdsl.lower.numbering import lineage, slots_of
from archdsl.lower.staging import located, symbols_in
from archdsl.lower.steps import Arm, IfStep, LoopStep, variables_in
from archdsl.lower.translator import StoredFlag
from archdsl.symbols import Sym, Unwritable, Variable, known, same
from archdsl.wiring.circuit import (
    BlockStep,
    GroupStep,
    LayerStep,
    MixtureStep,
    ReuseStep,
    Step,
    all_steps,
)


class Constructor:
    """Makes each module with one expression where it can, and with loops and `if`s where it must."""

    def __init__(self, members: Members) -> None:
        self._members, self._slots = members, members.slots
        self._translate = members.translate
        self._loops = 0
        every = list(all_steps(members.steps))
        leading = {
            dataflow.leading_flatten(step, self._slots[step].in_sequence)
            for step in every
        }
        # A flatten that takes no place in a Sequential is done by the Linear after it.
        self._flattened = {
            step.output
            for step in every
            if dataflow.is_unnamed_flatten(step) and step not in leading
        }

    def statements(self, steps: list[Step]) -> list[ast.stmt]:
        statements = []
        for step in _placed(steps):
            with located(step.span):
                statements += self._statements(step)
        return statements

    def ties(self, steps: list[Step]) -> list[ast.stmt]:
        """The statements that give each tied `Linear` the weight of its `Embed`."""
        statements: dict[str, ast.stmt] = {}
        for step in _placed(steps):
            found = (
                self._tie(step)
                if isinstance(step, LayerStep)
                else self.ties(step.nested())
            )
            statements |= {ast.dump(each): each for each in found}
        return list(statements.values())

    def _tie(self, step: LayerStep) -> list[ast.stmt]:
        if not step.tie:
            return []
        embed: ast.expr = python.SELF
        slots = self._slots
        for each in step.tie:
            for inner in lineage(each, slots):
                embed = member(embed, inner, slots[inner], self._translate)
            slots = slots_of(each.instance) if isinstance(each, BlockStep) else slots
        weight = ast.Attribute(embed, "weight")
        own = ast.Attribute(self._members.path(step, self._translate), "weight")
        if isinstance(each, LayerStep) and getattr(each.layer, "init", None):
            return [python.assign(own, weight)]
        fill = python.call("nn.init.normal_", weight, std=ast.Constant(0.02))
        return [ast.Expr(fill), python.assign(own, weight)]

    def _statements(self, step: Step) -> list[ast.stmt]:
        if self._members.is_inline(step):
            return []
        if isinstance(step, LayerStep) and isinstance(step.layer, Stored):
            return [self._stored(step, step.layer)]
        if isinstance(step, IfStep):
            return self._branch(step)
        if isinstance(step, LoopStep):
            return self._loop(step)
        if _is_expression(step):
            return [self._assignment(step, self._module(step))]
        entries = _placed(step.nested())
        first = list(map(self._module, takewhile(_is_argument, entries)))
        start = self._assignment(step, python.call("nn.Sequential", *first))
        return [start, *self.statements(entries[len(first) :])]

    def _stored(self, step: LayerStep, layer: Stored) -> ast.stmt:
        holder, name = (
            self._members.holder(step, self._translate),
            self._slots[step].name,
        )
        value = self._translate.formula(layer.first_value(), [], {})
        if layer.is_learned:
            return python.assign(
                ast.Attribute(holder, name), python.call("nn.Parameter", value)
            )
        if holder is python.SELF:
            self._members.declaration.attributes[name] = "Tensor"
        return _method(holder, "register_buffer", ast.Constant(name), value)

    def _mixture(self, step: MixtureStep) -> ast.expr:
        members, translate = self._members.of_expert(step), self._translate
        (expert,) = step.expert
        if not (
            _is_expression(expert) and dataflow.is_plain_call(expert, [expert.output])
        ):
            given = (
                step.output.tensor.shape,
                *members.set_by_loops,
                *symbols_in(step.call),
            )
            raise Unwritable(given, *dataflow.arguments_read(expert))
        count = python.call("range", translate(step.layer.experts))
        each = ast.comprehension(ast.Name("_"), count, [], 0)
        made = translate.construction(step.layer.module(step.x))
        made.args = [
            translate.construction(step.layer.gate(step.x)),
            ast.ListComp(Constructor(members)._module(expert), [each]),
        ]
        return made

    def _assignment(self, step: Step, module: ast.expr) -> ast.stmt:
        holder, slot = self._members.holder(step, self._translate), self._slots[step]
        if slot.in_sequence and not step.label:
            return _method(holder, "append", module)
        if slot.in_sequence or not (step.label or known(slot.number)):
            name = name_of(step, slot, self._translate)
            return _method(holder, "add_module", name, module)
        return python.assign(ast.Attribute(holder, slot.name), module)

    def _module(self, step: Step) -> ast.expr:
        """The expression that makes a step's module, or the entries that it adds to a `Sequential`."""
        with located(step.span):
            if isinstance(step, LoopStep):
                (only,) = _placed(step.steps)
                target, items, entry = self._over(step, partial(self._module, only))
                loop = ast.comprehension(target, items, [], 0)
                return ast.Starred(ast.GeneratorExp(entry, [loop]))
            if isinstance(step, IfStep):
                arms = self._each_arm(step, self._module_of_arm)
                return ast.IfExp(self._translate(step.condition), arms[0], arms[1])
            if isinstance(step, MixtureStep):
                return self._mixture(step)
            if submodule := self._members.submodule(step):
                return submodule.construct(self._translate)
            if not isinstance(step, LayerStep):
                entries = map(self._module, _placed(step.nested()))
                return python.call("nn.Sequential", *entries)
            module = step.ask(step.layer.module)
            assert module is not None
            if step.inputs[0] in self._flattened and same(module.target, "nn.Linear"):
                module.target = "FlattenLinear"
            return self._translate.construction(module)

    def _module_of_arm(self, arm: Arm) -> ast.expr:
        steps = _placed(arm.steps)
        return self._module(steps[0]) if steps else python.call("nn.Identity")

    def _branch(self, step: IfStep) -> list[ast.stmt]:
        chosen = self._members.one_module(step)
        if chosen and all(map(_is_expression, step.nested())):
            return [self._assignment(chosen, self._module(step))]

        def write(arm: Arm) -> list[ast.stmt]:
            statements = self.statements(arm.steps)
            if chosen and not statements:
                return [self._assignment(chosen, python.call("nn.Identity"))]
            return statements + self._update(
                step.accumulator, arm.output.tensor.features
            )

        if_true, if_false = self._each_arm(step, write)
        for name in sorted(_assigned(if_true) & _assigned(if_false)):
            self._members.declaration.attributes.setdefault(name, "nn.Module")
        in_sequence = self._slots[step].in_sequence
        if chosen or in_sequence or self._loops or _is_simple(step.condition):
            return self._translate.branch(step.condition, if_true, if_false)
        flag = StoredFlag(self._members.attribute(_flag_name(step)))
        self._members.flags[step] = flag
        stored = python.assign(self._translate(flag), self._translate(step.condition))
        return [stored, *self._translate.branch(flag, if_true, if_false)]

    def _each_arm[Body](self, step: IfStep, write: Callable[[Arm], Body]) -> list[Body]:
        written = []
        for arm, holds in zip(step.arms, (True, False)):
            with self._translate.given(step.condition, holds):
                written.append(write(arm))
        return written

    def _update(self, variable: Variable | None, value: Any) -> list[ast.stmt]:
        if variable is None or same(value, variable):
            return []
        target = self._translate.declare(variable)
        match new := self._translate(value):
            case ast.BinOp(ast.Name(target.id), operator, right):
                return [ast.AugAssign(target, operator, right)]
        return [python.assign(target, new)]

    def _loop(self, step: LoopStep) -> list[ast.stmt]:
        variable, first, following = step.accumulator or (None, None, None)
        start = self._update(variable, first)
        parts = self._over(
            step,
            lambda: self.statements(step.steps) + self._update(variable, following),
        )
        return start + python.for_loop(*parts)

    def _over[Body](
        self, step: LoopStep, write_body: Callable[[], Body]
    ) -> tuple[ast.expr, ast.expr, Body]:
        """The target of a loop, what it runs over, and its body."""
        translate, target = self._translate, step.target
        index, start, _ = step.counter
        self._loops += 1
        with translate.binding(*variables_in(target), index):
            body = write_body()
            self._loops -= 1
            if not body:
                return python.SELF, python.SELF, body
            if target is None:
                return translate.target(index), translate.range(step.counter), body
            items = translate(step.items)
            if index in translate.used and index not in set(variables_in(target)):
                first = {"start": translate(start)} if start else {}
                target, items = (
                    (index, target),
                    python.call("enumerate", items, **first),
                )
            return translate.target(target), items, body


def _method(owner: ast.expr, name: str, *arguments: ast.expr) -> ast.stmt:
    return ast.Expr(python.call(ast.Attribute(owner, name), *arguments))


def _assigned(statements: list[ast.stmt]) -> set[str]:
    """The attributes of `self` that are given a module here."""
    names = set()
    for statement in statements:
        match statement:
            case ast.Assign([ast.Attribute(python.SELF, name)], ast.Call(callee)) if (
                ast.unparse(callee) != "nn.Parameter"
            ):
                names.add(name)
    return names


def _is_simple(condition: Sym) -> bool:
    """Whether a condition reads well enough in `forward`: a flag, or one variable against a number."""
    return (
        all(known(each) or isinstance(each, Variable) for each in condition.operands)
        and len(condition.variables) == 1
    )


def _placed(steps: list[Step]) -> list[Step]:
    """The steps that may need a module of their own."""
    return [
        step
        for step in steps
        if not (isinstance(step, ReuseStep) or dataflow.is_unnamed(step))
    ]


def _is_expression(step: Step) -> bool:
    """Whether one expression can make a step's module. A `Sequential` may need statements."""
    return not dataflow.is_sequential(step) or all(
        map(_is_argument, _placed(step.nested()))
    )


def _is_argument(step: Step) -> bool:
    """Whether a step in a `Sequential` can be an argument of its constructor."""
    if isinstance(step, LoopStep):
        return not step.accumulator and _is_one_entry(step.steps)
    if isinstance(step, IfStep):
        return all(_is_one_entry(arm.steps) for arm in step.arms)
    return not step.label


def _is_one_entry(steps: list[Step]) -> bool:
    match _placed(steps):
        case [LayerStep(label=None) | BlockStep(label=None) | GroupStep(label=None)]:
            return True
    return False


def _flag_name(step: IfStep) -> str:
    steps = step.arms[0].steps
    if steps and isinstance(steps[-1], LayerStep) and steps[-1].layer.kind == "Res":
        return "residual"
    names = [
        inner.label.name if inner.label else inner.stem for inner in all_steps(steps)
    ]
    return next((f"use_{name.rstrip('_')}" for name in names if name), "skip")
