"""Align the layers of two nets, to see what changed and which weights still have a place."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from archdsl import limits
from archdsl.analysis.branches import Branches, Route, call_text
from archdsl.analysis.rewiring import Rewiring
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Graph, Node, Value
from archdsl.layers import Shape
from archdsl.layers.functions.axes import Stack
from archdsl.layers.merge import Concat

Scores = NDArray[np.int32]


class _Fact(NamedTuple):
    """Something that makes two layers likelier to be the same layer, if they share it."""

    weight: int
    of: Callable[[Node], Hashable]
    counts: Callable[[Node], bool] = lambda _: True
    """Whether it says anything about this new layer."""


def _is_pinned(node: Node) -> bool:
    """Whether labels alone make up its path."""
    return ".".join(node.labels) == node.module


_FACTS = [
    _Fact(1, lambda node: node.kind),
    _Fact(4, call_text),
    _Fact(2, lambda node: (*(x.shape for x in node.inputs[:1]), node.shape)),
    _Fact(4, lambda node: tuple(node.weights.values())),
    _Fact(1, lambda node: node.labels),
    # A label pins a layer down: by the same labels, and more so by a path that only labels make up.
    _Fact(8, lambda node: node.labels, lambda new: bool(new.labels)),
    _Fact(32, lambda node: node.module, _is_pinned),
]


class Pair(NamedTuple):
    old: Node | None
    new: Node | None
    rewired: tuple[str, ...] = ()
    """How its inputs, or the weights that it shares, have changed."""

    @property
    def status(self) -> str:
        if self.old is None or self.new is None:
            return "added" if self.new else "removed"
        old, new = self.old, self.new
        alike = call_text(old) == call_text(new)
        sized_alike = (old.shape, old.weights) == (new.shape, new.weights)
        return "same" if alike and sized_alike and not self.rewired else "changed"


class Comparison(NamedTuple):
    pairs: list[Pair]
    ambiguous: list[Node]
    """The old layers whose weights could equally well belong in another place, or in none."""
    reordered: list[Node]
    """The new concatenations that hand their parts to later weights in another order."""
    interface: list[str]
    """How the inputs and outputs have changed."""
    merit: tuple[int, int]
    """Ranks alignments: by the total likeness, and then by how few connections differ."""

    def moves(self) -> dict[str, str]:
        """For each tensor of the old net that still fits, its key in the new one."""
        layers = [(old, new) for old, new, _ in self.pairs if old and new]
        # Of the runs of a reused layer, the first decides.
        layers.sort(key=lambda pair: sum(not each.is_first_run for each in pair))
        moves: dict[str, str] = {}
        taken = set()
        for old, new in layers:
            before, after = _state(old), _state(new)
            for name, shape in before.items():
                was, now = old.key(name), new.key(name)
                # A layer whose weight has changed shape starts anew as a whole.
                weight = f"{name.rpartition('.')[0]}.weight" if old.expert else "weight"
                fits = after.get(name) == shape and before.get(weight) == after.get(
                    weight
                )
                if fits and was not in moves and now not in taken:
                    moves[was] = now
                    taken.add(now)
        return moves

    def doubts(self) -> Iterator[str]:
        """Why the old weights cannot safely be loaded by this alignment."""
        if self.ambiguous:
            yield (
                f"The alignment is ambiguous: {_shown(self.ambiguous)} could each match another of "
                "several equal layers. "
                "Give the added layers labels, or label the kept ones with their old names."
            )
        if self.reordered:
            yield (
                f"The branches of {_shown(self.reordered)} are in another order, so the old weights "
                "of later layers would read the wrong values. Write them in their old order."
            )


def _state(node: Node) -> dict[str, Shape]:
    return node.weights | node.ask(node.layer.buffers) | node.buffers


def _shown(nodes: list[Node]) -> str:
    return listed(abridged([node.name for node in nodes], 4))


def compare(old: Graph, new: Graph) -> Comparison:
    """Align the layers in the order written and with branches sorted, and keep the likelier result."""
    if len(old.nodes) * len(new.nodes) > limits.COMPARED_PAIRS:
        raise UsageError(
            f"the nets have {len(old.nodes):,} and {len(new.nodes):,} layers; "
            f"the limit on their product is {limits.COMPARED_PAIRS:,}"
        )
    numbers: dict[Hashable, int] = {}
    before, after = Branches(old, numbers), Branches(new, numbers)
    outputs = old.outputs.keys() & new.outputs.keys()
    orders = [(old.nodes, new.nodes)]
    if (
        each := (before.sorted_nodes(outputs), after.sorted_nodes(outputs))
    ) not in orders:
        orders.append(each)
    alignments = (_align(before, after, *order) for order in orders)
    return max(alignments, key=lambda each: each.merit)


def _align(
    old: Branches, new: Branches, olds: list[Node], news: list[Node]
) -> Comparison:
    """The alignment of two running orders with the most likeness. Among equals, earlier layers pair up."""
    scores = _scorer(olds, news, _may_pair(old, new, news))
    # after[i, j] is the best total for the layers from i and j on.
    after = np.zeros((len(olds) + 1, len(news) + 1), np.int32)
    for i in reversed(range(len(olds))):
        after[i, :-1] = np.maximum.accumulate(
            np.maximum(after[i + 1, :-1], after[i + 1, 1:] + scores(i))[::-1]
        )[::-1]
    pairs = list(_pairs(olds, news, scores, after))
    partners = {a: b for a, b, _ in pairs if a and b}
    rewiring = Rewiring(old.graph, new.graph, partners)
    pairs = [Pair(a, b, rewiring.changes(a, b) if a and b else ()) for a, b, _ in pairs]
    weighted = {b for b in partners.values() if b.weights}
    reordered = [
        b
        for a, b in partners.items()
        if isinstance(b.layer, Concat | Stack)
        and rewiring.is_reordered(a, b)
        and weighted & new.graph.downstream([b])
    ]
    doubtful = _ambiguous(olds, news, scores, after)
    doubtful.update(_perhaps_crossed(old, new, partners))
    ambiguous = [node for node in old.graph.nodes if node in doubtful]
    interface = list(rewiring.interface())
    differences = sum(len(pair.rewired) for pair in pairs) + len(interface)
    merit = int(after[0, 0]), -differences
    return Comparison(pairs, ambiguous, reordered, interface, merit)


def _may_pair(
    old: Branches, new: Branches, news: list[Node]
) -> Callable[[Node], NDArray[np.bool_]]:
    """Gives the new layers that an old one may pair with: those with its route, or its labelled path."""
    kept = Route(
        frozenset(each.name for each in old.graph.inputs)
        & {each.name for each in new.graph.inputs},
        frozenset(old.graph.outputs.keys() & new.graph.outputs.keys()),
    )
    pinned = np.array([node.module if _is_pinned(node) else "" for node in news])

    @cache
    def on_route(route: Route) -> NDArray[np.bool_]:
        # A name that only one net has may be a new name for the same thing.
        return np.array(
            [
                all(
                    was & now or not (was | now) & names
                    for was, now, names in zip(route, new.routes[node.output], kept)
                )
                for node in news
            ],
            bool,
        )

    return lambda node: on_route(old.routes[node.output]) | (pinned == node.module)


def _perhaps_crossed(
    old: Branches, new: Branches, partners: Mapping[Node, Node]
) -> Iterator[Node]:
    """The old layers that look more like a layer on a branch beside their partner than like it."""
    formers = {b: a for a, b in partners.items()}
    downstream = cache(lambda node: new.graph.downstream([node]))
    looks: list[tuple[Mapping[Value, Hashable], Mapping[Value, Hashable]]] = [
        (old.stands, new.stands),
        (old.computes, new.computes),
    ]
    for was, now in looks:
        unexplained = defaultdict(list)
        for node in new.graph.nodes:
            if node not in formers or was[formers[node].output] != now[node.output]:
                unexplained[now[node.output]].append(node)
        for a, b in partners.items():
            if not _state(a) or was[a.output] == now[b.output] or _is_pinned(b):
                continue
            if any(
                _state(rival) == _state(a) == _state(b)
                and not _is_pinned(rival)
                and rival not in downstream(b)
                and b not in downstream(rival)
                for rival in unexplained[was[a.output]]
            ):
                yield a


def _scorer(
    olds: list[Node], news: list[Node], may_pair: Callable[[Node], NDArray[np.bool_]]
) -> Callable[[int], Scores]:
    """Gives an old layer's likeness to each new one, or -1 where they cannot be the same layer."""
    numbers: dict[Hashable, int] = {}

    def numbered(fact: _Fact, new: Node) -> int:
        return (
            numbers.setdefault((fact, fact.of(new)), len(numbers))
            if fact.counts(new)
            else -2
        )

    of_news = np.array([[numbered(fact, new) for new in news] for fact in _FACTS])
    of_olds = [
        tuple(numbers.get((fact, fact.of(old)), -1) for fact in _FACTS) for old in olds
    ]
    weights = np.array([fact.weight for fact in _FACTS])

    # Large nets repeat a few layers, so few rows differ.
    @lru_cache(maxsize=256)
    def scores(old: tuple[int, ...]) -> Scores:
        shared = of_news == np.array(old)[:, None]
        return np.where(shared[0], weights @ shared, -1).astype(np.int32)

    return lambda i: np.where(may_pair(olds[i]), scores(of_olds[i]), -1)


