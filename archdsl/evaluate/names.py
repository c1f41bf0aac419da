"""Check a file's names without evaluating it, so that no branch or unused block hides a slip."""

from collections.abc import Collection, Iterator
from dataclasses import field
from typing import Any

from archdsl import limits
from archdsl.diagnostics import Diagnostic, Fault, Span
from archdsl.evaluate.functions import BUILT_INS, BY_LOWER_NAME
from archdsl.layers import registry
from archdsl.records import record
from archdsl.syntax import tree

UNKNOWN: Any = object()


@record
class NameUsage:
    """The names that a file defines and uses."""

    declared: set[str] = field(default_factory=set)
    """Every name that the file defines, in any scope."""
    free: list[tuple[tree.NameExpr, tuple[Collection[str], ...]]] = field(
        default_factory=list
    )
    """Uses that nothing in the file explains, each with the names in scope there."""
    labels: dict[tree.Definition, set[str]] = field(default_factory=dict)
    mentioned: dict[tree.Definition, set[str]] = field(default_factory=dict)
    """The built-ins that each definition names outside its legend."""
    unused_parameters: list[tuple[tree.Definition, tree.Word]] = field(
        default_factory=list
    )
    faults: list[Diagnostic] = field(default_factory=list)

    def built_in(self, name: str) -> Any:
        """A layer's `Entry`, a function, a constant, or `UNKNOWN`."""
        if name in self.declared and not _is_exact(name):
            return UNKNOWN
        if name.lower() in BY_LOWER_NAME and name not in registry.NAMES:
            return BY_LOWER_NAME[name.lower()]
        return registry.find(name) or UNKNOWN


def _is_exact(name: str) -> bool:
    return name in BUILT_INS or name in registry.NAMES


def scan_names(file: tree.File) -> NameUsage:
    """Raises `Fault` if the tree is nested too deeply to evaluate."""
    result = NameUsage()
    members = {name.text for statement in file.imports for name in statement.names}
    members |= {node.name.text for node in file.definitions if not node.bare}
    result.declared |= members
    for node in file.defaults:
        _Scanner(result, members).scan(node, {})
    for definition in file.definitions:
        _Scanner(result, members).definition(definition)
    return result


def duplicate(name: tree.Word, first: Span) -> Fault:
    return Fault(
        "duplicate",
        f"`{name.text}` is defined twice",
        name.span,
        related=[(first, "first here")],
    )


def name_errors(found: NameUsage) -> Iterator[Diagnostic]:
    yield from found.faults
    for node, visible in found.free:
        if found.built_in(node.name) is UNKNOWN:
            from archdsl.evaluate.unknown import unknown_name

            yield unknown_name(node, set().union(*visible), found.declared)


class _Scanner:
    def __init__(self, result: NameUsage, members: set[str]) -> None:
        self._result, self._members = result, members
        self._labels: set[str] = set()
        self._used: set[tree.Word] = set()
        self._mentioned: set[str] = set()
        self._depth = 0

    def definition(self, node: tree.Definition) -> None:
        scope = {"cin": node.name} if node.keyword == "block" else {}
        for parameter in node.parameters or ():
            if parameter.default:
                self.scan(parameter.default, scope)
            elif node.keyword == "net":
                name = parameter.name
                message = f"the parameter `{name.text}` of a net needs a default"
                self._error("call", message, parameter.span, f"write {name.text} = …")
            self._declare(parameter.name, scope)
        local_names = [
            entry.name for entry in node.where if isinstance(entry, tree.Keyword)
        ]
        for entry in node.where:
            if isinstance(entry, tree.Keyword):
                self.scan(entry.value, scope)
                self._declare(entry.name, scope)
            else:
                mentioned = set(self._mentioned)
                self.scan(entry, scope)
                self._mentioned = mentioned
        self.scan(node.body, scope)

        for name in local_names:
            if name not in self._used:
                message = f"`{name.text}` is never used"
                self._error("unused", message, name.span, "use it, or remove it")
        self._result.labels[node] = self._labels
        self._result.mentioned[node] = self._mentioned
        self._result.unused_parameters += [
            (node, parameter.name)
            for parameter in node.parameters or ()
            if parameter.name not in self._used
        ]

    def _error(self, code: str, message: str, span: Span, help: str) -> None:
        self._result.faults.append(Diagnostic(code, message, span, help=help))

    def _declare(self, name: tree.Word, scope: dict[str, tree.Word]) -> None:
        if name.text == "cin" and "cin" in scope:
            message = (
                "`cin` is already the number of features that arrive at this block"
            )
            help = "remove it: input widths are inferred"
            self._error("duplicate", message, name.span, help)
        elif name.text in scope:
            fault = duplicate(name, scope[name.text].span)
            self._result.faults.append(fault.diagnostic)
        scope[name.text] = name
        self._result.declared.add(name.text)

    def _label(self, name: tree.Word) -> None:
        self._labels.add(name.text)
        self._result.declared.add(name.text)

    def scan(self, node: tree.SyntaxNode, scope: dict[str, tree.Word]) -> None:
        if isinstance(node, tree.NameExpr):
            self._use(node, scope)
            return
        self._depth += 1
        if self._depth > limits.NESTING:
            raise limits.exceeded(
                "this expression is nested too deeply", limits.NESTING, node.span
            )
        if isinstance(node, tree.ComprehensionExpr):
            self._comprehension(node, dict(scope))
        else:
            for child in node.children():
                self.scan(child, scope)
        if isinstance(node, tree.LabelExpr):
            self._label(node.name)
        elif (
            isinstance(node, tree.CallExpr)
            and node.callee.span.text.lower() == "inputs"
        ):
            for argument in node.arguments:
                if isinstance(argument, tree.Keyword):
                    self._label(argument.name)
        self._depth -= 1

    def _comprehension(
        self, node: tree.ComprehensionExpr, scope: dict[str, tree.Word]
    ) -> None:
        for loop in node.loops:
            self.scan(loop.items, scope)
            targets: dict[str, tree.Word] = {}
            for name in loop.names():
                if name.text != "_":
                    self._declare(name, targets)
            scope |= targets
            if loop.condition:
                self.scan(loop.condition, scope)
        self.scan(node.element, scope)

    def _use(self, node: tree.NameExpr, scope: dict[str, tree.Word]) -> None:
        if node.name in scope:
            self._used.add(scope[node.name])
        elif node.name not in self._labels and node.name not in self._members:
            self._mentioned.add(node.name)
            if not _is_exact(node.name):
                self._result.free.append((node, (scope, self._labels, self._members)))
