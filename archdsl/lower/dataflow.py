"""Dataflow analysis: which wires a step reads and writes, and which are live after it."""

from collections.abc import Collection, Iterable
from typing import TypeGuard

from archdsl.layers.base import Pointwise
from archdsl.layers.functions.conversions import ReadAs
from archdsl.layers.functions.sources import Stored
from archdsl.layers.rearrange import Flatten
from archdsl.lower.run_time import MeasuredSize, RunTimeVariable, run_time_arguments
from archdsl.lower.steps import IfStep, LoopStep
from archdsl.wiring.circuit import (
    BlockStep,
    GroupStep,
    LayerStep,
    ReuseStep,
    Step,
    Wire,
    all_steps,
)


def writes(step: Step) -> list[Wire]:
    """Every wire that a step, or one inside it, makes."""
    wires = []
    for inner in all_steps([step]):
        if not isinstance(inner, GroupStep | ReuseStep):
            wires.append(inner.output)
        if isinstance(inner, BlockStep):
            wires += [tap.outside for tap in inner.taps.values()]
        if isinstance(inner, LoopStep):
            wires.append(inner.carried)
    return wires


def reads(step: Step) -> list[Wire]:
    """The wires from outside that a step needs, its main input first."""
    if isinstance(step, LayerStep):
        return [*step.inputs, *(step.sizes or {}).values()]
    wires: list[Wire] = []
    for inner in all_steps([step]):
        if isinstance(inner, GroupStep | ReuseStep):
            wires.append(inner.output)
        else:
            wires += [
                *inner.inputs[1:],
                *inner.consumed(),
                *(inner.sizes or {}).values(),
            ]
        if isinstance(inner, BlockStep) and run_time_arguments(inner):
            # A tensor that it makes from a size needs its input's device.
            wires.append(inner.inputs[0])
        if isinstance(inner, IfStep):
            wires += [arm.output for arm in inner.arms]
        if isinstance(inner, LoopStep):
            wires.append(inner.result)
    own = set(writes(step))
    outside = dict.fromkeys(wire for wire in wires if wire not in own)
    return sorted(outside, key=lambda wire: wire is not step.inputs[0])


def _live_after(steps: list[Step], at_end: Iterable[Wire]) -> list[frozenset[Wire]]:
    live, result = frozenset(at_end), []
    for step in reversed(steps):
        result.append(live)
        live = live.difference(writes(step)).union(reads(step))
    return result[::-1]


def liveness(steps: list[Step], at_end: Iterable[Wire]) -> dict[Step, frozenset[Wire]]:
    """For these steps and all inside them, the wires that are still needed once each has run."""
    result = dict(zip(steps, _live_after(steps, at_end)))
    for step in steps:
        # The result of an arm or a round becomes the step's output, and may take its variable.
        others = result[step] - {step.output}
        if isinstance(step, IfStep):
            for arm in step.arms:
                result |= liveness(arm.steps, {*others, arm.output})
        elif isinstance(step, LoopStep):
            needed = {wire for inner in step.steps for wire in reads(inner)}
            outside = needed.difference(writes(step))
            result |= liveness(step.steps, {*others, *outside, step.result})
        elif step.nested():
            result |= liveness(step.nested(), {*others, step.output})
    return result


def reused_from_outside(group: Step) -> list[Step]:
    """The labelled steps outside a module that `Reuse` runs inside it."""
    inside = list(all_steps([group]))
    return list(
        dict.fromkeys(
            step.original
            for step in inside
            if isinstance(step, ReuseStep) and step.original not in inside
        )
    )


def is_plain_call(step: Step, live: Collection[Wire]) -> bool:
    """Whether a step is `y = module(x)` and no more, given the wires needed after it."""
    if reads(step) != step.inputs[:1] or any(
        wire in live and wire is not step.output for wire in writes(step)
    ):
        return False
    if isinstance(step, BlockStep):
        return not step.taps and len(step.inputs) == 1 and not run_time_arguments(step)
    if isinstance(step, LayerStep) and step.stem is None:
        return step.implied and isinstance(step.layer, Flatten | ReadAs)
    if isinstance(step, IfStep):
        return all(
            _is_chain(arm.steps, step.inputs[0], arm.output) for arm in step.arms
        )
    if isinstance(step, LoopStep):
        return _is_chain(step.steps, step.carried, step.result)
    if is_sequential(step):
        return _is_chain(step.nested(), step.inputs[0], step.output)
    return (
        not isinstance(step, ReuseStep)
        and not reused_from_outside(step)
        and not arguments_read(step)
        and len(step.inputs) == 1
    )


def _is_chain(steps: list[Step], x: Wire, y: Wire) -> bool:
    for step, live in zip(steps, _live_after(steps, [y])):
        if step.inputs[:1] != [x] or not is_plain_call(step, live):
            return False
        x = step.output
    return x is y


def is_sequential(step: Step) -> bool:
    return isinstance(step, GroupStep) and step.sequential


def is_unnamed_flatten(step: Step) -> bool:
    """The flatten before a `Linear` in a `Sequential`, where it takes no place."""
    return is_unnamed(step) and step.implied and isinstance(step.layer, Flatten)


def is_unnamed(step: Step) -> TypeGuard[LayerStep]:
    """Whether a step has no module: an operator, a function, a conversion, or such a flatten."""
    return isinstance(step, LayerStep) and step.stem is None and not is_stored(step)


def is_stored(step: Step) -> bool:
    return isinstance(step, LayerStep) and isinstance(step.layer, Stored)


def arguments_read(step: Step) -> list[RunTimeVariable]:
    """The numbers that a step needs from among the arguments of `forward`."""
    found = {each for inner in all_steps([step]) for each in run_time_arguments(inner)}
    return sorted(
        (each for each in found if not isinstance(each, MeasuredSize)),
        key=lambda each: each.name,
    )


def leading_flatten(group: Step, in_sequence: bool) -> Step | None:
    """An unnamed flatten that can be done before a whole `Sequential`, unless that is in another."""
    for step in group.nested() if is_sequential(group) and not in_sequence else []:
        if is_unnamed_flatten(step):
            return step
        if not (isinstance(step, LayerStep) and isinstance(step.layer, Pointwise)):
            break
    return None
