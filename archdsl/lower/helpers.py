"""Copy from `archdsl.helpers` what a net uses. They are read as text, so that torch is not imported."""

import ast
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parents[1] / "helpers"


@cache
def sources() -> dict[str, tuple[str, ast.AST]]:
    """The text and the tree of each helper, in an order that Python accepts."""
    found: dict[str, tuple[str, ast.AST]] = {}
    for path in sorted(_FOLDER.glob("*.py")):
        text = path.read_text("utf-8")
        lines = text.splitlines()
        for node in ast.parse(text).body:
            match node:
                case (
                    ast.ClassDef(name)
                    | ast.FunctionDef(name)
                    | ast.Assign([ast.Name(name)])
                ):
                    found[name] = (
                        "\n".join(lines[node.lineno - 1 : node.end_lineno]),
                        node,
                    )
    return found


def needed_by(nodes: list[ast.AST]) -> tuple[list[str], set[str]]:
    """The text of each helper that some code needs, and all the names that it and they use."""
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.keywords]
    needed: dict[str, str] = {}
    while missing := (names & sources().keys()) - needed.keys():
        for name in missing:
            needed[name], used = _copy(name, _unused_options(name, calls))
            names |= used
    return [needed[name] for name in sources() if name in needed], names


def _unused_options(name: str, calls: list[ast.Call]) -> frozenset[str]:
    """The keyword-only parameters that no call gives. Any call might be one of `forward`."""
    helper = sources()[name][1]
    functions = helper.body if isinstance(helper, ast.ClassDef) else [helper]
    return frozenset(
        option.arg
        for function in functions
        if isinstance(function, ast.FunctionDef)
        for option in function.args.kwonlyargs
        if not any(
            keyword.arg == option.arg
            for call in calls
            if function.name == "forward" or getattr(call.func, "id", "") == name
            for keyword in call.keywords
        )
    )


@cache
def _copy(name: str, unused: frozenset[str]) -> tuple[str, frozenset[str]]:
    text, tree = sources()[name]
    if unused:
        tree = _OptionRemover(set(unused)).visit(ast.parse(text))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                _AliasRemover(node).visit(node)
        text = ast.unparse(tree)
    names = [each for each in ast.walk(tree) if isinstance(each, ast.Name)]
    own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    return text, frozenset(each.id for each in names) - own


class _OptionRemover(ast.NodeTransformer):
    """Removes all that mentions an unused option, or an attribute that is set from one.

    So a helper must be right without each `if`, attribute and keyword argument that mentions an
    option, and with `b` in place of each `a if option else b`, `option or b` and `b and option`.
    """

    def __init__(self, unused: set[str]) -> None:
        self._unused = unused

    def _mentions(self, node: ast.AST) -> bool:
        names = (
            getattr(each, "id", None) or getattr(each, "attr", None)
            for each in ast.walk(node)
        )
        return not self._unused.isdisjoint(names)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.arguments(kwonlyargs=options, kw_defaults=defaults):
                node.kwonlyargs = [
                    each for each in options if each.arg not in self._unused
                ]
                node.kw_defaults = [
                    defaults[options.index(each)] for each in node.kwonlyargs
                ]
            case (
                ast.IfExp(test, _, other)
                | ast.BoolOp(ast.Or(), [test, other])
                | ast.BoolOp(ast.And(), [other, test])
            ) if self._mentions(test):
                return self.visit(other)
            case ast.If(test) if self._mentions(test):
                return None
        match self.generic_visit(node):
            case ast.Assign([ast.Attribute(attr=name)], value) if self._mentions(value):
                self._unused.add(name)
                return None
            case ast.keyword(_, value) if self._mentions(value):
                return None
        return node


class _AliasRemover(ast.NodeTransformer):
    """Removes each variable of a function that, without the options, is only another name."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._assignments = Counter(
            node.id
            for node in ast.walk(function)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        )
        self._assignments.update(each.arg for each in function.args.args)
        self._meanings: dict[str, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._meanings.get(node.id, node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        match self.generic_visit(node):
            case ast.Assign(
                [ast.Name(alias)], ast.Name(name) | ast.Attribute(ast.Name(name))
            ) if self._assignments[alias] == 1 and self._assignments[name] <= 1:
                self._meanings[alias] = node.value
                return None
        return node
