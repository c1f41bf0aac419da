"""Shorthands for building Python's syntax trees.

A global name with dots, such as `nn.Linear`, is one `ast.Name`, so that its import is easy to find.
"""

import ast
from collections.abc import Callable
from typing import Any

SELF = ast.Name("self")


def parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def call(
    function: ast.expr | str, /, *arguments: ast.expr, **keywords: ast.expr
) -> ast.Call:
    callee = ast.Name(function) if isinstance(function, str) else function
    named = [ast.keyword(name, value) for name, value in keywords.items()]
    return ast.Call(callee, list(arguments), named)


def inherited(method: str) -> ast.expr:
    return ast.Attribute(call("super"), method)


def one_or_tuple(items: list[ast.expr]) -> ast.expr:
    return items[0] if len(items) == 1 else ast.Tuple(items)


def joined(operator: ast.boolop, *conditions: ast.expr) -> ast.expr:
    """Conditions joined by `and` or `or`, without brackets around those that use it too."""
    values: list[ast.expr] = []
    for each in conditions:
        match each:
            case ast.BoolOp(op, inner) if type(op) is type(operator):
                values += inner
            case _:
                values.append(each)
    return ast.BoolOp(operator, values)


def assign(target: ast.expr, value: ast.expr) -> ast.stmt:
    return ast.Assign([target], value, lineno=0)


def for_loop(target: ast.expr, items: ast.expr, body: list[ast.stmt]) -> list[ast.stmt]:
    return [ast.For(target, items, body, [], lineno=0)] if body else []


def if_statement(
    test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt]
) -> ast.stmt:
    match body, orelse:
        case [ast.If(inner, inner_body, [])], []:
            return ast.If(joined(ast.And(), test, inner), inner_body, [])
    return ast.If(test, body, orelse)


class _Filler(ast.NodeTransformer):
    def __init__(self, fill: Callable[[Any], ast.expr]) -> None:
        self._fill = fill

    def visit_Set(self, node: ast.Set) -> ast.expr:
        """To Python's parser, a slot such as `{0}` or `{dim}` is a set."""
        (slot,) = node.elts
        return self._fill(
            slot.id if isinstance(slot, ast.Name) else ast.literal_eval(slot)
        )


def filled(template: str, fill: Callable[[Any], ast.expr]) -> ast.expr:
    """A template with `fill(0)` in place of `{0}`, and `fill("dim")` in place of `{dim}`."""
    tree: ast.expr = _Filler(fill).visit(parsed(template))
    return tree