def _pairs(
    olds: list[Node], news: list[Node], scores: Callable[[int], Scores], after: Scores
) -> Iterator[Pair]:
    j = 0
    for i, old in enumerate(olds):
        row = scores(i)[j:]
        (best,) = np.nonzero((row > 0) & (row + after[i + 1, j + 1 :] == after[i, j]))
        if not len(best):
            yield Pair(old, None)
            continue
        partner = j + int(best[0])
        yield from (Pair(None, new) for new in news[j:partner])
        yield Pair(old, news[partner])
        j = partner + 1
    yield from (Pair(None, new) for new in news[j:])


def _ambiguous(
    olds: list[Node], news: list[Node], scores: Callable[[int], Scores], after: Scores
) -> set[Node]:
    """The old layers whose weights another alignment, just as good, would put elsewhere."""
    before = np.zeros(len(news) + 1, np.int32)
    suitors: dict[int, list[Node]] = {}
    doubtful: set[Node] = set()
    for i, old in enumerate(olds):
        row = scores(i)
        if state := _state(old):
            partners = np.nonzero(
                (row > 0) & (before[:-1] + row + after[i + 1, 1:] == after[0, 0])
            )[0].tolist()
            fitting = [j for j in partners if _state(news[j]) == state]
            if fitting and partners[1:]:
                doubtful.add(old)
            for j in fitting:
                suitors.setdefault(j, []).append(old)
        before[1:] = np.maximum.accumulate(np.maximum(before[1:], before[:-1] + row))
    doubtful.update(old for rivals in suitors.values() if rivals[1:] for old in rivals)
    return doubtful
