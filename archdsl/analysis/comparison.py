"""Align the layers of two nets, to see what changed and which weights still have a place."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from archdsl import limits
from archdsl.analysis.graph import Graph, Node
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed

Scores = NDArray[np.int32]

# What makes two layers of one kind likelier to be the same layer, and by how much.
_LIKENESS: list[tuple[Callable[[Node], Hashable], int]] = [
    (lambda node: node.layer.arguments(), 4),
    (lambda node: (node.x.shape, node.shape), 2),
    (lambda node: tuple(node.weights.values()), 4),
    (lambda node: node.labels, 1),
]
_ANCHOR = 32


class Pair(NamedTuple):
    old: Node | None
    new: Node | None

    @property
    def status(self) -> str:
        if self.old is None or self.new is None:
            return "added" if self.new else "removed"
        facts = (
            (node.layer.arguments(), node.shape, node.weights)
            for node in (self.old, self.new)
        )
        return "same" if next(facts) == next(facts) else "changed"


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
    def numbered(
        describe: Callable[[Node], Hashable],
    ) -> tuple[list[int], NDArray[np.int64]]:
        numbers: dict[Hashable, int] = {}
        first, second = (
            [numbers.setdefault(describe(node), len(numbers)) for node in nodes]
            for nodes in (olds, news)
        )
        return first, np.array(second, np.int64)

    kinds, paths, labels = (
        numbered(lambda node: node.kind),
        numbered(lambda node: node.module),
        numbered(lambda node: node.labels),
    )
    facts = [(numbered(describe), weight) for describe, weight in _LIKENESS]
    # A label pins a layer down: by the same path if only labels make it up, or else by the same labels.
    named = np.array([".".join(node.labels) == node.module for node in news], bool)
    inside_label = np.array([bool(node.labels) for node in news], bool)

    def scores(i: int) -> Scores:
        total = 1 + sum(
            weight * (second == first[i]) for (first, second), weight in facts
        )
        total = (
            total
            + _ANCHOR * (named & (paths[1] == paths[0][i]))
            + _ANCHOR // 4 * (inside_label & (labels[1] == labels[0][i]))
        )
        return np.where(kinds[1] == kinds[0][i], total, -1).astype(np.int32)

    return scores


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
