"""Rewrite a traced graph into the layers that a person would have written."""

from torch import nn

from archdsl.graph import Node, Value
from archdsl.layers import DType, Layer, Layout
from archdsl.layers.arguments import per_axis
from archdsl.layers.functions.base import TensorFunction
from archdsl.layers.functions.elementwise import Operator
from archdsl.layers.linear import Affine
from archdsl.layers.merge import Add, Mul, Sub
from archdsl.layers.noise import DO, ChannelDropout
from archdsl.layers.pooling import GAP, GMP
from archdsl.runtime.tracing import attention, positions, projections
from archdsl.runtime.tracing.editing import rewrite, shared_region, source
from archdsl.runtime.tracing.sizes import follows_input
from archdsl.runtime.tracing.trace import Trace

_MERGES: dict[str, type[Layer]] = {"+": Add, "-": Sub, "*": Mul}


def tidy(trace: Trace, fusing: bool = True) -> None:
    """Simplifies a trace, and removes the nodes that no output needs.

    With `fusing`, weights may move to other nodes.
    """
    graph = trace.graph
    _nest_growing_concatenations(trace)
    graph.prune()
    rules = [
        _drop_if_idle,
        _pad_as_same,
        _pool_globally,
        _norm_in_place,
        positions.as_rope,
        attention.as_attend,
    ]
    rules += [positions.as_pos_embed, projections.as_attention] * fusing
    for rule in rules:
        for node in graph:
            rule(trace, node)
        graph.prune()
    depths = dict.fromkeys(graph.inputs, 0)
    for node in graph:
        depths[node.output] = 1 + max(map(depths.__getitem__, node.inputs), default=0)
        _operator_as_layer(trace, node, depths)
    _raise_constants(trace)


def _drop_if_idle(trace: Trace, node: Node) -> None:
    """Removes a node that changes nothing.

    In a Sequential a dropout of 0 stays, since later names count it.
    """
    if isinstance(node.layer, DO | ChannelDropout) and not vars(node.layer)["p"]:
        holder = node.region.parent if node.region else None
        if not (holder and isinstance(trace.modules[holder], nn.Sequential)):
            trace.graph.bypass(node)
    elif node.kind == "DropPath" and not vars(node.layer)["p"] and node in trace.each:
        trace.graph.bypass(node)


