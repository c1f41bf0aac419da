"""Warn about what passes every size check and is still almost surely a mistake."""

import re
from collections.abc import Iterator

from archdsl.analysis.outline import is_operation, origin
from archdsl.diagnostics import Diagnostic, Span
from archdsl.evaluate.files import Defined
from archdsl.graph import Graph, Node
from archdsl.layers.activation import Activation, Softmax
from archdsl.layers.noise import Dropouts

_ALLOW = re.compile(r"(?m)^([^#\r\n]*)#[ \t]*allow:?[ \t]+([\w, \t-]+)")
_WITHOUT_RELU = {"FC": "Linear", "CNN": "Conv"}


def warnings_for(net: Defined, graph: Graph | None) -> list[Diagnostic]:
    """Warnings about a net that runs, but is probably not what was meant.

    `graph` is None if some of its sizes are unknown.
    """
    found = list(_unused_parameters(net))
    if graph:
        found += _in_graph(graph)
    first = {(each.code, each.span): each for each in reversed(found)}
    kept = [each for each in first.values() if not _is_allowed(each)]
    for warning in kept:
        warning.notes.append(
            f"if this is intended, end the line with `# allow: {warning.code}`"
        )
    return kept


def _warning(
    code: str, message: str, span: Span, help: str, *related: tuple[Span, str]
) -> Diagnostic:
    return Diagnostic(code, message, span, "warning", related=list(related), help=help)


def _is_allowed(warning: Diagnostic) -> bool:
    """The comment silences its own line, or, on a line by itself, the whole file."""
    source = warning.span.source
    return any(
        warning.code in re.split(r"[,\s]+", comment[2])
        and (
            not comment[1].strip("\ufeff \t")
            or source.position(comment.start(2))[0] == warning.span.line
        )
        for comment in (_ALLOW.finditer(source.text) if "allow" in source.text else ())
    )


def _unused_parameters(net: Defined) -> Iterator[Diagnostic]:
    for definition, name in net.namespace.names.unused_parameters:
        if not name.text.startswith("_"):
            message = f"{definition.name.text} never uses its parameter `{name.text}`"
            yield _warning(
                "unused-parameter", message, name.span, "use it, or remove it"
            )


def _in_graph(graph: Graph, is_net: bool = True) -> Iterator[Diagnostic]:
    for node in graph.nodes:
        layer, kind = node.layer, node.kind
        if node.expert:
            yield from _in_graph(node.expert, is_net=False)
        elif kind == "ReLU":
            yield from _relu(node, graph, is_net)
        elif kind == "Linear":
            yield from _linear(node, graph.only_user(node.output))
        elif isinstance(layer, Softmax) and _has_one_unit(node, layer):
            message = (
                f"{kind} over one unit always gives {1 if kind == 'Softmax' else 0}"
            )
            yield _warning(
                "single-softmax",
                message,
                node.span,
                "for one probability use Sigmoid; for Softmax, give each class a unit",
            )
        elif isinstance(layer, Dropouts) and layer.p == 1:
            help = "p is the chance of dropping, not of keeping; for no dropout write 0"
            yield _warning(
                "full-dropout",
                f"{kind}(1) zeroes everything in training",
                node.span,
                help,
            )


def _has_one_unit(node: Node, layer: Softmax) -> bool:
    """Scores that an equation computes may number one only for this input."""
    before = origin(node.inputs[0]).producer
    return layer.size(node.x) == 1 and not (before and is_operation(before))


def _relu(node: Node, graph: Graph, is_net: bool) -> Iterator[Diagnostic]:
    # The consumer is the next layer that is not dropout or a flatten.
    last = node
    user = consumer = graph.only_user(node.output)
    while consumer and consumer.kind in ("DO", "ChannelDropout", "Flatten"):
        last, consumer = consumer, graph.only_user(consumer.output)
    before = node.inputs[0].producer
    plain = _WITHOUT_RELU.get(node.written)
    is_logits = plain or (before and before.kind == "Linear")
    what = f"the ReLU in {node.written}" if plain else "this ReLU"
    help = f"write {plain} in place of {node.written}" if plain else "remove it"
    if is_logits and is_net and not graph.users(last.output):
        yield _warning(
            "relu-on-logits",
            f"{what} ends the net, so no output can be negative",
            node.span,
            help,
        )
    elif (
        is_logits
        and consumer
        and (isinstance(consumer.layer, Softmax) or consumer.kind == "Sigmoid")
    ):
        message = f"{what} zeroes the negative logits before {consumer.kind}"
        yield _warning("relu-on-logits", message, node.span, help, (consumer.span, ""))
    elif plain and user and (user.kind == "BN" or isinstance(user.layer, Activation)):
        message = f"{node.written} already ends in a ReLU, which comes before this {user.kind}"
        then = f"{help}, or, to keep this order, {plain} → ReLU → {user.kind}"
        yield _warning("hidden-relu", message, node.span, then, (user.span, ""))


def _linear(node: Node, user: Node | None) -> Iterator[Diagnostic]:
    if not (user and user.kind == "Linear" and user.within == node.within):
        return
    if user.inputs[0] is not node.output:
        return
    # A narrow layer between two wider ones is a low-rank factoring, or an autoencoder's code.
    if node.tensor.features >= min(node.x.features, user.tensor.features):
        message = "two linear layers with nothing between them can do no more than one"
        help = "put an activation between them, or write FC for the first"
        yield _warning(
            "stacked-linear", message, node.span, help, (user.span, "the second")
        )
