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
    tensors = dropwhile(lambda x: not _is_feature_map(x), _without_detours(way[::-1]))
    maps = takewhile(lambda x: _is_feature_map(x) and known(x.spatial[0]), tensors)
    return [size for size, _ in groupby(x.spatial[0] for x in maps)]


def _without_detours(way: list[Tensor]) -> Iterator[Tensor]:
    """Leaves out plain tensors and items of `Each`, and all between them and a return to the shape before."""
    at = 0
    while at < len(way):
        x = way[at]
        if x.layout is not Layout.PLAIN and not x.batch:
            yield x
        elif at and _is_feature_map(before := way[at - 1]):
            later = range(at, len(way))
            at = next((i for i in later if way[i] == before), at)
        at += 1


def _is_feature_map(x: Tensor) -> bool:
    return x.is_map or (x.layout is Layout.LAST and x.rank > 1)
