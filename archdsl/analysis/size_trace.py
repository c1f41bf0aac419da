"""The sizes that a feature map goes through, as in 227→55→27→13→6."""

from collections.abc import Iterator
from itertools import dropwhile, groupby, takewhile

from archdsl.analysis.flattening import Unchecked
from archdsl.graph import Value
from archdsl.layers import Layout, Tensor
from archdsl.symbols import known


def size_trace(end: Value | None) -> list[int]:
    """The first spatial axis each time it changes on the way to `end`, by each merge's first branch."""
    way = []
    while end:
        if not (end.producer and isinstance(end.producer.layer, Unchecked)):
            way.append(end.tensor)
        inputs = end.producer.inputs if end.producer else []
        end = next((each for each in inputs if each.tensor.is_batched), None)
    way.reverse()
    tensors = dropwhile(
        lambda x: not _is_feature_map(x), (way[at] for at in without_detours(way))
    )
    maps = takewhile(lambda x: _is_feature_map(x) and known(x.spatial[0]), tensors)
    return [size for size, _ in groupby(x.spatial[0] for x in maps)]


def without_detours(way: list[Tensor]) -> Iterator[int]:
    """The places on a way, but for plain tensors, items of `Each`, and all up to a return from those."""
    at = 0
    while at < len(way):
        x = way[at]
        if x.layout is not Layout.PLAIN and not x.batch:
            yield at
        elif at and _is_feature_map(before := way[at - 1]):
            later = range(at, len(way))
            at = next(
                (i for i in later if known(way[i], before) and way[i] == before), at
            )
        at += 1


def _is_feature_map(x: Tensor) -> bool:
    return x.is_map or (x.layout is Layout.LAST and x.rank > 1)
