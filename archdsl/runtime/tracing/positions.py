"""Recognise learned positions, the rotary encoding, and causal masks."""

from math import prod

import torch

from archdsl.graph import Node, Value
from archdsl.layers import Layout
from archdsl.layers.embedding import PosEmbed
from archdsl.layers.functions.elementwise import Negative
from archdsl.layers.functions.indexing import Range
from archdsl.layers.functions.sequences import Rope
from archdsl.runtime.tracing.editing import MOVES, places_in, replayed, rewrite, source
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


def counts_from_zero(value: object) -> bool:
    node = _past_cuts(value).producer if isinstance(value, Value) else None
    return bool(node and node.kind == "arange" and vars(node.layer)["stop"] is None)


def as_pos_embed(trace: Trace, node: Node) -> None:
    """Replaces `x + Embed(arange(length))` with `PosEmbed`."""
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


def _past_moves(value: Value) -> Node | None:
    """The node before those that keep all of a value, and only turn it or add axes."""
    while (node := value.producer) and node.kind in MOVES and not node.inputs[1:]:
        if prod(node.x.shape) != prod(node.shape):
            break
        value = node.inputs[0]
    return node


def _rotary_base(waves: Value, kind: str) -> float | None:
    """The base of `cos` or `sin` of each position times each rate, twice over."""
    wave = _past_moves(waves)
    twice = _past_moves(wave.inputs[0]) if wave and wave.kind == kind else None
    if not (
        twice
        and twice.kind == "Concat"
        and len(twice.inputs) == 2 == twice.inputs.count(twice.inputs[0])
    ):
        return None
    angles = _past_moves(twice.inputs[0])
    if not (
        angles
        and angles.kind in ("*", "@", "einsum")
        and twice.shape[-2:] == waves.shape[-2:]
    ):
        return None
    factors = {node.kind: node for node in map(_past_moves, angles.inputs) if node}
    if factors.keys() != {"^", "arange"} or not counts_from_zero(
        factors["arange"].output
    ):
        return None
    steps, half = factors["^"].inputs[0].producer, waves.shape[-1] // 2
    if not (
        steps
        and steps.kind == "/"
        and vars(steps.layer)["right"] == -half == -steps.shape[0]
    ):
        return None
    return (
        vars(factors["^"].layer)["left"] if counts_from_zero(steps.inputs[0]) else None
    )


def _is_half_turn(trace: Trace, turned: Value, x: Value) -> bool:
    """Whether it is `concat(-second half, first half)` of the features of `x`."""
    joined = source(trace, turned, "Concat")
    negated = (
        source(trace, joined.inputs[0], "-")
        if joined and len(joined.inputs) == 2
        else None
    )
    if not (
        joined
        and negated
        and isinstance(negated.layer, Negative)
        and turned.shape == x.shape
    ):
        return False
    places = places_in(x)
    halves = (
        source(trace, each, "[]", "Slice")
        for each in (joined.inputs[1], negated.inputs[0])
    )
    return all(
        half and half.inputs == [x] and torch.equal(replayed([half], places), wanted)
        for half, wanted in zip(halves, places.chunk(2, -1))
    )


def as_rope(trace: Trace, node: Node) -> None:
    """Replaces `x * cos + rotate_half(x) * sin` with `rope`."""
    products = (
        [source(trace, each, "*") for each in node.inputs] if node.kind == "+" else []
    )
    match [each.inputs for each in products if each]:
        case [[x, cos], [turned, sin]] if x.tensor.is_batched and x.shape == node.shape:
            base = _rotary_base(cos, "cos")
            if (
                base
                and base == _rotary_base(sin, "sin")
                and _is_half_turn(trace, turned, x)
            ):
                rewrite(
                    trace, node, Rope, [x], base=int(base) if base % 1 == 0 else base
                )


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
