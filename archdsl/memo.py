"""Results that are kept between checks, within bounds on their number and on the text behind them."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar, cast

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_CHARACTERS = 500_000
_forgetters: list[Callable[[], None]] = []
_characters = 0


def forget_all() -> None:
    global _characters
    _characters = 0
    for forget in _forgetters:
        forget()


def make_room_for(text: str) -> None:
    """A small result can keep the tree of a whole file alive, so the text read is bounded too."""
    global _characters
    if _characters > _MOST_CHARACTERS:
        forget_all()
    _characters += len(text)


def memoised(function: Function) -> Function:
    """Keeps a function's latest results."""
    cached = lru_cache(maxsize=64)(function)
    _forgetters.append(cached.cache_clear)
    return cast("Function", cached)


class Memo(dict[Hashable, Value], Generic[Value]):
    """A table for keys that take work to make. It starts again when it is full.

    Read it with one `get`, so that threads may share it.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        _forgetters.append(self.clear)

    def remember(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value
