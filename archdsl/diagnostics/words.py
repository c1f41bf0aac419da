"""Small pieces of English that messages share."""

from collections.abc import Callable, Iterable
from itertools import count


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def numbered(base: str, taken: Callable[[str], bool]) -> str:
    """The first of `c`, `c2`, `c3` and so on that is free."""
    names = (base if number == 1 else f"{base}{number}" for number in count(1))
    return next(name for name in names if not taken(name))


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    *first, last = [str(item) for item in items] or [""]
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def as_call(name: str, arguments: str) -> str:
    return f"{name}({arguments})" if arguments else name


def abridged(names: list[str], most: int) -> list[str]:
    return (
        names
        if len(names) <= most + 1
        else [*names[:most], f"{len(names) - most} more"]
    )


def in_bytes(size: float) -> str:
    """`1536` is 1.5 KiB."""
    power = min(int(max(size, 1)).bit_length() - 1, 50) // 10
    return (
        f"{size / 1024**power:,.1f} {' KMGTP'[power]}iB" if power else f"{size:.0f} B"
    )


def near_spellings(word: str, known: Iterable[str]) -> list[str]:
    """The known names that `word` may be a slip for, the likeliest first."""
    from difflib import SequenceMatcher, get_close_matches

    typed, by_lower = word.lower()[:80], {name.lower(): name for name in sorted(known)}

    def is_a_slip(match: str) -> bool:
        """Long words can share most of their letters and still have nothing to do with each other."""
        changes = SequenceMatcher(None, typed, match).get_opcodes()
        edits = sum(max(b - a, d - c) for tag, a, b, c, d in changes if tag != "equal")
        is_part = typed in match or match in typed
        return edits <= 1 + len(typed) // 8 or is_part or sorted(typed) == sorted(match)

    matches = list(
        filter(is_a_slip, get_close_matches(typed, by_lower, n=3, cutoff=0.7))
    )
    scores = [SequenceMatcher(None, typed, match).ratio() for match in matches]
    # A much weaker match is noise beside a strong one.
    return [
        by_lower[match]
        for match, score in zip(matches, scores)
        if score > scores[0] - 0.05
    ]
