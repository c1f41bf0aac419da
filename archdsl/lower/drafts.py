"""A class or function of the generated file, before it has a name."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, Protocol

from archdsl.evaluate import operators
from archdsl.lower.expressions import Function, Printer, annotation
from archdsl.records import record
from archdsl.symbols import Binds, Kind, Sym, Variable, covers, kind_of, known
from archdsl.wiring.circuit import BlockStep, Instance, Step, Wire


@record
class Parameter:
    name: str
    kinds: list[Kind]
    default: str | None = None
    required: bool = True
    """True despite a default if the class was written for another kind of value."""

    def __str__(self) -> str:
        declared = f"{self.name}: {annotation(self.kinds)}"
        if self.required:
            return declared
        return f"{declared}{' | None' * (self.default == 'None')} = {self.default}"


@record
class Draft:
    """Other code refers to it by `mark`, which is replaced by its name at the very end."""

    mark: str
    wanted_name: str
    variant: str = ""
    """What tells it apart, if its definition needs several classes."""
    is_function: bool = False
    base: "Draft | None" = None
    docstring: str = ""
    parameters: list[Parameter] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    """The statements of the function, or of `__init__`."""
    returns: str = ""
    """The type of what the function, or `forward`, returns."""
    forward_parameters: list[str] = field(default_factory=list)
    forward: list[str] = field(default_factory=list)


@record
class Call:
    """How to make and run the module for one step."""

    draft: Draft
    construct: Callable[[Printer], str]
    inputs: list[Wire]
    outputs: list[Wire]
    modules: list[Step] = field(default_factory=list)
    """Reused modules that its `forward` takes after the tensors."""


class Library(Protocol):
    """Where a class gets the other classes and functions that it uses."""

    def block(
        self, use: BlockStep, wants_output: bool, example: Instance | None
    ) -> Call: ...

    def anonymous(self, step: Step, outputs: list[Wire], owner: str) -> Call: ...

    def function(self, function: Function) -> str: ...

    def require_import(self, module: str) -> None: ...


def assignments(variables: list[Variable], printer: Printer) -> list[str]:
    """A line for each `where` name that is used, by the code so far or by a later such line."""
    lines: list[str] = []
    for variable in reversed(variables):
        if variable in printer.used:
            lines.insert(0, f"{printer.declare(variable)} = {printer(variable.value)}")
    return lines


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def if_statement(
    condition: Sym, if_true: list[str], if_false: list[str], show: Printer
) -> list[str]:
    if not if_true:
        condition, if_true, if_false = operators.negated(condition), if_false, []
    if if_false:
        return [
            f"if {show(condition)}:",
            *indented(if_true),
            "else:",
            *indented(if_false),
        ]
    if not if_true:
        return []
    first, *rest = if_true
    if first.startswith("if ") and all(line.startswith(" ") for line in rest):
        inner = first.removeprefix("if ").removesuffix(":")
        inner = f"({inner})" if " or " in inner or " else " in inner else inner
        return [f"if {show(condition, Binds.AND)} and {inner}:", *rest]
    return [f"if {show(condition)}:", *indented(if_true)]


def signature(
    variables: list[Variable], defaults: dict[Variable, Any], printer: Printer
) -> list[Parameter]:
    """Python lets only the last parameters have defaults, and a call in a default is frowned on.

    A default that depends on other parameters is `None` here; see `derived_defaults`.
    """
    parameters: list[Parameter] = []
    trailing = optional = True
    for variable in reversed(variables):
        default, value = None, defaults.get(variable)
        if trailing and value is not None:
            default = printer(value if known(value) else None)
        trailing = default is not None and "partial(" not in default
        optional = optional and trailing and covers(variable.kind, kind_of(value))
        parameters.append(
            Parameter(
                printer.declare(variable),
                [variable.kind],
                default if trailing else None,
                required=not optional,
            )
        )
    return parameters[::-1]


def derived_defaults(defaults: dict[Variable, Any], printer: Printer) -> list[str]:
    """The statements that compute each default which depends on other parameters."""
    lines = []
    for variable, value in defaults.items():
        if not known(value):
            name = printer.declare(variable)
            lines += [f"if {name} is None:", *indented([f"{name} = {printer(value)}"])]
    return lines


def refusals(
    ruled_out: dict[Variable, list[str | None]], printer: Printer
) -> list[str]:
    """The statements that refuse each value for which the spec gives another net."""
    lines = []
    for variable, values in ruled_out.items():
        name = printer.declare(variable)
        for value in dict.fromkeys(values):
            test = "is None" if value is None else f"== {printer(value)}"
            message = f"for {name}={value!r}, generate this class again with that value"
            lines += [
                f"if {name} {test}:",
                *indented([f"raise TypeError({printer(message)})"]),
            ]
    return lines
