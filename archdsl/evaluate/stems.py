"""What a repeat or `for` of blocks is named after. It is read off the text, so no value changes it."""

from collections.abc import Iterator

from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.evaluate.scope import Scope
from archdsl.syntax import tree


def block_stem(node: tree.Node | None, scope: Scope) -> str | None:
    """The first block's name, if the text calls only blocks."""
    stems = []
    for leaf in _leaves(node):
        name = leaf.name if isinstance(leaf, tree.Name) else ""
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


def loop_stem(node: tree.Comprehension, scope: Scope) -> str | None:
    inner = scope.nested()
    inner.names |= {name.text: None for loop in node.loops for name in loop.names()}
    return block_stem(node.element, inner)


def _leaves(node: tree.Node | None) -> Iterator[tree.Node]:
    """What a chain calls, in any of its branches."""
    match node:
        case tree.Chain(items=items) | tree.List(items=items):
            for item in items:
                yield from _leaves(item)
        case tree.Group(inner=inner) | tree.Call(callee=inner):
            yield from _leaves(inner)
        case tree.Binary(operator=tree.Word(text="^" | "×"), left=inner):
            yield from _leaves(inner)
        case tree.Comprehension(element=inner) if not _binds_callee(node):
            yield from _leaves(inner)
        case tree.Conditional():
            yield from _leaves(node.if_true)
            yield from _leaves(node.if_false)
        case tree.Node():
            yield node


def _binds_callee(node: tree.Comprehension) -> bool:
    names = {name.text for loop in node.loops for name in loop.names()}
    return any(
        isinstance(leaf, tree.Name) and leaf.name in names
        for leaf in _leaves(node.element)
    )
