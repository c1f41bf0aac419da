"""Recognise learned positions and causal masks."""

from archdsl.graph import Node, Value
from archdsl.layers import Layout
from archdsl.layers.embedding import PosEmbed
from archdsl.layers.functions.indexing import Range
from archdsl.runtime.tracing.editing import rewrite, source
from archdsl.runtime.tracing.trace import Trace

_ORDERINGS = {">=": "<", "<=": ">", ">": "<=", "<": ">="}
"""Each with its opposite."""


def _keeps_start(node: Node) -> bool:
    """Whether a node at most adds or drops axes of size 1, and cuts the ends off others."""
    if node.kind != "[]" or node.inputs[1:]:
        return False
    sizes = [size for size in node.x.shape if size > 1]
    items = vars(node.layer)["items"]
    starts = all(
        not isinstance(each, Range) or not (each.start or each.step) for each in items
    )
    return starts and len(sizes) == sum(size > 1 for size in node.shape)


def _past_cuts(value: Value) -> Value:
    while value.producer and _keeps_start(value.producer):
        value = value.producer.inputs[0]
    return value


def counts_from_zero(value: Value) -> bool:
    node = _past_cuts(value).producer
    return bool(node and node.kind == "arange" and vars(node.layer)["stop"] is None)


def as_pos_embed(trace: Trace, node: Node) -> None:
    """`x + Embed(arange(length))`."""
    if node.kind != "+" or len(node.inputs) != 2:
        return
    for x, table in (node.inputs, node.inputs[::-1]):
        embed = source(trace, table, "Embed")
        is_tokens = (
            x.tensor.layout is Layout.LAST
            and x.tensor.rank == 1
            and not x.tensor.patches
        )
        if not (embed and is_tokens and x.tensor.is_batched and table.shape == x.shape):
            continue
        given, weights = vars(embed.layer), trace.weights[embed]
        is_alone = (
            sum(
                each.get("weight") is weights["weight"]
                for each in trace.weights.values()
            )
            == 1
        )
        if (
            counts_from_zero(embed.inputs[0])
            and given["padding_idx"] is None
            and is_alone
        ):
            rewrite(trace, node, PosEmbed, [x], max_len=given["vocab"])
            trace.weights[node], node.weights = weights, embed.weights
            node.region, node.module, node.params = (
                embed.region,
                embed.module,
                embed.params,
            )
            return


def causal_side(value: Value) -> bool | None:
    """True for a mask that holds where a key is not after its query, False for its opposite, else None."""
    node = _past_cuts(value).producer
    if node is None:
        return None
    given = vars(node.layer)
    if node.kind == "not" or (node.kind in ("==", "!=") and given["right"] in (0, 1)):
        inner = causal_side(node.inputs[0])
        keeps = node.kind != "not" and (node.kind == "==") == given["right"]
        return None if inner is None else inner == keeps
    if node.kind == "if" and (given["left"], given["right"]) in ((1, 0), (0, 1)):
        inner = causal_side(node.inputs[0])
        return None if inner is None else inner == given["left"]
    if node.kind not in _ORDERINGS or len(node.inputs) != 2:
        return None
    if not all(map(counts_from_zero, node.inputs)):
        return None
    is_row = [
        x.shape[-1:] == (1,) and len(x.shape) > 1 and x.shape[-2] > 1
        for x in node.inputs
    ]
    is_column = [x.shape[-1:] > (1,) for x in node.inputs]
    earlier = (
        ">="
        if is_row[0] and is_column[1]
        else "<="
        if is_row[1] and is_column[0]
        else ""
    )
    return {earlier: True, _ORDERINGS.get(earlier): False}.get(node.kind)
