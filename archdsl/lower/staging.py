"""Which parameters are built in and which loops are unrolled, and why."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from archdsl.diagnostics import Span
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.lower.run_time import ArgumentOrigin, SizeOrigin
from archdsl.symbols import Kind, Sym, Undecided, ValueNeeded, Variable, kind_of

# Each failed attempt starts again from the top, so their number must not grow with the net.
_MOST_FLAGS_FIXED_SINGLY = 8
_MOST_FIXED_SINGLY = 32


class ParameterOrigin(NamedTuple):
    """The origin of a variable that is a parameter of a definition, or a size of its input."""

    owner: Defined
    name: str


class LoopOrigin(NamedTuple):
    """The origin of a variable that a loop sets."""

    span: Span


class Decisions:
    """The origins that are fixed, each with the signal that caused it. It only grows."""

    def __init__(self) -> None:
        self._fixed: dict[Hashable, Undecided] = {}
        self._everything = False
        self._flags: set[Hashable] = set()

    def is_fixed(self, origin: Hashable) -> bool:
        return self._everything or origin in self._fixed

    def variable(
        self, parameter: ParameterOrigin, kind: Kind | None
    ) -> Variable | None:
        """The variable for a parameter of this kind; None if it cannot stay one."""
        flags_fixed = len(self._flags) > _MOST_FLAGS_FIXED_SINGLY
        if not kind or self.is_fixed(parameter) or (kind is bool and flags_fixed):
            return None
        return Variable(parameter.name, kind, parameter)

    def explain(self, parameter: ParameterOrigin, value: Any) -> str:
        """Why a parameter is built in with this value, to follow the word "because"."""
        if not kind_of(value):
            return "only numbers, flags, activations and lists of them can be arguments"
        if not (cause := self._fixed.get(parameter)):
            return "too many others had to be built in"
        subject = f"`{cause.span.brief}`" if cause.span else "the spec"
        return f"{subject} {cause.reason}"

    def require_known(self, origin: Hashable, value: Any) -> None:
        """A fixed origin needs an actual value. Any variables in it are fixed for the same reason."""
        if symbols := symbols_in(value):
            passed = ValueNeeded(reason="passes it in a value that must be built in")
            cause = self._fixed.get(origin, passed)
            raise ValueNeeded(*symbols, reason=cause.reason, span=cause.span)

    def settle(self, error: Undecided) -> None:
        """Fix as little as may get past the error: loops, then sizes that are read, then parameters.

        Once many flags are fixed, all are; once many more things are, everything is.
        """
        if self._everything:
            raise error
        origins = {each.origin for each in error.variables} - {None, *self._fixed}
        loops = {origin for origin in origins if isinstance(origin, LoopOrigin)}
        sizes = {
            each for each in origins if isinstance(each, SizeOrigin | ArgumentOrigin)
        }
        self._fixed |= dict.fromkeys(
            loops or sizes or origins, error.with_traceback(None)
        )
        flags = {each.origin for each in error.variables if each.kind is bool}
        self._flags |= flags.intersection(self._fixed)
        others = len(self._fixed) - len(self._flags)
        self._everything = not origins or others > _MOST_FIXED_SINGLY


@contextmanager
def located(span: Span) -> Iterator[None]:
    """Give this span to a signal that has none yet."""
    try:
        yield
    except Undecided as error:
        error.span = error.span or span
        raise


def symbols_in(value: Any) -> list[Sym]:
    """The symbolic values in a value, or in a plan within it."""
    if isinstance(value, tuple):
        return [symbol for item in value for symbol in symbols_in(item)]
    if not isinstance(value, plan.Part):
        return [value] if isinstance(value, Sym) else []
    held = [item for name, item in vars(value).items() if name != "loop"]
    if isinstance(value, plan.Call):
        given = (
            value.effective() if isinstance(value, plan.LayerCall) else value.arguments
        )
        held += given.values()
    return symbols_in(tuple(held))
