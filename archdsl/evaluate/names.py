"""Check a file's names without evaluating it, so that no branch or unused block hides a slip."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import field
from typing import Any

from archdsl import limits
from archdsl.diagnostics import Diagnostic, Fault, Fix, Span
from archdsl.evaluate.functions import BUILT_INS, BY_LOWER_NAME
from archdsl.layers import registry
from archdsl.records import record
from archdsl.syntax import tree

UNKNOWN: Any = object()
_SHAPE = ".shape"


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
    inputs: dict[tree.Definition, list[str]] = field(default_factory=dict)
    """The names in each definition's `Inputs`."""
    mentioned: dict[tree.Definition, set[str]] = field(default_factory=dict)
    """The built-ins that each definition names outside its legend."""
    unused_parameters: list[tuple[tree.Definition, tree.Word]] = field(
        default_factory=list
    )
    deferred: dict[tree.LocalName, set[str]] = field(default_factory=dict)
    """The `where` entries that need `x`, a label or a shape, each with the labels that are written in it."""
    uses: Counter[tree.Word] = field(default_factory=Counter)
    """How often each parameter and local name is mentioned."""
    faults: list[Diagnostic] = field(default_factory=list)

    def built_in(self, name: str) -> Any:
        """A layer's `Entry`, a function, a constant, or `UNKNOWN`."""
        if name in self.declared and not _is_exact(name):
            return UNKNOWN
        if name in BUILT_INS and name not in registry.NAMES:
            return BUILT_INS[name]
        if name.lower() in BY_LOWER_NAME and name not in registry.NAMES:
            return BY_LOWER_NAME[name.lower()]
        return registry.find(name) or UNKNOWN


def _is_exact(name: str) -> bool:
    return name in BUILT_INS or name in registry.NAMES


def scan_names(file: tree.File) -> NameUsage:
    """Finds where each name is defined and used.

    Raises `Fault` if the tree is nested too deeply to evaluate, or was meant to be another.
    """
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
        self._used = result.uses
        self._needs: set[str | tree.Word] = set()
        """The labels, free names and local names that the present `where` entry mentions."""
        self._mentioned: set[str] = set()
        self._inputs: list[str] = []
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
        start = len(self._result.free)
        entries = {entry: self._entry(entry, scope) for entry in node.where}
        middle = len(self._result.free)
        self.scan(node.body, scope)
        self._require_brackets(node.where, scope)

        # An entry may use any label, since it is evaluated where the body needs it.
        has_input = node.keyword != "let" and "x" not in self._labels | self._members
        self._result.free[start:] = [
            use
            for at, use in enumerate(self._result.free[start:], start)
            if not (has_input and use[0].name == "x")
            and not (at < middle and use[0].name in self._labels)
        ]
        late: set[str | tree.Word] = {_SHAPE, *self._labels, *["x"] * has_input}
        for entry, (needs, labels) in entries.items():
            if not isinstance(entry, tree.LocalName):
                continue
            if needs & late:
                self._result.deferred[entry] = labels
                late.update(entry.names())
            for name in entry.names():
                if name not in self._used and name.text != "_":
                    message = f"`{name.text}` is never used"
                    self._error("unused", message, name.span, "use it, or remove it")
        self._result.labels[node] = self._labels
        self._result.inputs[node] = self._inputs
        self._result.mentioned[node] = self._mentioned
        self._result.unused_parameters += [
            (node, parameter.name)
            for parameter in node.parameters or ()
            if parameter.name not in self._used
        ]

    def _require_brackets(
        self, entries: Sequence[tree.SyntaxNode], scope: dict[str, tree.Word]
    ) -> None:
        """Refuses `q, k, v = …`, which parses as three entries, of which the first two name nothing."""
        first = None
        for entry in entries:
            match entry:
                case tree.NameExpr(name=name) if not (
                    name in scope
                    or name in self._members
                    or self._result.built_in(name) is not UNKNOWN
                ):
                    first = first or entry
                case tree.LocalName(target=tree.Word() as last) if first:
                    names = first.span.to(last.span)
                    raise Fault(
                        "syntax",
                        "several names before one `=` need brackets",
                        names,
                        help=f"write ({names.brief}) = …",
                        fixes=[Fix.replacing(names, f"({names.text})", "add brackets")],
                    )
                case _:
                    first = None

    def _entry(
        self, entry: tree.SyntaxNode, scope: dict[str, tree.Word]
    ) -> tuple[set[str | tree.Word], set[str]]:
        """Scan an entry of `where`. Gives what it mentions, and the labels that it writes."""
        self._needs, before, mentioned = set(), set(self._labels), set(self._mentioned)
        if isinstance(entry, tree.LocalName):
            self.scan(entry.value, scope)
            for name in entry.names():
                if name.text != "_" or name is entry.target:
                    self._declare(name, scope)
        else:
            self.scan(entry, scope)
            self._mentioned = mentioned
        return set(self._needs), self._labels - before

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
        elif isinstance(node, tree.MemberExpr) and node.name.text == "shape":
            self._needs.add(_SHAPE)
        elif (
            isinstance(node, tree.CallExpr)
            and node.callee.span.text.lower() == "inputs"
        ):
            for argument in node.arguments:
                if isinstance(argument, tree.Keyword):
                    self._label(argument.name)
                    self._inputs.append(argument.name.text)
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
            self._used[scope[node.name]] += 1
            self._needs.add(scope[node.name])
            return
        self._needs.add(node.name)
        if node.name not in self._labels and node.name not in self._members:
            self._mentioned.add(node.name)
            if not _is_exact(node.name):
                self._result.free.append((node, (scope, self._labels, self._members)))
