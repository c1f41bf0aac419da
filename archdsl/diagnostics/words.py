"""Small pieces of English that messages share."""

from collections.abc import Iterable


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    *first, last = [str(item) for item in items] or [""]
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def in_bytes(size: float) -> str:
    """`1536` is 1.5 KiB."""
    power = min(int(max(size, 1)).bit_length() - 1, 50) // 10
    return (
        f"{size / 1024**power:,.1f} {' KMGTP'[power]}iB" if power else f"{size:.0f} B"
    )


def near_spellings(word: str, known: Iterable[str]) -> list[str]:
    """The known names that `word` may be a slip for, the likeliest first."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower()[:80], by_lower, n=3, cutoff=0.7)
    return [by_lower[match] for match in matches]
