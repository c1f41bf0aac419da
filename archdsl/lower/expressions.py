"""Print values as Python. Every name and string from a spec passes through here."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from archdsl.diagnostics.words import numbered
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.layers import Module, Tensor
from archdsl.lower import helpers
from archdsl.memo import Memos
from archdsl.records import record
from archdsl.symbols import (
    Binds,
    Kind,
    Sym,
    Undecided,
    Variable,
    element_kind,
    given,
    kind_of,
)
from archdsl.wiring.validation import validated

_IMPORTED = (
    "torch",
    "nn",
    "F",
    "Tensor",
    "math",
    "partial",
    "Any",
    "TypeVar",
    "Callable",
    "Sequence",
)
_CALLED = "abs enumerate float getattr int len max min range reversed round sum super tuple zip TypeError"
RESERVED = frozenset(
    [*keyword.kwlist, *_IMPORTED, *_CALLED.split(), "self", "__debug__", "l", "O", "I"]
)
_GROUPS_LEFT = (Binds.OR, Binds.AND, Binds.SUM, Binds.PRODUCT, Binds.INDEX)


@record
class Function:
    """A `let` on numbers, as a Python function."""

    defined: Defined
    parameters: list[Variable]
    locals: list[Variable]
    result: Any = None


class Comprehension(Sym):
    """A list made by `for`. Each clause is a target, what it runs over, and a condition."""

    __slots__ = ("clauses", "element")

    def __init__(self, element: Any, clauses: list[tuple[Any, Any, Any]]) -> None:
        kind = kind_of(element)
        if kind is None:
            raise Undecided(*(items for _, items, _ in clauses))
        super().__init__("for", (element, *clauses), (kind,))
        self.element, self.clauses = element, clauses
        self.variables -= {
            variable for target, _, _ in clauses for variable in variables_in(target)
        }


def variables_in(target: Any) -> list[Variable]:
    if isinstance(target, tuple):
        return [variable for inner in target for variable in variables_in(inner)]
    return [] if target is None else [target]


def unique(wanted: str, taken: Callable[[str], bool]) -> str:
    """A usable identifier as near as may be to the wanted one."""
    base = wanted.lstrip("_") if wanted.lstrip("_").isidentifier() else "value"
    if base in RESERVED or base in helpers.names():
        base += "_"
    if base == "i":
        base = next((letter for letter in "ijk" if not taken(letter)), base)
    return numbered(base, taken)


def class_name(name: str, taken: Collection[str], suffix: str) -> str:
    """A name in CapWords. `suffix` is added if the plain one is not free."""
    spelled = "".join(char if f"_{char}".isidentifier() else "_" for char in name)
    # Between two digits an underscore stays, so that 0_5 does not become 05.
    words = re.split(r"(?<!\d)_|_(?!\d)", spelled)
    base = "".join(word[:1].upper() + word[1:] for word in words)
    base = base if base.isidentifier() else f"Net{base}"
    base = unicodedata.normalize("NFKC", base)
    if base in taken or base in RESERVED or hasattr(builtins, base):
        base += suffix
    return numbered(base, taken.__contains__)


class Printer:
    """The expressions of one function, and the names of its variables."""

    def __init__(self, refer: Callable[[Function], str]) -> None:
        self.refer = refer
        self.names: dict[Variable, str] = {}
        self.used: dict[Variable, None] = {}
        self._ever: set[str] = set()
        self._facts: list[tuple[Sym, bool]] = []

    def declare(self, variable: Variable) -> str:
        """Name a variable for the whole function."""
        if variable not in self.names:
            self.names[variable] = name = unique(variable.name, self._ever.__contains__)
            self._ever.add(name)
        return self.names[variable]

    @contextmanager
    def binding(self, variables: list[Variable]) -> Iterator[None]:
        """Name the variables of a loop while its body is printed."""
        for variable in variables:
            self.names[variable] = name = unique(
                variable.name, set(self.names.values()).__contains__
            )
            self._ever.add(name)
        yield
        for variable in variables:
            del self.names[variable]
            self.used.pop(variable, None)

    @contextmanager
    def given(self, condition: Sym, holds: bool) -> Iterator[None]:
        """Print an arm of an `if` without asking its condition again."""
        self._facts.append((condition, holds))
        yield
        self._facts.pop()

    def variable(self, variable: Variable) -> str:
        self.used[variable] = None
        return self.declare(variable)

    def target(self, target: Any) -> str:
        """The target of a `for`, once its body has shown which variables are used."""
        if not isinstance(target, tuple):
            return self.names[target] if target in self.used else "_"
        inner = (
            f"({self.target(each)})" if isinstance(each, tuple) else self.target(each)
            for each in target
        )
        return ", ".join(inner)

    def __call__(self, value: Any, at_least: Binds = Binds.CHOICE) -> str:
        """A value, in parentheses if it binds more loosely than `at_least`."""
        for condition, holds in self._facts:
            value = given(value, condition, holds)
        if isinstance(value, Variable):
            return self.variable(value)
        if isinstance(value, Sym):
            text = self._expression(value)
            return f"({text})" if value.binds < at_least else text
        if isinstance(value, tuple):
            return f"({', '.join(map(self, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, Function):
            return self.refer(value)
        if isinstance(value, plan.LayerCall):
            return self._factory(value)
        if isinstance(value, int | float) and value < 0 and at_least > Binds.SIGN:
            return f"({value!r})"
        if isinstance(value, int | float | str | None):
            return ascii(value)
        raise TypeError(f"{value!r} has no form in Python source")

    def _expression(self, value: Sym) -> str:
        if value.form is None:
            raise Undecided(value)
        if isinstance(value, Comprehension):
            return self._comprehension(value)
        first = (
            value.binds
            if value.binds in _GROUPS_LEFT
            else Binds(min(value.binds + 1, Binds.CALL))
        )
        rest = Binds.CHOICE if value.binds >= Binds.INDEX else Binds(value.binds + 1)
        levels = [Binds.CHOICE if value.binds is Binds.CALL else first] + [rest] * len(
            value.operands
        )
        return value.form.format(*map(self, value.operands, levels))

    def _comprehension(self, value: Comprehension) -> str:
        with self.binding(
            [
                variable
                for target, _, _ in value.clauses
                for variable in variables_in(target)
            ]
        ):
            text = self(value.element)
            tails = [
                f" in {self(items, Binds.OR)}"
                + ("" if condition is True else f" if {self(condition, Binds.OR)}")
                for _, items, condition in value.clauses
            ]
            text += "".join(
                f" for {self.target(clause[0])}{tail}"
                for clause, tail in zip(value.clauses, tails)
            )
        return f"tuple({text})"

    def _factory(self, call: plan.LayerCall) -> str:
        """What makes an activation when it is called without arguments."""
        module = validated(call, Memos()).module(Tensor((1,)))
        assert module is not None
        arguments = self.arguments(module)
        return (
            f"partial({module.target}, {arguments})"
            if arguments
            else str(module.target)
        )

    def arguments(self, module: Module) -> str:
        named = (f"{name}={self(value)}" for name, value in module.keywords.items())
        return ", ".join([*map(self, module.arguments), *named])


def annotation(kinds: Collection[Kind]) -> str:
    """The type of a parameter that gets values of all these kinds."""
    rows = [kind for kind in kinds if isinstance(kind, tuple)]
    names = dict.fromkeys(
        kind.__name__ if kind in (int, float, bool) else "Callable[[], nn.Module]"
        for kind in kinds
        if isinstance(kind, type)
    )
    if "float" in names:
        names.pop("int", None)
    if rows:
        items = tuple(kind for row in rows for kind in row)
        uniform = element_kind(items) is not None or len({len(row) for row in rows}) > 1
        inside = (
            f"{annotation(items) or 'int'}, ..."
            if uniform or not items
            else ", ".join(map(annotation, zip(*rows)))
        )
        names[f"tuple[{inside}]"] = None
    return " | ".join(names)
