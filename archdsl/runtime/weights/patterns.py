"""Patterns for tensors' names: `*` stands for one part of a dotted name, and `**` for several."""

import re
from collections.abc import Collection
from functools import cache


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(
        re.escape(pattern).replace(r"\*\*", "(.+)").replace(r"\*", "([^.]+)")
    )


def is_named(name: str, patterns: Collection[str]) -> bool:
    """Whether a tensor, or a module that holds it, is among the patterns."""
    return any(
        compiled(pattern).fullmatch(name) or compiled(f"{pattern}.**").fullmatch(name)
        for pattern in patterns
    )
