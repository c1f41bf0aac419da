"""The syntax tree. Nodes compare by identity, so each can key a table."""

from collections.abc import Iterator
from typing import NamedTuple

from archdsl.diagnostics import Source, Span
from archdsl.records import record


@record
class SyntaxNode:
    span: Span

    def children(self) -> Iterator["SyntaxNode"]:
        """The nodes directly inside this one, in the order they were declared."""
        for value in vars(self).values():
            if isinstance(value, SyntaxNode):
                yield value
            elif type(value) is tuple:
                yield from (item for item in value if isinstance(item, SyntaxNode))

    def walk(self) -> Iterator["SyntaxNode"]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(list(node.children())))


class Word(NamedTuple):
    """A name where it is declared, rather than used."""

    text: str
    span: Span


@record
class ConstantExpr(SyntaxNode):
    value: int | float | str


@record
class NameExpr(SyntaxNode):
    name: str


@record
class ChainExpr(SyntaxNode):
    items: tuple[SyntaxNode, ...]


@record
class LabelExpr(SyntaxNode):
    name: Word
    item: SyntaxNode


@record
class ConditionalExpr(SyntaxNode):
    if_true: SyntaxNode
    condition: SyntaxNode
    if_false: SyntaxNode | None


@record
class UnaryExpr(SyntaxNode):
    operator: str
    operand: SyntaxNode


@record
class BinaryExpr(SyntaxNode):
    operator: Word
    left: SyntaxNode
    right: SyntaxNode


@record
class ComparisonExpr(SyntaxNode):
    """`a < b <= c`: one operator fewer than operands."""

    operators: tuple[Word, ...]
    operands: tuple[SyntaxNode, ...]


@record
class Keyword(SyntaxNode):
    """`name = value`, in a call."""

    name: Word
    value: SyntaxNode


@record
class SpreadExpr(SyntaxNode):
    items: SyntaxNode


@record
class CallExpr(SyntaxNode):
    callee: SyntaxNode
    arguments: tuple[SyntaxNode, ...]


@record
class IndexExpr(SyntaxNode):
    items: SyntaxNode
    subscripts: tuple[SyntaxNode, ...]


@record
class SliceExpr(SyntaxNode):
    """`start:stop:step`, among the subscripts of an index."""

    start: SyntaxNode | None
    stop: SyntaxNode | None
    step: SyntaxNode | None


@record
class EllipsisExpr(SyntaxNode):
    """`...`, among the subscripts of an index."""


@record
class MemberExpr(SyntaxNode):
    owner: SyntaxNode
    name: Word


@record
class GroupExpr(SyntaxNode):
    inner: SyntaxNode


@record
class ListExpr(SyntaxNode):
    items: tuple[SyntaxNode, ...]


Target = Word | list["Target"]


def target_names(target: Target) -> Iterator[Word]:
    pending = [target]
    while pending:
        target = pending.pop()
        if isinstance(target, Word):
            yield target
        else:
            pending.extend(reversed(target))


@record
class ForClause(SyntaxNode):
    """One `for target in items if condition` of a comprehension."""

    target: Target
    items: SyntaxNode
    condition: SyntaxNode | None

    def names(self) -> Iterator[Word]:
        return target_names(self.target)


@record
class LocalName(SyntaxNode):
    """`name = value` or `(a, b) = value`, in a `where` clause."""

    target: Target
    value: SyntaxNode

    def names(self) -> Iterator[Word]:
        return target_names(self.target)


@record
class ComprehensionExpr(SyntaxNode):
    loops: tuple[ForClause, ...]
    element: SyntaxNode


@record
class Parameter(SyntaxNode):
    name: Word
    default: SyntaxNode | None


@record
class Expectation(SyntaxNode):
    quantity: Word
    values: tuple[Word, ...]


@record
class Definition(SyntaxNode):
    """A `net`, `block` or `let`. A bare chain is a net named after its file."""

    keyword: str
    name: Word
    parameters: tuple[Parameter, ...] | None
    where: tuple[SyntaxNode, ...]
    body: SyntaxNode
    expectations: tuple[Expectation, ...]

    @property
    def bare(self) -> bool:
        return self.span.start == self.body.span.start


@record
class Import(SyntaxNode):
    module: Word
    names: tuple[Word, ...]


@record
class File:
    source: Source
    imports: tuple[Import, ...]
    defaults: tuple[SyntaxNode, ...]
    definitions: tuple[Definition, ...]
