"""Match the arguments of a call to the parameters of a layer, block or function."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from archdsl.diagnostics import Edit, Fault, Fix, Premise, Span
from archdsl.diagnostics.words import counted, listed, near_spellings
from archdsl.evaluate import plan
from archdsl.evaluate.plan import Argument, Arguments
from archdsl.layers import Layer
from archdsl.layers.convolution import Conv, ConvT
from archdsl.layers.linear import Linear
from archdsl.layers.normalisation import BN, LN, InstanceNorm, RMSNorm
from archdsl.layers.registry import Entry
from archdsl.syntax import tree

_LONG_NAMES = {
    "kernel_size": "k",
    "stride": "s",
    "padding": "p",
    "dilation": "d",
    "groups": "g",
    "output_padding": "op",
    "padding_mode": "pad_mode",
    "ceil_mode": "ceil",
    "elementwise_affine": "affine",
}
_OTHER_LIBRARIES = {
    **dict.fromkeys(["out_channels", "out_features", "filters", "units"], "out"),
    **dict.fromkeys(["kernel", "pool_size"], "k"),
    "strides": "s",
    "pad": "p",
    "use_bias": "bias",
    "num_heads": "heads",
    "num_layers": "layers",
    "hidden_size": "hidden",
    "negative_slope": "slope",
    "approximate": "approx",
    "scale_factor": "scale",
    **dict.fromkeys(["keepdim", "keepdims"], "keep"),
    "attn_mask": "mask",
    "is_causal": "causal",
}
# `rate` is a probability in a dropout, but the dilation of a convolution.
_AMBIGUOUS = {"rate": ["p", "d"]}
_NEVER_WRITTEN = {
    **dict.fromkeys(
        [
            "in",
            "cin",
            "in_channels",
            "in_features",
            "input_size",
            "input_shape",
            "num_features",
            "embed_dim",
        ],
        "remove it: input sizes are inferred",
    ),
    "activation": "make the activation a layer of its own, after an arrow",
    "inplace": "remove it",
    "batch_first": "remove it: the batch always comes first",
    "dim": "remove it: this layer acts on the feature axis",
}
_LARGEST_USUAL_KERNEL = 11


class Given(NamedTuple):
    """The evaluated arguments of one call."""

    positional: list[Argument]
    named: list[tuple[tree.Word, Argument]]
    span: Span


def bind(
    callee: str,
    given: Given,
    order: Sequence[str],
    names: Collection[str],
    is_built_in_layer: bool = False,
) -> Arguments:
    """The arguments by name. `order` has those that may be positional."""
    if len(given.positional) > len(order):
        takes = (
            f"{counted(len(order), 'argument')} ({', '.join(order)})"
            if order
            else "no arguments"
        )
        others = [name for name in names if name not in order]
        raise Fault(
            "call",
            f"{callee} takes {takes}{' without a name' if others else ''}, but gets {len(given.positional)}",
            given.positional[len(order)].span.to(given.positional[-1].span),
            help=f"give the others by name: {listed(others, 'or')}" if others else None,
        )
    bound = dict(zip(order, given.positional))
    for word, argument in given.named:
        if word.text not in names:
            raise _unknown_argument(callee, word, names, is_built_in_layer)
        if word.text in bound:
            message = f"`{word.text}` of {callee} is given twice"
            raise Fault(
                "call",
                message,
                word.span,
                related=[(bound[word.text].span, "first here")],
            )
        bound[word.text] = argument
    return bound


def _unknown_argument(
    callee: str, word: tree.Word, names: Collection[str], is_built_in_layer: bool
) -> Fault:
    renamed = _OTHER_LIBRARIES.get(word.text)
    meant = [renamed] if renamed else _AMBIGUOUS.get(word.text, [])
    near = [name for name in meant if name in names] or near_spellings(
        word.text, names
    )[:1]
    # What the `k` or `p` of a user's own block or layer means is not known.
    certain = is_built_in_layer and near == meant[:1]
    help = f"its arguments are {listed(names)}" if names else "it has no arguments"
    if word.text in ("dim", "dims") and "axis" in names:
        help, near = "write axis=, and count from 0 without the batch axis", []
    elif word.text in _NEVER_WRITTEN:
        help, near = _NEVER_WRITTEN[word.text], []
    return Fault(
        "call",
        f"{callee} has no argument `{word.text}`",
        word.span,
        help=f"did you mean {listed(near, 'or')}?" if near else help,
        fixes=[
            Fix(f"write {name}", (Edit(word.span, name),), certain) for name in near
        ],
    )


def argument_names(entry: Entry) -> list[str]:
    layer = entry.layer
    fields = (
        name for name in layer.argument_fields if name not in layer.internal_fields
    )
    return [*fields, *layer.named_inputs]


def call_layer(callee: plan.LayerCall, given: Given) -> plan.LayerCall:
    entry = callee.entry
    names = argument_names(entry)
    if entry.layer.takes_any_name:
        names = [*names, *(word.text for word, _ in given.named)]
    if _gives_input_size(entry.layer, given):
        raise _input_size_fault(callee, given)
    named = [
        (
            word._replace(text=short)
            if (short := _LONG_NAMES.get(word.text)) in names
            else word,
            argument,
        )
        for word, argument in given.named
    ]
    bound = bind(
        entry.name,
        given._replace(named=named),
        entry.layer.positional,
        names,
        _names_built_in(callee, given),
    )
    arguments = completed(callee, bound, given.span)
    return plan.LayerCall(
        given.span, callee.name, arguments, entry, callee.defaults, callee.legend
    )


def _names_built_in(callee: plan.LayerCall, given: Given) -> bool:
    """Whether a call names its layer itself. One of a parameter may be another layer's at other uses."""
    return given.span.holds(callee.name) and callee.entry.layer.is_built_in()


