"""Place `Each` and `MoE`, which run layers on a batch of their own making."""

from typing import TYPE_CHECKING

from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.layers import Layout, Tensor
from archdsl.layers.experts import MoE
from archdsl.layers.functions.conversions import FoldIntoBatch, UnfoldBatch
from archdsl.symbols import known
from archdsl.wiring import applying, validation
from archdsl.wiring.circuit import LayerStep, MixtureStep, Wire, all_steps
from archdsl.wiring.converting import Converter

if TYPE_CHECKING:
    from archdsl.wiring.builder import Builder

# An expert is checked once, and then costs only its keys.
_EXPERT_LAYERS_A_LAYER = 4


def each(
    builder: "Builder", part: plan.Each, x: Wire, label: plan.Label | None
) -> Wire:
    converter, outer = Converter(builder, part.span), builder.batch_of
    builder.prepare(part)
    x = converter.expanded(x, outer)
    items = builder.batch_of = converter.add(FoldIntoBatch(), x)
    try:
        y = builder.place(part.part, items, label)
    finally:
        builder.batch_of = outer
    y = converter.expanded(y, items)
    y = converter.add(UnfoldBatch(), y, x)
    y.span = part.span
    return converter.restored(y)


def mixture(
    builder: "Builder", part: plan.Mixture, x: Wire, label: plan.Label | None
) -> Wire:
    layer = validation.validated(part.call, builder.wirer.memos)
    assert isinstance(layer, MoE)
    converter = Converter(builder, part.span)
    (x,) = converter.inputs(layer, [x], ())
    gate = applying.step_of(layer, part.call, [x])
    applying.infer(gate, builder.wirer.memos)

    body = part.part
    if not isinstance(body, plan.BlockCall) and body.size > 1:
        body = plan.Chain(body.span, (body,))
    token, size = Wire(Tensor((x.tensor.features,)), x.span), builder.size
    with builder.collecting(sequential=False) as steps:
        result = builder.place(body, token, plan.Label("expert", body.span))
    if known(layer.experts):
        work = layer.experts * (builder.size - size)
        builder.grow(work // _EXPERT_LAYERS_A_LAYER, part.span)

    y = result.tensor
    if y.layout is not Layout.UNKNOWN:
        has_equation = any(
            isinstance(step, LayerStep) and step.stem is None
            for step in all_steps(steps)
        )
        if len(steps) != 1 or has_equation:
            message = (
                "an expert must be a block, or a chain of layers without equations"
            )
            raise Fault("type", message, body.span, help="make it a block")
        if not (y.is_vector and y.is_batched):
            message = f"an expert must turn its vector into a vector, but gives {y.describe()}"
            raise Fault("shape-mismatch", message, body.span)
        gate.output.tensor = x.tensor.resized(y.features)
    else:
        gate.output.tensor = y
    step = MixtureStep(**vars(gate), token=token, expert=steps)
    step.label = label
    return converter.restored(builder.add(step))
