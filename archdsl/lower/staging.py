"""What generated code keeps variable, and what has had to be fixed."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate.files import Defined
from archdsl.symbols import Sym, Undecided


class Parameter(NamedTuple):
    """The origin of a variable that is a parameter of a definition, or a size of its input."""

    owner: Defined
    name: str


class LoopAt(NamedTuple):
    """The origin of a variable that a loop sets."""

    span: Span


class Decisions:
    """The parameters that are specialised on and the loops that are unrolled. It only grows."""

    def __init__(self) -> None:
        self._fixed: set[Hashable] = set()
        self._everything = False

    def is_fixed(self, origin: Hashable) -> bool:
        return self._everything or origin in self._fixed

    def settle(self, error: Undecided) -> None:
        """Fix as little as may get past the error: loops before parameters."""
        if self._everything:
            raise error
        origins = (
            {variable.origin for variable in error.variables} - {None} - self._fixed
        )
        loops = {origin for origin in origins if isinstance(origin, LoopAt)}
        self._fixed |= loops or origins
        self._everything = not origins


class Guards:
    """The conditions, not yet decided, under which the present place is reached."""

    def __init__(self) -> None:
        self.open: list[Any] = []

    @contextmanager
    def assuming(self, condition: Any) -> Iterator[None]:
        """The checker found no fault, so one here is on a path that the real values do not take."""
        if not isinstance(condition, Sym):
            yield
            return
        self.open.append(condition)
        try:
            yield
        except Fault:
            raise Undecided(condition) from None
        finally:
            self.open.pop()
