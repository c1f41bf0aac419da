"""Apply one layer to its inputs."""

from math import prod

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan, values
from archdsl.layers import DType, Layer, Layout, Misfit, Tensor
from archdsl.layers.activation import ReLU
from archdsl.layers.base import called_with
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.conversions import Conversion
from archdsl.layers.functions.sources import Stored
from archdsl.layers.linear import Linear
from archdsl.layers.merge import Merge
from archdsl.layers.rearrange import Flatten
from archdsl.memo import Memos
from archdsl.symbols import EarlierFault, ValueNeeded, known
from archdsl.wiring.circuit import Cost, LayerStep, Wire
from archdsl.wiring.naming import layer_stem

_UNKNOWN = Tensor.unknown()
_FLATTEN, _RELU = Flatten(), ReLU()


def label_arguments(call: plan.LayerCall) -> dict[str, plan.Ref]:
    """The layer's named inputs, and `tie`, as far as the call gives them."""
    layer, refs = call.entry.layer, {}
    for name in ("tie",) * (layer is Linear) + layer.named_inputs:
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
                "a label from further left" if name == "tie" else "a tensor",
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
        stem=None if isinstance(layer, TensorFunction) else layer_stem(type(layer)),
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
    is_sized = known(*[each.shape + (each.batch or ()) for each in tensors])
    # Equal calls share one layer object, so its identity is a cheap key. The entry keeps it alive.
    key = (id(layer), step.input_names, *tensors) if is_sized else None
    if fitted := memos.outputs.get(key):
        _, y, step.cost = fitted
    else:
        y = _checked_output(step, tensors)
        if key and known(y.shape, *vars(layer).values()):
            weights = called_with(layer.weights, tensors, step.input_names)
            macs = called_with(layer.macs, tensors, step.input_names)
            step.cost = Cost(weights, sum(map(prod, weights.values())), macs * y.copies)
            memos.outputs.remember(key, (layer, y, step.cost))
    step.output.tensor = y
    if step.cost and tensors and y[:2] == tensors[0][:2]:
        step.output.span = step.inputs[0].span


def _checked_output(step: LayerStep, tensors: list[Tensor]) -> Tensor:
    layer, names = step.layer, step.input_names
    if Layout.UNKNOWN in [each.layout for each in tensors]:
        raise EarlierFault
    try:
        for x in tensors[: len(tensors) - len(names)]:
            _require_readable(layer, x)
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
    if not (
        isinstance(layer, Conversion) or (tensors and all(map(_is_usual, tensors)))
    ):
        y = _with_batch_and_dtype(y, layer, tensors)
    if y.bounds or y.dtype is DType.INTEGER:
        found = called_with(layer.bounds, tensors, names)
        is_certain = y.dtype is DType.INTEGER and known(found)
        y = y._replace(bounds=found if is_certain else None)
    _require_within_limits(y, step)
    return y


def _is_usual(x: Tensor) -> bool:
    return x.batch == () and x.dtype is not DType.FLOAT32 and x.shape != ()


def _require_readable(layer: Layer, x: Tensor) -> None:
    if x.dtype is DType.INTEGER and not layer.takes_ids:
        help = "put Embed(vocab, dim) before it"
        raise Misfit("layout", f"{layer.kind} cannot take token ids", help)
    if x.layout is Layout.PLAIN:
        takes_scalar = (
            isinstance(layer, TensorFunction | Merge) or not layer.needs_batch
        )
        if layer.reads_plain_as is not Layout.PLAIN or not (x.shape or takes_scalar):
            layer.require_layout(x)


def _with_batch_and_dtype(y: Tensor, layer: Layer, tensors: list[Tensor]) -> Tensor:
    """What follows from a layer's inputs in the same way for all, so that no rule need say it."""
    batches = [x.batch for x in tensors if x.batch is not None]
    y = y._replace(batch=max(batches, key=len, default=None))
    if not layer.takes_ids and tensors[0].dtype is DType.FLOAT32:
        y = y._replace(dtype=DType.FLOAT32)
    return y.reshaped(y.shape) if len(y.shape) == 1 else y


def _require_within_limits(y: Tensor, step: LayerStep) -> None:
    what = f"the output of {step.layer.kind}"
    if any(type(size) is int and size > limits.NUMBER for size in y.shape):
        raise limits.exceeded(f"{what} is too large", limits.NUMBER, step.span)
    if len(y.shape) > limits.AXES and not any(
        len(x.tensor.shape) >= len(y.shape) for x in step.inputs
    ):
        raise limits.exceeded(f"{what} has too many axes", limits.AXES, step.span)
    if y.is_batched or isinstance(step.layer, Stored):
        return
    # No input would show its size, and a module computes it as soon as it is built.
    shapes = [wire.tensor.shape for wire in step.inputs if not wire.tensor.is_batched]
    if known(y.shape, *shapes) and prod(y.shape) > max(
        [limits.CONSTANT_VALUES, *map(prod, shapes)]
    ):
        message = f"`{step.span.brief}` depends on no input and has too many values"
        raise limits.exceeded(message, limits.CONSTANT_VALUES, step.span)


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
        if wire.span != step.span and not step.call.name.holds(wire.span)
    ]
    spans = [given.span for given in step.call.arguments.values()]
    elsewhere = [span for span in spans if not step.span.holds(span)]
    shared = step.call.legend.shared.get(step.call.entry, {})
    elsewhere += [given.span for given in shared.values()]
    if elsewhere:
        causes.append((elsewhere[0].to(elsewhere[-1]), "its arguments"))
    return causes
