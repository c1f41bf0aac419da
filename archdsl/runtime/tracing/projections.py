"""Recognise `attend` between its four projections, as the layer `Attention`."""

from math import prod
from typing import Any, NamedTuple

import torch

from archdsl.graph import Node, Value
from archdsl.layers.attention import Attention
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing.editing import (
    MOVES,
    places_in,
    replayed,
    rewrite,
    shared_region,
)
from archdsl.runtime.tracing.trace import Trace


class _Heads(NamedTuple):
    """Queries, keys or values: some rows of a `Linear`, cut into heads, and perhaps normed and rotated."""

    linear: Node
    rows: slice
    nodes: list[Node]
    """Those after the `Linear`."""
    norm: Node | None
    base: float | None


def _way_to(value: Value, *kinds: str) -> list[Node]:
    """The nodes of these kinds that lead up to a value, one after the other."""
    nodes: list[Node] = []
    while (node := value.producer) and node.kind in kinds and len(node.inputs) == 1:
        nodes.insert(0, node)
        value = node.inputs[0]
    return nodes


def _heads(value: Value) -> _Heads | None:
    rope = _way_to(value, "rope")[-1:]
    nodes = _way_to(rope[0].inputs[0] if rope else value, *MOVES, "RMSNorm")
    linear = nodes[0].inputs[0].producer if nodes else None
    if not (linear and linear.kind == "Linear" and len(value.shape) == 3):
        return None
    if len(linear.shape) != 2 or linear.inputs[1:] or not linear.x.is_batched:
        return None
    norms = [node for node in nodes if node.kind == "RMSNorm"]
    (count, _, features), places = value.shape, places_in(linear.output)
    found = replayed((node for node in nodes if node not in norms), places)
    rows = slice(start := int(found[0, 0, 0]), start + count * features)
    if rows.stop > linear.shape[1] or norms[1:]:
        return None
    if any(norm.shape[-1] != features or not norm.weights for norm in norms):
        return None
    if not torch.equal(
        found, places[:, rows].unflatten(1, (count, -1)).transpose(0, 1)
    ):
        return None
    base = vars(rope[0].layer)["base"] if rope else None
    return _Heads(linear, rows, nodes + rope, norms[0] if norms else None, base)


def _key_mask(mask: Value) -> Value | None:
    """The tensor with one value for each key that a mask only repeats, if there is one."""
    moves = _way_to(mask, *MOVES)
    keys = moves[0].inputs[0] if moves else mask
    if not keys.tensor.is_batched or keys.shape != mask.shape[-1:]:
        return None
    if not (replayed(moves, places_in(keys)) == places_in(keys)).all():
        return None
    is_test = (
        keys.producer
        and keys.producer.kind == "!="
        and vars(keys.producer.layer)["right"] == 0
    )
    return keys.producer.inputs[0] if keys.producer and is_test else keys


def _options(q: _Heads, k: _Heads, v: _Heads) -> dict[str, Any] | None:
    """The layer's arguments for what queries and keys pass; None if it cannot treat them so."""
    norms = [each.norm and each.norm.layer for each in (q, k)]
    if v.norm or v.base or q.base != k.base or norms[0] != norms[1]:
        return None
    if not q.norm:
        return {"rope": q.base}
    given = vars(q.norm.layer)
    options = {
        "qk_norm": True,
        "norm_eps": given["eps"],
        "norm_offset": given["offset"],
    }
    return options | {"rope": q.base} if given["eps"] else None


def _has_own_weights(trace: Trace, parts: list[_Heads], out: Node) -> bool:
    """Whether each row of the projections is used once, here and nowhere else."""
    linears = {each.linear for each in parts}
    nodes = {out, *linears, *(each.norm for each in parts if each.norm)}
    own = {storage_of(trace.weights[each]["weight"]) for each in nodes}
    users = sum(
        storage_of(x["weight"]) in own for x in trace.weights.values() if "weight" in x
    )
    starts = {(each.linear, each.rows.start) for each in parts}
    width = sum(each.rows.stop - each.rows.start for each in parts)
    is_covered = len(starts) == 3 and width == sum(each.shape[-1] for each in linears)
    return users == len(own) == len(nodes) and is_covered


def _output_projection(trace: Trace, attend: Node) -> Node | None:
    merge = trace.graph.only_user(attend.output)
    out = (
        trace.graph.only_user(merge.output)
        if merge and merge.kind == "Rearrange"
        else None
    )
    if not (merge and out and out.kind == "Linear" and len(out.inputs) == 1):
        return None
    places = places_in(attend.output)
    return (
        out
        if torch.equal(replayed([merge], places), places.transpose(0, 1).flatten(1))
        else None
    )


def as_attention(trace: Trace, node: Node) -> None:
    if node.kind != "attend" or len(node.shape) != 3:
        return
    graph, (q, k, v) = trace.graph, node.inputs[:3]
    parts = [part for x in (q, k, v) if (part := _heads(x))]
    out = _output_projection(trace, node) if len(parts) == 3 else None
    if not out or (options := _options(*parts)) is None:
        return
    given = node.named_inputs
    mask = _key_mask(given["mask"]) if "mask" in given else None
    x, context, other = (each.linear.inputs[0] for each in parts)
    inside = {each.linear for each in parts}.union(*(each.nodes for each in parts))
    settings = {name: vars(node.layer)[name] for name in ("causal", "scale", "dropout")}
    if not (
        context is other
        and (mask or "mask" not in given)
        and k.shape == v.shape
        and q.shape[0] >= k.shape[0]
        and out.shape == x.shape
        and (context is x or not (settings["causal"] or options["rope"]))
        and _has_own_weights(trace, parts, out)
        and all({node, *inside}.issuperset(graph.users(each.output)) for each in inside)
        and not any(each.output in graph.outputs.values() for each in inside)
    ):
        return
    for region in out.regions():
        region.inputs = [
            (n, out.output if y is out.inputs[0] else y) for n, y in region.inputs
        ]
    weights = _weights(trace, parts, out)
    biases = "".join(name[0] for name in weights if name.endswith("bias"))
    heads, _, features = q.shape
    rewrite(
        trace,
        out,
        Attention,
        [x],
        {
            "context": None if context is x else context,
            "mask": mask,
            "score_bias": given.get("bias"),
        },
        heads=heads,
        head_dim=None if heads * features == x.shape[-1] else features,
        kv_heads=None if k.shape[0] == heads else k.shape[0],
        bias={"": False, "qkvo": True}.get(biases, biases),
        **settings,
        **options,
    )
    trace.weights[out], out.region = weights, shared_region([*inside, out])
    out.weights = {name: tuple(each.shape) for name, each in weights.items()}
    out.params = sum(map(prod, out.weights.values()))
    out.module = out.region.path if out.region else ""


def _weights(trace: Trace, parts: list[_Heads], out: Node) -> dict[str, torch.Tensor]:
    weights = {}
    for letter, part in zip("qkv", parts):
        for role, tensor in trace.weights[part.linear].items():
            weights[f"{letter}_proj.{role}"] = tensor[part.rows]
        if part.norm:
            weights[f"{letter}_norm.weight"] = trace.weights[part.norm]["weight"]
    return weights | {f"o_proj.{role}": x for role, x in trace.weights[out].items()}
