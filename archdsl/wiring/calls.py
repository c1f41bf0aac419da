"""Place the call of a layer or a block."""

from dataclasses import replace
from typing import TYPE_CHECKING

from archdsl.diagnostics import Fault
from archdsl.evaluate import forms, plan
from archdsl.layers import Layout, merge
from archdsl.layers.experts import MoE
from archdsl.layers.functions.axes import Several
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.rearrange import Id
from archdsl.wiring import applying, converting, labels, naming, sharing, validation
from archdsl.wiring.circuit import BlockStep, LayerStep, Wire
from archdsl.wiring.converting import Converter, is_ordinary

if TYPE_CHECKING:
    from archdsl.wiring.builder import Builder


def layer(
    builder: "Builder",
    call: plan.LayerCall,
    operands: list[Wire],
    label: plan.Label | None,
    as_function: bool = False,
) -> Wire:
    """Wires one call of a layer.

    `as_function` says that it was called on its operands, and does not stand in a chain.
    """
    if call.entry.layer is Id:
        return operands[0]
    _require_whole_call(call, as_function)
    refs = applying.label_arguments(call)
    tie = refs.pop("tie", None)
    inputs = [*operands, *map(builder.tensor, refs.values())]
    layer = validation.validated(call, builder.wirer.memos)
    converter = None
    if as_function or refs or not is_ordinary(inputs[0].tensor) or layer.takes_ids:
        converter = Converter(builder, call.span)
        if as_function and not layer.takes_ids:
            inputs[0] = converter.as_values(inputs[0])
        inputs = converter.inputs(layer, inputs, tuple(refs))
    if layer.flattens and inputs[0].tensor.is_map:
        if converter:
            inputs[0] = converter.expanded(inputs[0], inputs[0])
        inputs[0] = builder.apply(
            applying.implied_flatten(call, inputs[0], builder.in_sequence)
        )
    step = applying.step_of(layer, call, inputs, tuple(refs))
    if step.stem or as_function:
        step.label = label
    if tie:
        step.tie = sharing.tied(
            step, *labels.route_to(builder.binding(tie), tie.path, tie.span), tie.span
        )
    y = builder.apply(step)
    if as_function and step.stem and y.tensor.layout is not Layout.UNKNOWN:
        _as_function(step)
    y = builder.apply(applying.implied_relu(call, y)) if call.entry.relu else y
    return converter.restored(y) if converter else y


def _require_whole_call(call: plan.LayerCall, as_function: bool) -> None:
    """Refuse a name that needs layers or tensors as arguments, and stands without them."""
    layer = call.entry.layer
    if issubclass(layer, merge.Merge):
        raise forms.too_few_branches(call)
    if layer is MoE:
        help = "write MoE(Expert, experts=8, top_k=2)"
        raise Fault("call", "MoE needs the layers of an expert", call.name, help=help)
    if as_function or not issubclass(layer, TensorFunction):
        return
    if len(layer.operands) != 1 or layer.takes_list or issubclass(layer, Several):
        message = f"{call.entry.name} cannot take its input from a chain"
        help = f"give it its arguments: {call.entry.name}(…)"
        raise Fault("call", message, call.name, help=help)


def _as_function(step: LayerStep) -> None:
    """A layer that is called on a tensor has no weights, and no name unless it needs a module."""
    name = step.call.entry.name
    if step.cost and step.cost.weights:
        message = f"{name} has weights, so it takes its input from the left"
        raise Fault("call", message, step.span, help=f"write (t → {name}(…))")
    if step.ask(step.layer.formula):
        step.stem = None


def block(
    builder: "Builder", call: plan.BlockCall, x: Wire, label: plan.Label | None
) -> Wire:
    call, passed = _lift_tensors(builder, call) if call.uses_labels else (call, {})
    if x.tensor.layout is Layout.PLAIN:
        reading = converting.plain_reading(call.block)
        x = Converter(builder, call.span).read_as(x, reading)
    instance = builder.wirer.block(
        call, x.tensor, [(name, wire.tensor) for name, wire in passed.items()]
    )
    inputs, names = [x, *passed.values()], list(passed)
    y = Wire(instance.output.tensor, call.span)
    step = BlockStep(call.span, inputs, y, call, instance, names, label=label)
    step.stem = naming.block_stem(call.block.name)
    builder.failed |= instance.failed
    return builder.add(step)


def _lift_tensors(
    builder: "Builder", call: plan.BlockCall
) -> tuple[plan.BlockCall, dict[plan.Label, Wire]]:
    """Make each labelled tensor among a block's arguments an input of that block."""
    passed: dict[plan.Label, Wire] = {}

    def lift(part: plan.Part) -> plan.Part:
        if not (isinstance(part, plan.Ref) and _is_at_hand(builder, part.label)):
            return part.rewritten(lift)
        label = plan.Label(parameter, part.span)
        wire = passed[label] = builder.tensor(part)
        if part.label.source:
            wire.name = wire.name or parameter
        return plan.Ref(part.span, label)

    arguments = {}
    for parameter in [*call.block.parameters, *call.block.further_inputs]:
        if argument := call.arguments.get(parameter):
            arguments[parameter] = argument._replace(
                value=plan.rewrite_value(argument.value, lift)
            )
    return replace(call, arguments=arguments) if passed else call, passed


def _is_at_hand(builder: "Builder", label: plan.Label) -> bool:
    return label in builder.bindings or builder.tensors.is_ready(label)
