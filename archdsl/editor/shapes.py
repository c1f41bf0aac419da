"""The shapes that an editor shows, from the checked instances of a file's definitions."""

from collections.abc import Iterator

from archdsl.diagnostics import Span
from archdsl.layers import Tensor
from archdsl.layers.functions.axes import Several
from archdsl.layers.functions.base import TensorFunction
from archdsl.syntax import tree
from archdsl.wiring.circuit import BlockStep, Instance, LayerStep, Step, all_steps


def results(instance: Instance) -> Iterator[tuple[Span, Tensor]]:
    """What each layer and block gives, and each equation as a whole."""
    for step in all_steps(instance.steps):
        if isinstance(step, BlockStep) or (
            isinstance(step, LayerStep) and not (step.implied or _is_inner(step))
        ):
            yield step.span, step.output.tensor


def _is_inner(step: LayerStep) -> bool:
    """Whether it is an operation that only gives part of an equation."""
    is_operation = isinstance(step.layer, TensorFunction) or step.stem is None
    return bool(is_operation and step.equation and step.span != step.equation.span)


def operations_at(instance: Instance, offset: int) -> Iterator[Tensor]:
    """What the operator or function that is written at an offset gives."""
    for step in all_steps(instance.steps):
        if isinstance(step, LayerStep) and step.equation and not step.implied:
            name = step.call.name
            is_own = instance.defined.node.span.holds(name) and name != step.span
            if is_own and name.start <= offset < name.end:
                yield step.output.tensor


def named(instance: Instance, declared: Span) -> Iterator[Tensor]:
    """The tensor that a label, a `where` name or a parameter stands for, if it stands for one."""
    steps = list(all_steps(instance.steps))
    for entry in instance.defined.node.where:
        if isinstance(entry, tree.LocalName):
            names = [name.span for name in entry.names()]
            if declared in names:
                own = [
                    s for s in steps if s.equation and s.equation.name == names[0].text
                ]
                yield from _result(own, names.index(declared), len(names))
                return
    labelled = (s for s in steps if s.label and s.label.span == declared)
    yield from (step.output.tensor for step in labelled)
    yield from (w.tensor for w in instance.inputs[1:] if w.name == declared.text)


def _result(steps: list[Step], place: int, count: int) -> list[Tensor]:
    """Of the steps of one `where` entry, what its name at `place` of `count` gets."""
    if count == 1:
        return [step.output.tensor for step in steps[-1:]]
    last = steps[-count:]
    is_list = all(
        isinstance(s, LayerStep) and isinstance(s.layer, Several) for s in last
    )
    return [step.output.tensor for step in last[place : place + 1] if is_list]
