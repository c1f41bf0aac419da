"""Patterns of named axes, as einops writes them, parsed into plain data. They never reach generated code."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from archdsl import limits

ELLIPSIS = "..."
_PIECE = re.compile(r"\.\.\.|…|\w+|\S")
_ARROW = re.compile("→|->")
_LONGEST = 1_000

Group = tuple[str | int, ...]
"""The axes that share one axis of a tensor: names, and sizes without a name. Empty for a size of 1."""
Side = tuple[Group, ...]


class Pattern(NamedTuple):
    inputs: tuple[Side, ...]
    output: Side


@lru_cache(maxsize=1024)
def parse_pattern(text: str) -> Pattern:
    """Reads a pattern of named axes.

    Raises `ValueError`, whose text finishes the sentence "this must be …".
    """
    if len(text) > _LONGEST:
        raise ValueError(f"a pattern of at most {_LONGEST:,} characters")
    sides = _ARROW.split(text)
    if len(sides) != 2:
        raise ValueError('a pattern with one arrow, such as "t (h d) → h t d"')
    return Pattern(tuple(map(_side, sides[0].split(","))), _side(sides[1]))


def _side(text: str) -> Side:
    groups: list[Group] = []
    inside: list[str | int] | None = None
    for piece in _PIECE.findall(text):
        if piece == "(" and inside is None:
            inside = []
        elif piece == ")" and inside is not None:
            groups.append(tuple(inside))
            inside = None
        elif inside is None:
            groups.append(_axis(piece))
        else:
            inside += _axis(piece)
    if inside is not None:
        raise ValueError("a pattern whose brackets are closed")
    if sum(len(group) or 1 for group in groups) > limits.AXES:
        raise ValueError(f"a pattern with at most {limits.AXES} axes on a side")
    if names_in(tuple(groups)).count(ELLIPSIS) > 1:
        raise ValueError("a pattern with at most one ... for each tensor")
    return tuple(groups)


def _axis(piece: str) -> Group:
    if piece in (ELLIPSIS, "…"):
        return (ELLIPSIS,)
    if re.fullmatch("[1-9][0-9]{0,8}", piece):
        return () if piece == "1" else (int(piece),)
    if piece in ("(", ")"):
        raise ValueError("a pattern whose brackets are paired and not nested")
    if not piece.isidentifier() or piece == "_":
        raise ValueError(f"a pattern of names, sizes and brackets, without `{piece}`")
    # As for any name in a spec, so that `name=size` finds it.
    return (unicodedata.normalize("NFKC", piece),)


def names_in(side: Side) -> list[str]:
    return [axis for group in side for axis in group if isinstance(axis, str)]


def repeated(side: Side) -> list[str]:
    return [name for name, count in Counter(names_in(side)).items() if count > 1]


def spare_axes(side: Side, axes: int) -> int | None:
    """How many of a tensor's axes `...` stands for; None if the side does not fit that many."""
    if (ELLIPSIS,) not in side:
        return 0 if axes == len(side) else None
    return axes - len(side) + 1 if axes >= len(side) - 1 else None


def written_out(side: Side, spare: int) -> Side:
    """A side with a name for each axis that `...` stands for. They count from the last."""
    names = tuple(f"{ELLIPSIS}{back}" for back in range(spare, 0, -1))
    groups: list[Group] = []
    for group in side:
        if group == (ELLIPSIS,):
            groups += [(name,) for name in names]
        elif ELLIPSIS in group:
            at = group.index(ELLIPSIS)
            groups.append((*group[:at], *names, *group[at + 1 :]))
        else:
            groups.append(group)
    return tuple(groups)
