"""Fold a repeat of several boxes, branches and all, into one round with a count."""

from collections.abc import Hashable
from itertools import accumulate, pairwise
from typing import NamedTuple

from archdsl.drawing.symbol import Symbol
from archdsl.repeats import longest_run


class Bracket(NamedTuple):
    """Marks the symbols from `first` to `last` as one round of a repeat."""

    first: Symbol
    last: Symbol
    times: int


def folded(symbols: list[Symbol]) -> tuple[list[Symbol], list[Bracket]]:
    """Draws each run of equal symbols once, in a bracket with its count. `symbols` are in running order."""
    stretches = _stretches(symbols)
    signatures = [_signature(stretch) for stretch in stretches]
    kept: list[Symbol] = []
    repeats: list[Bracket] = []
    stand_ins: dict[Symbol, Symbol] = {}
    start = 0
    while start < len(stretches):
        period, count = longest_run(signatures, start)
        shown = [
            symbol
            for stretch in stretches[start : start + period]
            for symbol in stretch
        ]
        kept += shown
        start += period * count
        if count > 1:
            repeats.append(Bracket(shown[0], shown[-1], count))
            stand_ins[stretches[start - 1][-1]] = shown[-1]
    for symbol in kept:
        symbol.sources = [stand_ins.get(source, source) for source in symbol.sources]
    return kept, repeats


def _stretches(symbols: list[Symbol]) -> list[list[Symbol]]:
    """The symbols, cut after each one that no edge passes by."""
    places = {symbol: place for place, symbol in enumerate(symbols)}
    # What has no sources, as a Param, belongs with the symbols that follow it.
    reads = [
        min(map(places.__getitem__, symbol.sources), default=len(symbols))
        for symbol in symbols
    ]
    earliest_from = list(accumulate(reversed(reads), min))[::-1]
    cuts = [
        place
        for place in range(1, len(symbols))
        if earliest_from[place] == place - 1
        and (place == 1 or symbols[place - 1].sources)
    ]
    return [symbols[start:end] for start, end in pairwise([0, *cuts, len(symbols)])]


def _signature(stretch: list[Symbol]) -> Hashable:
    places = {symbol: place for place, symbol in enumerate(stretch)}
    return tuple(
        symbol
        if symbol.faulty
        else (
            symbol.title,
            symbol.caption,
            symbol.signature,
            symbol.times,
            *((places.get(source), str(source.tensor)) for source in symbol.sources),
        )
        for symbol in stretch
    )
