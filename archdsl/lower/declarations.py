"""The classes and functions of a generated file, as the templates print them."""

import ast
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import field
from typing import Any

from archdsl.layers import Layer
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.lower import python
from archdsl.lower.naming import class_name, identifier, with_capitals
from archdsl.records import record
from archdsl.symbols import Variable, element_kind


@record
class FormalParameter:
    name: str
    variables: list[Variable]
    """What it stands for in each of the classes that were merged into this one."""
    default: ast.expr | None = None
    required: bool = True
    """True despite a default if the class was written for another kind of value."""

    @property
    def annotation(self) -> ast.expr:
        is_none = isinstance(self.default, ast.Constant) and self.default.value is None
        kinds = [each.kind for each in self.variables]
        text = _type_text(kinds, self.variables[0].has_fixed_length)
        return python.parsed(text + " | None" * is_none)

    def __str__(self) -> str:
        declared = f"{self.name}: {ast.unparse(self.annotation)}"
        if self.required or not self.default:
            return declared
        return f"{declared} = {ast.unparse(self.default)}"


@record
class Declaration:
    """A class or a function."""

    wanted_name: str
    reference: ast.Name
    """Its name. All code that uses it shares this node, so it can be named when the file is complete."""
    traits: list[str] = field(default_factory=list)
    """Words for what it was made for, which tell it from the other classes of its block."""
    is_function: bool = False
    base: "Declaration | None" = None
    docstring: str = ""
    parameters: list[FormalParameter] = field(default_factory=list)
    body: list[ast.stmt] = field(default_factory=list)
    """The statements of the function, or of `__init__`."""
    attributes: dict[str, str] = field(default_factory=dict)
    """The types that a type checker could not infer: of buffers, and of what an `if` chooses."""
    returns: str = ""
    """The type of what the function, or `forward`, returns."""
    forward_parameters: list[str] = field(default_factory=list)
    forward: list[ast.stmt] = field(default_factory=list)
    comments: dict[ast.stmt, str] = field(default_factory=dict)
    patterns: dict[ast.AST, str] = field(default_factory=dict)
    """The pattern behind each expression that a `Rearrange` became."""

    def note(self, expression: ast.expr, layer: Layer) -> None:
        """Keep a pattern that says more plainly than its calls what an expression does."""
        if isinstance(layer, Rearrange):
            self.patterns[expression] = " ".join(layer.pattern.split())

    def patterns_in(self, statement: ast.stmt) -> list[str]:
        """The axis patterns of a statement, in the order that they are applied."""
        found = [self.patterns.get(node) for node in ast.walk(statement)]
        return list(filter(None, reversed(found)))

    def trees(self) -> list[ast.AST]:
        """All of its code that can use an import or a helper."""
        defaults = (each.default for each in self.parameters if not each.required)
        annotations = (each.annotation for each in self.parameters)
        return [*filter(None, defaults), *annotations, *self.body, *self.forward]

    def structure(self) -> Hashable:
        """A key that is equal for declarations that differ at most in their parameters' types."""
        defaults = [each.default or ast.Pass() for each in self.parameters]
        return (
            self.base and self.base.reference.id,
            *(each.name for each in self.parameters),
            *self.forward_parameters,
            *map(ast.dump, [*defaults, *self.body, *self.forward]),
        )


def distinct(declarations: list[Declaration]) -> dict[Declaration, Declaration]:
    """For each declaration, the first that has the same code. That one takes on the others' types."""
    counts = Counter(each.wanted_name for each in declarations)
    firsts: dict[Hashable, Declaration] = {}
    twins = {}
    for each in declarations:
        # Its own name is left out of the comparison, in case it calls itself.
        provisional, each.reference.id = each.reference.id, ""
        key = counts[each.wanted_name] > 1 and each.structure()
        first = twins[each] = firsts.setdefault((each.wanted_name, key), each)
        each.reference.id = provisional if first is each else first.reference.id
        for kept, parameter in zip(first.parameters, each.parameters):
            kept.variables = [*kept.variables, *parameter.variables]
            kept.required &= parameter.required
    return twins


def in_order(twins: dict[Declaration, Declaration]) -> list[Declaration]:
    """The distinct declarations, with functions first and each class after its base."""
    ordered: dict[Declaration, None] = {}

    def add(declaration: Declaration) -> None:
        if declaration.base:
            add(twins[declaration.base])
        ordered[declaration] = None

    for each in sorted(twins.values(), key=lambda each: not each.is_function):
        add(each)
    return list(ordered)


def give_names(net: Declaration, others: list[Declaration], taken: set[str]) -> None:
    """Name the net, and then the others. The classes of one block get the traits in which they differ."""
    siblings = defaultdict(list)
    for each in others:
        siblings[each.wanted_name].append(each.traits)
    for each in (net, *others):
        name = with_capitals(
            each.wanted_name, each.base.wanted_name if each.base else ""
        )
        for trait, column in zip(each.traits, zip(*siblings[each.wanted_name])):
            name += f"_{trait}" if len(set(column)) > 1 else ""
        if each.is_function:
            each.reference.id = identifier(each.wanted_name, taken.__contains__)
        else:
            each.reference.id = class_name(
                name, taken, "Net" if each is net else "Block"
            )
        taken.add(each.reference.id)


def _type_text(kinds: Collection[Any], fixed_length: bool = False) -> str:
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
        uniform = (element_kind(items) and not fixed_length) or len(
            {len(row) for row in rows}
        ) > 1
        inside = (
            f"{_type_text(items) or 'int'}, ..."
            if uniform or not items
            else ", ".join(map(_type_text, zip(*rows)))
        )
        names[f"tuple[{inside}]"] = None
    return " | ".join(names)
