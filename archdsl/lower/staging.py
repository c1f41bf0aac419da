"""What generated code keeps variable, and what has had to be fixed."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.symbols import Kind, Sym, Undecided, Variable

# Each failed attempt starts again from the top, so their number must not grow with the net.
_MOST_FLAGS_FIXED_SINGLY = 8
_MOST_FIXED_SINGLY = 32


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
        self._flags: set[Hashable] = set()

    def is_fixed(self, origin: Hashable) -> bool:
        return self._everything or origin in self._fixed

    def variable(self, parameter: Parameter, kind: Kind | None) -> Variable | None:
        """The variable for a parameter of this kind; None if it cannot stay one."""
        flags_fixed = len(self._flags) > _MOST_FLAGS_FIXED_SINGLY
        if not kind or self.is_fixed(parameter) or (kind is bool and flags_fixed):
            return None
        return Variable(parameter.name, kind, parameter)

    def settle(self, error: Undecided) -> None:
        """Fix as little as may get past the error: loops before parameters.

        Once many flags are fixed, all are; once many more things are, everything is.
        """
        if self._everything:
            raise error
        origins = (
            {variable.origin for variable in error.variables} - {None} - self._fixed
        )
        loops = {origin for origin in origins if isinstance(origin, LoopAt)}
        self._fixed |= loops or origins
        flags = {each.origin for each in error.variables if each.kind is bool}
        self._flags |= flags & self._fixed
        self._everything = (
            not origins or len(self._fixed - self._flags) > _MOST_FIXED_SINGLY
        )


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


def is_open(value: Any) -> bool:
    """Whether a value, or a plan within it, depends on a variable."""
    return any(True for _ in open_values(value))


def open_values(value: Any) -> Iterator[Sym]:
    if isinstance(value, Sym):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from open_values(item)
    elif isinstance(value, plan.Part):
        held = (
            value.effective()
            if isinstance(value, plan.LayerCall)
            else getattr(value, "arguments", {})
        )
        yield from open_values(tuple(argument.value for argument in held.values()))
        yield from open_values(
            tuple(
                item
                for name, item in vars(value).items()
                if name not in ("span", "name", "loop")
            )
        )
