"""Find runs of equal items and shared starts, for the table, the pictures and the importer to fold."""

from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile


def longest_run(
    signatures: Sequence[object], start: int, longest_period: int = 16
) -> tuple[int, int]:
    """The period and count of the repeat from `start` that covers the most items."""
    best = 1, 1
    for period in range(1, longest_period + 1):
        end = start + period
        while end < len(signatures) and signatures[end] == signatures[end - period]:
            end += 1
        count = (end - start) // period
        if count > 1 and period * count > best[0] * best[1]:
            best = period, count
    return best


def shared_length(sequences: Iterable[Sequence[object]]) -> int:
    """How many items at the start all the sequences have in common."""
    columns = zip(*sequences)
    return sum(1 for _ in takewhile(lambda each: len(set(each)) == 1, columns))


def shared_start(texts: Collection[str]) -> str:
    first, last = min(texts, default=""), max(texts, default="")
    return first[: shared_length([first, last])]
