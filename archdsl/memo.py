"""A bounded table of results, for keys that take work to make."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_ALL: list["Memo[Any]"] = []


def forget_all() -> None:
    for memo in _ALL:
        memo.clear()


class Memo(dict[Hashable, Value], Generic[Value]):
    """It starts again when it is full. Read it with one `get`, so that threads may share it."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        _ALL.append(self)

    def remember(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value