def completed(callee: plan.Call, bound: Arguments, span: Span) -> Arguments:
    """The arguments of a call, added to those that an earlier call gave by name."""
    if not all(argument.named for argument in callee.arguments.values()):
        message = f"`{callee.span.brief}` already has its arguments"
        raise Fault(
            "call",
            message,
            span,
            help="a layer takes its input from the left: A → B",
        )
    return callee.arguments | bound


def looks_like_a_width(kernel: int, out: int) -> bool:
    """Whether a kernel given by position would be taken for PyTorch's `out_channels`."""
    return kernel > max(out, _LARGEST_USUAL_KERNEL)


def _gives_input_size(layer: type[Layer], given: Given) -> bool:
    """Whether a call is in PyTorch's order, in which the input size comes first."""
    sizes = [argument.value for argument in given.positional]
    if layer not in (Conv, ConvT, Linear):
        return bool(sizes) and layer in (BN, LN, RMSNorm, InstanceNorm)
    if len(sizes) != 2 or layer is Linear:
        return len(sizes) >= 2
    out, kernel = sizes
    is_wide = type(out) is type(kernel) is int and looks_like_a_width(kernel, out)
    return is_wide or any(word.text in ("k", "kernel_size") for word, _ in given.named)


def _input_size_fault(callee: plan.LayerCall, given: Given) -> Fault:
    name, order = callee.name.text, callee.entry.layer.positional
    spans = [argument.span for argument in given.positional]
    sizes, named = (
        [span.brief for span in spans],
        [argument.span.brief for _, argument in given.named],
    )
    fault = Fault(
        "input-size",
        f"{name} takes ({', '.join(order)}) and infers its input size",
        spans[0].to(spans[-1]),
    )
    found = fault.diagnostic
    shorter = f"leave it out: {name}({', '.join(sizes[1:] + named)})"
    if not order:
        found.message, found.help = (
            f"{name} infers its number of features",
            f"write {name}",
        )
    elif len(sizes) > len(order) + 1:
        found.help = f"give only ({', '.join(order)}) by position, and the rest by name"
    elif len(sizes) == 3:
        found.help = f"{shorter}; or, if the third is a stride, write s={sizes[2]}"
    elif len(order) == 2 and not any(
        word.text in ("k", "kernel_size") for word, _ in given.named
    ):
        found.message += f", so {sizes[1]} would be the kernel"
        found.help = (
            f"for {sizes[1]} filters write {name}({sizes[1]}, 3); if not, k={sizes[1]}"
        )
    else:
        found.help = shorter
        removal = Edit(Span(spans[0].source, spans[0].start, spans[1].start), "")
        if removal.span.text:
            premise = Premise(given.span, "features", given.positional[0].value)
            certain = _names_built_in(callee, given)
            found.fixes = [
                Fix("leave out the input size", (removal,), certain, premise)
            ]
    return fault
