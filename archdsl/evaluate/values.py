"""The values of the language that are neither Python's own nor parts of a plan."""

from typing import Any

from archdsl import limits
from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan
from archdsl.layers import Layout, Tensor
from archdsl.layers.arguments import Init, as_integer
from archdsl.layers.base import spec_text
from archdsl.layers.rearrange import WILDCARD
from archdsl.layers.tensor import shape_text
from archdsl.symbols import EarlierFault, Sym, ValueNeeded, kind_of

HOW_TO_ROUND = "round it with round(), floor() or ceil(), or divide with //"


class Crossed(tuple[Any, ...]):
    """A list written with `×`."""


class ForList(tuple[Any, ...]):
    """A list made by `for`. Only such a list of layers runs in order."""

    stem: str | None = None
    loop: plan.Loop | None = None
    span: Span | None = None


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or (
        isinstance(value, Sym) and value.kind in (int, float)
    )


def is_size(value: Any) -> bool:
    return value is WILDCARD or is_number(value)


def is_list(value: Any) -> bool:
    if isinstance(value, Sym):
        return isinstance(value.kind, tuple)
    return isinstance(value, tuple) and not isinstance(value, Tensor | Init)


def is_layers(value: Any) -> bool:
    """Whether a value is layers, or a bracketed chain or `for` list of them."""
    if isinstance(value, Sym):
        return isinstance(value.kind, type) and value.kind not in (int, float, bool)
    if is_list(value):
        return (isinstance(value, ForList) or len(value) == 1) and any(
            map(is_layers, value)
        )
    return isinstance(value, plan.Part)


def is_tensor(value: Any) -> bool:
    return isinstance(value, plan.Part) and value.is_tensor


def has_tensor(value: Any) -> bool:
    """Whether a value is a tensor, or a list with one in it."""
    return any(map(has_tensor, value)) if isinstance(value, tuple) else is_tensor(value)


def weight(items: tuple[Any, ...]) -> int:
    """The number of items at every depth, counted up to the limit on a list's length.

    Lists that hold one another many times over are cheap to make but not to compare.
    """
    total, pending = 0, [items]
    while pending and total <= limits.LIST_LENGTH:
        current = pending.pop()
        total += len(current)
        pending.extend(item for item in current if isinstance(item, tuple))
    return total


def describe(value: Any) -> str:
    """A value, for the end of a sentence such as "… must be a number, not …"."""
    if isinstance(value, plan.Nothing):
        return "an `if` without an `else`"
    if is_tensor(value):
        return f"the tensor `{value.span.brief}`"
    if isinstance(value, plan.LayerCall):
        return f"the layer {value.entry.name}"
    if isinstance(value, plan.BlockCall):
        return f"the block {value.block.name}"
    if isinstance(value, plan.Part):
        return "layers"
    if isinstance(value, Tensor):
        return {Layout.IDS: "token ids", Layout.LAST: "tokens"}.get(
            value.layout, "a map"
        )
    if is_list(value) and not (
        kind_of(value) and len(value) <= 8 and all(map(is_number, value))
    ):
        return "a list" if value else "an empty list"
    if isinstance(value, Crossed):
        return shape_text(value)
    if isinstance(value, int | float | str | tuple | Sym | None) or value is WILDCARD:
        return spec_text(tuple(value) if isinstance(value, ForList) else value)
    return "a function"


def require_decided(value: Any) -> None:
    """Refuses a value that waits for an `if` or a `for`.

    In generated code, only a chain can hold an `if` or a `for` of layers.
    """
    if isinstance(value, plan.Choice | plan.Loop):
        raise ValueNeeded(
            value.condition if isinstance(value, plan.Choice) else value.items
        )
    # A faulty first item hides whether a chain is a tensor.
    match value:
        case plan.Chain(parts=(plan.Broken(), *_)) | plan.Labelled(part=plan.Broken()):
            raise EarlierFault


def wrong_type(
    what: str, wanted: str, value: Any, span: Span, help: str | None = None
) -> Fault:
    require_decided(value)
    return Fault(
        "type", f"{what} must be {wanted}, not {describe(value)}", span, help=help
    )


def integer(value: Any, what: str, span: Span) -> Any:
    number = as_integer(value)
    if number is None:
        help = HOW_TO_ROUND if is_number(value) else None
        raise wrong_type(what, "a whole number", value, span, help)
    return number


def flag(value: Any, what: str, span: Span) -> Any:
    if kind_of(value) is not bool:
        help = None
        if isinstance(value, plan.LayerCall):
            help = f"if `{span.brief}` is meant as a switch, declare it: net Name({span.brief} = true) = …"
        elif is_number(value):
            help = f"compare it: {span.brief} != 0"
        raise wrong_type(what, "true or false", value, span, help)
    return value


def items(value: Any, what: str, span: Span) -> Any:
    if not is_list(value):
        help = (
            f"to count up to it, write range({span.brief})"
            if is_number(value)
            else None
        )
        raise wrong_type(what, "a list", value, span, help)
    return value


def claim(value: Any, span: Span) -> plan.Claim | None:
    """The shape that a value stands for in a chain, if it stands for one."""
    if isinstance(value, Tensor):
        return plan.Claim(span, value.shape, value.layout)
    if isinstance(value, Sym) and is_list(value):
        raise ValueNeeded(value)
    if not (is_list(value) and value and all(map(is_size, value))):
        return None
    sizes = tuple(size_in_shape(size, span) for size in value)
    return plan.Claim(span, sizes, crossed=isinstance(value, Crossed))


def size_in_shape(value: Any, span: Span) -> Any:
    if value is WILDCARD:
        return value
    size = integer(value, "each size in a shape", span)
    if type(size) is int and size < 1:
        help = (
            "shapes have no batch axis, and `_` matches any size" if size < 0 else None
        )
        raise wrong_type("each size in a shape", "1 or more", size, span, help)
    return size


def block_arguments(call: plan.BlockCall) -> str:
    # A partly applied block got its named arguments before the positional ones.
    ordered = sorted(call.arguments.items(), key=lambda item: item[1].named)
    return ", ".join(_argument_text(*item) for item in ordered)


def _argument_text(name: str, argument: plan.Argument) -> str:
    if is_tensor(argument.value):
        return argument.span.brief
    return f"{name}=" * argument.named + value_text(argument.value)


def value_text(value: Any) -> str:
    """Any value, briefly, as a spec would write it."""
    if isinstance(value, plan.Part):
        return value.span.brief
    if is_list(value):
        return f"[{', '.join(map(value_text, value[:8]))}{', …' if value[8:] else ''}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return getattr(value, "name", None) or spec_text(value)