def _pad_as_same(trace: Trace, node: Node) -> None:
    """Padding that is computed for the convolution after it, as TensorFlow does."""
    pad = source(trace, node.inputs[0], "Pad") if node.kind == "Conv" else None
    if not pad or not follows_input(trace.arguments[pad]) or vars(node.layer)["p"] != 0:
        return
    x, given = pad.x, vars(pad.layer)
    window = [per_axis(vars(node.layer)[name], x.rank) for name in "ksd"]
    totals = (
        max((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in zip(x.spatial, *window)
    )
    sides = [per_axis(cells, 2) for cells in per_axis(given["n"], x.rank)]
    if given["mode"] == "zeros" and sides == [(n // 2, n - n // 2) for n in totals]:
        node.layer = node.layer.with_arguments(p="same")
        trace.arguments[node]["p"] = "same"
        trace.graph.bypass(pad)


def _pool_globally(trace: Trace, node: Node) -> None:
    pool = (
        source(trace, node.inputs[0], "AdaptiveAP", "AdaptiveMP")
        if node.kind == "Flatten"
        else None
    )
    if (
        pool
        and trace.arguments[pool]["size"] == 1
        and pool.x.is_map
        and pool not in trace.each
    ):
        rewrite(trace, node, GAP if pool.kind == "AdaptiveAP" else GMP, pool.inputs)
        node.region = shared_region([node, pool])


def _norm_in_place(trace: Trace, node: Node) -> None:
    """A norm works on the channels of a map where they are."""
    if node.kind != "ChannelsFirst":
        return
    norm = source(trace, node.inputs[0], "LN", "RMSNorm")
    move = source(trace, norm.inputs[0], "ChannelsLast", "Tokens") if norm else None
    if norm and move and move.x.is_map and move.x.shape == node.shape:
        norm.output.tensor = node.tensor
        trace.dims[norm.output] = trace.dims[node.output]
        trace.graph.bypass(move)
        trace.graph.bypass(node)


def _is_equation(node: Node | None) -> bool:
    return (
        node is not None
        and isinstance(node.layer, TensorFunction)
        and node.kind != "read_as"
    )


def _operator_as_layer(trace: Trace, node: Node, depths: dict[Value, int]) -> None:
    """An operator between layers is a merge or an `Affine`, which stand in a chain."""
    layer, tensors = node.layer, [each.tensor for each in node.inputs]
    if not isinstance(layer, Operator) or follows_input(trace.arguments[node]):
        return
    if not all(x.is_batched and x.dtype is DType.FLOAT and x.shape for x in tensors):
        return
    in_equation = [_is_equation(each.producer) for each in node.inputs]
    if len(tensors) == 1:
        users = trace.graph.users(node.output)
        if not (
            any(in_equation)
            or any(map(_is_equation, users))
            and not _is_scaling(trace, node)
        ):
            _as_affine(trace, node, layer)
        return
    a, b = tensors
    is_alike = len(a.shape) == len(b.shape) and {a.layout, b.layout} != {
        Layout.FIRST,
        Layout.LAST,
    }
    is_sum = layer.symbol == "+" and a.shape == b.shape
    if layer.symbol not in _MERGES or not (is_alike or a.is_vector or b.is_vector):
        return
    if any(in_equation) and not (is_sum and not all(in_equation)):
        return
    broadcasts = len(a.shape) != len(b.shape) or any(
        m != n and 1 in (m, n) for m, n in zip(a.shape, b.shape)
    )
    options = {} if layer.symbol == "*" else {"broadcast": broadcasts}
    # The body of a residual connection comes before its shortcut.
    inputs = (
        sorted(node.inputs, key=lambda x: -depths[x])
        if layer.symbol == "+" and not broadcasts
        else node.inputs
    )
    rewrite(trace, node, _MERGES[layer.symbol], inputs, **options)


def _is_scaling(trace: Trace, node: Node) -> bool:
    """Whether an operator leads only to more that will be layers."""
    users = trace.graph.users(node.output)
    return all(
        user.kind in ("+", "-", "*") and all(x.tensor.is_batched for x in user.inputs)
        for user in users
    )


def _as_affine(trace: Trace, node: Node, layer: Operator) -> None:
    number = layer.left if layer.right is None else layer.right
    assert number is not None
    forms = {"+": (1, number), "*": (number, 0)}
    if layer.right is None:
        forms["-"] = -1, number
    elif number:
        forms |= {"-": (1, -number), "/": (float(f"{1 / number:.8g}"), 0)}
    if layer.symbol in forms and abs(number) < 1e30:
        mul, add = forms[layer.symbol]
        rewrite(trace, node, Affine, node.inputs, mul=mul, add=add)


def _raise_constants(trace: Trace) -> None:
    """A weight or a constant belongs to the innermost module that holds all its uses."""
    for node in reversed(trace.graph.nodes):
        if not node.inputs:
            node.region = shared_region([node, *trace.graph.users(node.output)])


def _nest_growing_concatenations(trace: Trace) -> None:
    """cat(a, b, c) after cat(a, b) extends that one, as in DenseNet. Both then stand between the modules."""
    graph, earlier = trace.graph, dict[tuple[object, ...], Node]()
    for node in graph:
        if node.kind == "Concat":
            key = vars(node.layer)["axis"], *node.inputs
            if shorter := earlier.get(key[:-1]):
                graph.set_inputs(node, [shorter.output, node.inputs[-1]])
                node.region = shorter.region = shared_region([node, shorter])
            earlier[key] = node
