"""Recognise attention: as `attend` where it is written out, and as the layer where that is exact."""

import re
from math import isclose, prod
from typing import Any

import torch

from archdsl.graph import Node, Value
from archdsl.layers import Layout
from archdsl.layers.attention import Attention
from archdsl.layers.functions.base import broadcast
from archdsl.layers.functions.products import SwapLastAxes
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.layers.functions.sequences import Attend
from archdsl.runtime.examples import storage_of
from archdsl.runtime.modules import FormulaLayer
from archdsl.runtime.tracing.editing import rewrite, shared_region, source
from archdsl.runtime.tracing.positions import causal_side
from archdsl.runtime.tracing.sizes import follows_input
from archdsl.runtime.tracing.trace import Trace

_MOVES = ("Rearrange", "[]", "Slice", ".T")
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
    """`softmax(scale * q @ k.T + bias) @ v`. It also turns a causal mask into the flag."""
    if node.kind == "@":
        _from_product(trace, node)
    if node.kind not in ("attend", "Attention") or node.shape[-2] != _keys(node):
        return
    named = dict(zip(node.input_names[::-1], node.inputs[::-1]))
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


def _origin(value: Value) -> tuple[Node | None, list[Node]]:
    """The node before the moves that give a value, and those moves in order."""
    moves: list[Node] = []
    while (node := value.producer) and node.kind in _MOVES and len(node.inputs) == 1:
        moves.insert(0, node)
        value = node.inputs[0]
    return node, moves


def _replayed(moves: list[Node], x: torch.Tensor) -> torch.Tensor:
    for node in moves:
        x = FormulaLayer(node)(x[None])[0]
    return x


def _rows(value: Value) -> tuple[Node, slice, list[Node]] | None:
    """The `Linear` whose features, or a run of them, are the heads of a value; which; and the moves."""
    linear, moves = _origin(value)
    if not (
        linear
        and linear.kind == "Linear"
        and len(linear.shape) == 2
        and len(linear.inputs) == 1
    ):
        return None
    places = torch.arange(prod(linear.shape), device="cpu").view(linear.shape)
    found, (heads, _, features) = _replayed(moves, places), value.shape
    rows = slice(start := int(found[0, 0, 0]), start + heads * features)
    if rows.stop > linear.shape[1] or not linear.x.is_batched or linear.x.rank != 1:
        return None
    wanted = places[:, rows].unflatten(1, (heads, -1)).transpose(0, 1)
    return (linear, rows, moves) if torch.equal(found, wanted) else None


def as_layer(trace: Trace, node: Node) -> None:
    """`attend` between projections that nothing else uses."""
    graph = trace.graph
    if (
        node.kind != "attend"
        or "mask" in node.input_names
        or any(len(x.shape) != 3 for x in node.inputs[:3])
    ):
        return
    merge = graph.only_user(node.output)
    out = graph.only_user(merge.output) if merge and merge.kind == "Rearrange" else None
    parts = [part for x in node.inputs[:3] if (part := _rows(x))]
    if not (
        merge
        and out
        and out.kind == "Linear"
        and len(out.inputs) == 1
        and len(parts) == 3
    ):
        return
    places = torch.arange(prod(node.shape), device="cpu").view(node.shape)
    linears = [linear for linear, _, _ in parts]
    x, context, other = (linear.inputs[0] for linear in linears)
    inside = {node, merge, *linears, *(move for _, _, moves in parts for move in moves)}
    q, k, v = node.inputs[:3]
    if not (
        torch.equal(_replayed([merge], places), places.transpose(0, 1).flatten(1))
        and context is other
        and k.shape == v.shape
        and q.shape[0] >= k.shape[0]
        and out.shape == x.shape
        and not (context is not x and trace.arguments[node].get("causal"))
        and _has_own_weights(trace, parts, out)
        and all(
            inside.issuperset(graph.users(each.output)) for each in inside - {merge}
        )
        and not any(each.output in graph.outputs.values() for each in inside)
    ):
        return
    weights = {
        f"{letter}_proj.{role}": tensor[rows]
        for letter, (linear, rows, _) in zip("qkvo", [*parts, (out, slice(None), [])])
        for role, tensor in trace.weights[linear].items()
    }
    biases = "".join(name[0] for name in weights if name.endswith("bias"))
    heads, _, features = q.shape
    rewrite(
        trace,
        out,
        Attention,
        [x],
        {
            "context": None if context is x else context,
            "score_bias": (node.inputs[3:] or [None])[0],
        },
        heads=heads,
        head_dim=None if heads * features == x.shape[-1] else features,
        kv_heads=None if k.shape[0] == heads else k.shape[0],
        bias={"": False, "qkvo": True}.get(biases, biases),
        **{name: vars(node.layer)[name] for name in ("causal", "scale", "dropout")},
    )
    trace.weights[out], out.region = weights, shared_region([*linears, out])
    out.weights = {name: tuple(each.shape) for name, each in weights.items()}
    out.params, out.module = (
        sum(map(prod, out.weights.values())),
        out.region.path if out.region else "",
    )


def _has_own_weights(
    trace: Trace, parts: list[tuple[Node, slice, list[Node]]], out: Node
) -> bool:
    """Whether each row of the projections is used once, here and nowhere else."""
    nodes = {out, *(linear for linear, _, _ in parts)}
    own = {storage_of(trace.weights[each]["weight"]) for each in nodes}
    users = sum(
        storage_of(x["weight"]) in own for x in trace.weights.values() if "weight" in x
    )
    rows = {(linear, rows.start) for linear, rows, _ in parts}
    widths = sum(rows.stop - rows.start for _, rows, _ in parts)
    return (
        users == len(nodes)
        and len(rows) == 3
        and widths == sum(each.shape[-1] for each in nodes - {out})
    )
