"""Align the layers of two nets, to see what changed and which weights still have a place."""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from archdsl import limits
from archdsl.analysis.graph import Graph, Node
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed

Scores = NDArray[np.int32]


class _Fact(NamedTuple):
    """Something that makes two layers likelier to be the same layer, if they share it."""

    weight: int
    of: Callable[[Node], Hashable]
    counts: Callable[[Node], bool] = lambda _: True
    """Whether it says anything about this new layer."""


_FACTS = [
    _Fact(1, lambda node: node.kind),
    _Fact(4, lambda node: node.layer.arguments()),
    _Fact(2, lambda node: (node.x.shape, node.shape)),
    _Fact(4, lambda node: tuple(node.weights.values())),
    _Fact(1, lambda node: node.labels),
    # A label pins a layer down: by the same labels, and more so by a path that only labels make up.
    _Fact(8, lambda node: node.labels, lambda new: bool(new.labels)),
    _Fact(32, lambda node: node.module, lambda new: ".".join(new.labels) == new.module),
]


class Pair(NamedTuple):
    old: Node | None
    new: Node | None

    @property
    def status(self) -> str:
        if self.old is None or self.new is None:
            return "added" if self.new else "removed"
        old, new = self.old, self.new
        alike = old.layer is new.layer or old.layer.arguments() == new.layer.arguments()
        return (
            "same"
            if alike and (old.shape, old.weights) == (new.shape, new.weights)
            else "changed"
        )


class Comparison(NamedTuple):
    pairs: list[Pair]
    ambiguous: list[Node]
    """The old layers whose weights could equally well belong in another place, or in none."""

    def moves(self) -> dict[str, str]:
        """For each tensor of the old net that still fits, its key in the new one."""
        return {
            f"{old.module}.{name}": f"{new.module}.{name}"
            for old, new in self.pairs
            if old and new and old.name == old.module and new.name == new.module
            for name, shape in (old.weights | old.buffers).items()
            # A layer whose weight has changed shape starts anew as a whole.
            if (new.weights | new.buffers).get(name) == shape
            and old.weights.get("weight") == new.weights.get("weight")
        }

    def doubt(self) -> str:
        names = [node.name for node in self.ambiguous]
        shown = listed(abridged(names, 4))
        return (
            f"The alignment is ambiguous: {shown} could each match another of several equal layers. "
            "Give the added layers labels, or label the kept ones with their old names."
        )


def compare(old: Graph, new: Graph) -> Comparison:
    """The alignment in running order with the most likeness. Among equals, earlier layers pair up."""
    olds, news = old.nodes, new.nodes
    if len(olds) * len(news) > limits.COMPARED_PAIRS:
        raise UsageError(
            f"the nets have {len(olds):,} and {len(news):,} layers; "
            f"the limit on their product is {limits.COMPARED_PAIRS:,}"
        )
    scores = _scorer(olds, news)
    # after[i, j] is the best total for the layers from i and j on.
    after = np.zeros((len(olds) + 1, len(news) + 1), np.int32)
    for i in reversed(range(len(olds))):
        after[i, :-1] = np.maximum.accumulate(
            np.maximum(after[i + 1, :-1], after[i + 1, 1:] + scores(i))[::-1]
        )[::-1]
    return Comparison(
        list(_pairs(olds, news, scores, after)), _ambiguous(olds, news, scores, after)
    )


def _scorer(olds: list[Node], news: list[Node]) -> Callable[[int], Scores]:
    """Gives an old layer's likeness to each new one, or -1 where their kinds differ."""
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

    return lambda i: scores(of_olds[i])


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
) -> list[Node]:
    """Look at every pair that lies on some best alignment."""
    before = np.zeros(len(news) + 1, np.int32)
    suitors: dict[int, list[Node]] = {}
    doubtful: set[Node] = set()
    for i, old in enumerate(olds):
        row = scores(i)
        if old.weights:
            partners = np.nonzero(
                (row > 0) & (before[:-1] + row + after[i + 1, 1:] == after[0, 0])
            )[0].tolist()
            fitting = [j for j in partners if news[j].weights == old.weights]
            if fitting and partners[1:]:
                doubtful.add(old)
            for j in fitting:
                suitors.setdefault(j, []).append(old)
        before[1:] = np.maximum.accumulate(np.maximum(before[1:], before[:-1] + row))
    doubtful.update(old for rivals in suitors.values() if rivals[1:] for old in rivals)
    return [old for old in olds if old in doubtful]
