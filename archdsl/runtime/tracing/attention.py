"""Recognise attention that is written out, as `attend`."""

import re
from math import isclose, prod
from typing import Any

from archdsl.graph import Node, Value
from archdsl.layers import Layout
from archdsl.layers.functions.base import broadcast
from archdsl.layers.functions.products import SwapLastAxes
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.layers.functions.sequences import Attend
from archdsl.runtime.tracing.editing import rewrite, source
from archdsl.runtime.tracing.positions import causal_side
from archdsl.runtime.tracing.sizes import follows_input
from archdsl.runtime.tracing.trace import Trace

# A score this low has no weight beside an ordinary one.
_NEGLIGIBLE = -1e4


def _without_factor(trace: Trace, x: Value) -> tuple[Value, float]:
    """A value before the positive numbers that it is multiplied or divided by, and their product."""
    node = source(trace, x, "*", "/")
    if not node or node.inputs[1:] or follows_input(trace.arguments[node]):
        return x, 1
    left, right = (vars(node.layer)[side] for side in ("left", "right"))
    factor = (left or right) if node.kind == "*" else right and 1 / right
    if not factor or factor < 0:
        return x, 1
    x, earlier = _without_factor(trace, node.inputs[0])
    return x, factor * earlier


def _hides_later_keys(node: Node | None) -> bool:
    """Whether a choice puts a negligible number wherever a key is after its query."""
    if (
        not (node and node.kind == "if")
        or (side := causal_side(node.inputs[0])) is None
    ):
        return False
    hidden = vars(node.layer)["right" if side else "left"]
    return hidden is not None and hidden <= _NEGLIGIBLE


def _is_causal_bias(bias: Value) -> bool:
    while (
        bias.producer
        and bias.producer.kind == "[]"
        and bias.producer.x.shape[-2:] == bias.shape[-2:]
    ):
        bias = bias.producer.inputs[0]
    node = bias.producer
    return bool(node and _hides_later_keys(node) and 0 in vars(node.layer).values())


def as_attend(trace: Trace, node: Node) -> None:
    """Replaces `softmax(scale * q @ k.T + bias) @ v` with `attend`, and a causal mask with the flag."""
    if node.kind == "@":
        _from_product(trace, node)
    if node.kind not in ("attend", "Attention") or node.shape[-2] != _keys(node):
        return
    named = node.named_inputs
    for name, x in named.items():
        is_causal = causal_side(x) if name == "mask" else _is_causal_bias(x)
        if is_causal and "context" not in named and prod(x.shape[:-2]) == 1:
            operands = node.inputs[: -len(named)]
            arguments = trace.arguments[node] | {"causal": True}
            rewrite(
                trace,
                node,
                type(node.layer),
                operands,
                named | {name: None},
                **arguments,
            )
            return


def _keys(node: Node) -> int:
    return node.inputs[1 if node.kind == "attend" else 0].shape[-2]


def _from_product(trace: Trace, node: Node) -> None:
    weights, v = node.inputs
    dropout = source(trace, weights, "DO")
    softmax = source(trace, dropout.inputs[0] if dropout else weights, "Softmax")
    if not softmax or vars(softmax.layer)["axis"] is not None or softmax.x.is_map:
        return
    scores, options, bias = softmax.inputs[0], dict[str, Any](), None
    if (
        (choice := source(trace, scores, "if"))
        and len(choice.inputs) == 2
        and _hides_later_keys(choice)
    ):
        scores, options["causal"] = choice.inputs[1], True
    sums: list[Node] = []
    while (total := source(trace, scores, "+")) and total.inputs[1:]:
        scores = total.inputs[0]
        sums.insert(0, total)
    scores, scale = _without_factor(trace, scores)
    product = source(trace, scores, "@")
    if (
        not product
        or scores.shape != weights.shape
        or min(len(x.shape) for x in (v, *product.inputs)) < 2
    ):
        return
    (q, q_scale), (keys, k_scale) = (_without_factor(trace, x) for x in product.inputs)
    is_square = weights.shape[-1] == weights.shape[-2]
    if (options and not is_square) or not (k := _transposed(trace, keys)):
        return
    for total in sums:
        if bias:
            # The sum of the terms so far takes the place of their sum with the scores.
            trace.graph.set_inputs(total, [bias, total.inputs[1]])
            total.output.tensor = total.tensor._replace(
                shape=broadcast([x.shape for x in total.inputs]) or (),
                batch=() if any(x.tensor.is_batched for x in total.inputs) else None,
            )
            trace.dims[total.output] = total.shape
        bias = total.output if bias else total.inputs[1]
    scale *= q_scale * k_scale
    options["scale"] = (
        None
        if isclose(scale, q.shape[-1] ** -0.5, rel_tol=1e-6)
        else float(f"{scale:.8g}")
    )
    options["dropout"] = vars(dropout.layer)["p"] if dropout else 0
    rewrite(trace, node, Attend, [q, k, v], {"bias": bias}, **options)
    if q.tensor.layout is Layout.LAST and len(q.shape) == len(node.shape):
        node.output.tensor = node.tensor._replace(layout=Layout.LAST)


def _transposed(trace: Trace, keys: Value) -> Value | None:
    """The value whose last two axes have been swapped to give this one."""
    node = source(trace, keys, ".T", "Rearrange")
    if not node or isinstance(node.layer, SwapLastAxes):
        return node.inputs[0] if node else None
    before, after = vars(node.layer)["pattern"].split(" → ")
    groups = _groups(after)
    pattern = f"{before} → {' '.join([*groups[:-2], *groups[:-3:-1]])}"
    rewrite(
        trace,
        node,
        Rearrange,
        node.inputs,
        **trace.arguments[node] | {"pattern": pattern},
    )
    dims = trace.dims[keys]
    trace.dims[keys] = (*dims[:-2], *dims[:-3:-1])
    keys.tensor = keys.tensor.reshaped((*keys.shape[:-2], *keys.shape[:-3:-1]))
    return keys


def _groups(side: str) -> list[str]:
    return re.findall(r"\(.*?\)|\w+", side)
