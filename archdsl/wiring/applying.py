"""Apply one layer to its inputs."""

from math import prod

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan, values
from archdsl.layers import DType, Layer, Layout, Misfit, Tensor
from archdsl.layers.activation import ReLU
from archdsl.layers.base import called_with
from archdsl.layers.linear import Linear
from archdsl.layers.rearrange import Flatten
from archdsl.memo import Memos
from archdsl.symbols import EarlierFault, ValueNeeded, known
from archdsl.wiring.circuit import Cost, LayerStep, Wire
from archdsl.wiring.naming import layer_stem

_UNKNOWN = Tensor.unknown()
_FLATTEN, _RELU = Flatten.model_construct(), ReLU.model_construct()


def label_arguments(call: plan.LayerCall) -> dict[str, plan.Ref]:
    """The layer's named inputs, and `tie`, as far as the call gives them."""
    layer, refs = call.entry.layer, {}
    for name in ("tie",) if layer is Linear else layer.named_inputs:
        value, span, _ = call.effective().get(name) or (None, call.span, True)
        if value is None and name not in ("tie", *layer.optional_inputs):
            raise Fault(
                "call",
                f"{call.entry.name} needs the input `{name}`",
                call.span,
                help=f"label the layer that gives it, and add {name}=label",
            )
        if isinstance(value, plan.Ref):
            refs[name] = value
        elif value is not None:
            raise values.wrong_type(
                f"`{name}` of {call.entry.name}",
                "a label from further left",
                value,
                span,
            )
    return refs


def step_of(
    layer: Layer,
    call: plan.LayerCall,
    inputs: list[Wire],
    input_names: tuple[str, ...] = (),
    implied: bool = False,
) -> LayerStep:
    return LayerStep(
        call.span,
        inputs,
        Wire(_UNKNOWN, call.span),
        layer,
        call,
        input_names,
        implied=implied,
        stem=layer_stem(type(layer)),
    )


def implied_flatten(call: plan.LayerCall, x: Wire, in_sequence: bool) -> LayerStep:
    step = step_of(_FLATTEN, call, [x], implied=True)
    step.stem = None if in_sequence else step.stem
    return step


def implied_relu(call: plan.LayerCall, x: Wire) -> LayerStep:
    return step_of(_RELU, call, [x], implied=True)


def infer(step: LayerStep, memos: Memos) -> None:
    """Set the output's shape, as far as it can be known, and raise `Fault` if the layer does not fit."""
    layer, tensors = step.layer, [wire.tensor for wire in step.inputs]
    x, is_sized = tensors[0], known(*[each.shape for each in tensors])
    # Equal calls share one layer object, so its identity is a cheap key. The entry keeps it alive.
    key = (id(layer), step.input_names, *tensors) if is_sized else None
    if fitted := memos.outputs.get(key):
        _, y, step.cost = fitted
    else:
        y = _checked_output(step, tensors)
        if key and known(y.shape, *vars(layer).values()):
            weights = called_with(layer.weights, tensors, step.input_names)
            macs = called_with(layer.macs, tensors, step.input_names)
            step.cost = Cost(weights, sum(map(prod, weights.values())), macs)
            memos.outputs.remember(key, (layer, y, step.cost))
    step.output.tensor = y
    if step.cost and y.layout is x.layout and y.shape == x.shape:
        step.output.span = step.inputs[0].span


def _checked_output(step: LayerStep, tensors: list[Tensor]) -> Tensor:
    layer, names = step.layer, step.input_names
    if Layout.UNKNOWN in [each.layout for each in tensors]:
        raise EarlierFault
    dtypes = [each.dtype for each in tensors[: len(tensors) - len(names)]]
    try:
        if DType.INTEGER in dtypes and not layer.takes_ids:
            raise Misfit(
                "layout",
                f"{layer.kind} cannot take token ids",
                "put Embed(vocab, dim) before it",
            )
        called_with(layer.check, tensors, names)
    except Misfit as misfit:
        step.output.tensor = misfit.result or _UNKNOWN
        fault = Fault(
            misfit.code,
            misfit.message,
            step.call.name,
            related=_causes(step),
            help=misfit.help,
        )
        fault.diagnostic.cause = min(
            (given.span.start for given in step.call.arguments.values()), default=None
        )
        step.division = misfit.division
        raise fault from None
    except ValueNeeded:
        # The size is unknown. The same check was, or will be, made with the actual one.
        pass
    y = called_with(layer.output, tensors, names)
    if any(type(size) is int and size > limits.NUMBER for size in y.shape):
        raise limits.exceeded(
            f"the output of {layer.kind} is too large", limits.NUMBER, step.span
        )
    return y


def _causes(step: LayerStep) -> list[tuple[Span, str]]:
    """The other places involved in a layer's fault: what made its inputs, and its legend entry."""
    if step.fork:
        part, x = step.fork
        return [
            (branch.span, f"changes {x.tensor} to {wire.tensor}")
            for branch, wire in zip(part.branches, step.inputs)
            if known(wire.tensor, x.tensor) and wire.tensor.shape != x.tensor.shape
        ]
    causes = [
        (wire.span, f"gives {wire.tensor}")
        for wire in step.inputs
        if wire.span != step.span
    ]
    spans = [given.span for given in step.call.arguments.values()]
    elsewhere = [span for span in spans if not step.span.holds(span)]
    shared = step.call.legend.shared.get(step.call.entry, {})
    elsewhere += [given.span for given in shared.values()]
    if elsewhere:
        causes.append((elsewhere[0].to(elsewhere[-1]), "its arguments"))
    return causes
