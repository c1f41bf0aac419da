"""What a repeat or `for` of blocks is named after. It is read off the text, so no value changes it."""

from collections.abc import Iterator

from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.evaluate.scope import Scope
from archdsl.syntax import tree


def block_stem(node: tree.SyntaxNode | None, scope: Scope) -> str | None:
    """The first block's name, if the text calls only blocks."""
    stems = []
    for leaf in _leaves(node):
        name = leaf.name if isinstance(leaf, tree.NameExpr) else ""
        found = (
            scope.names[name]
            if name in scope.names
            else scope.namespace.members.get(name)
        )
        block = found.block if isinstance(found, plan.BlockCall) else found
        if not isinstance(block, Defined) or block.node.keyword == "let":
            return None
        stems.append(block.name)
    return stems[0] if stems else None


def loop_stem(node: tree.ComprehensionExpr, scope: Scope) -> str | None:
    inner = scope.nested()
    inner.names |= {name.text: None for loop in node.loops for name in loop.names()}
    return block_stem(node.element, inner)


def _leaves(node: tree.SyntaxNode | None) -> Iterator[tree.SyntaxNode]:
    """What a chain calls, in any of its branches."""
    match node:
        case tree.ChainExpr(items=items) | tree.ListExpr(items=items):
            for item in items:
                yield from _leaves(item)
        case tree.GroupExpr(inner=inner) | tree.CallExpr(callee=inner):
            yield from _leaves(inner)
        case tree.BinaryExpr(operator=tree.Word(text="^" | "×"), left=inner):
            yield from _leaves(inner)
        case tree.ComprehensionExpr(element=inner) if not _binds_callee(node):
            yield from _leaves(inner)
        case tree.ConditionalExpr():
            yield from _leaves(node.if_true)
            yield from _leaves(node.if_false)
        case tree.SyntaxNode():
            yield node


def _binds_callee(node: tree.ComprehensionExpr) -> bool:
    names = {name.text for loop in node.loops for name in loop.names()}
    return any(
        isinstance(leaf, tree.NameExpr) and leaf.name in names
        for leaf in _leaves(node.element)
    )
