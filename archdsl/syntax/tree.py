"""The syntax tree. Nodes compare by identity, so each can key a table."""

from collections.abc import Iterator
from typing import NamedTuple

from archdsl.diagnostics import Source, Span
from archdsl.records import record


@record
class Node:
    span: Span

    def children(self) -> Iterator["Node"]:
        """The nodes directly inside this one, in the order they were declared."""
        for value in vars(self).values():
            if isinstance(value, Node):
                yield value
            elif type(value) is tuple:
                yield from (item for item in value if isinstance(item, Node))

    def walk(self) -> Iterator["Node"]:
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
class Constant(Node):
    value: int | float | str


@record
class Name(Node):
    name: str


@record
class Chain(Node):
    items: tuple[Node, ...]


@record
class Label(Node):
    name: Word
    item: Node


@record
class Conditional(Node):
    if_true: Node
    condition: Node
    if_false: Node | None


@record
class Unary(Node):
    operator: str
    operand: Node


@record
class Binary(Node):
    operator: Word
    left: Node
    right: Node


@record
class Comparison(Node):
    """`a < b <= c`: one operator fewer than operands."""

    operators: tuple[Word, ...]
    operands: tuple[Node, ...]


@record
class Keyword(Node):
    """`name = value`, in a call or a `where` clause."""

    name: Word
    value: Node


@record
class Spread(Node):
    items: Node


@record
class Call(Node):
    callee: Node
    arguments: tuple[Node, ...]


@record
class Index(Node):
    items: Node
    index: Node


@record
class Slice(Node):
    items: Node
    start: Node | None
    stop: Node | None


@record
class Member(Node):
    owner: Node
    name: Word


@record
class Group(Node):
    inner: Node


@record
class List(Node):
    items: tuple[Node, ...]


Target = Word | list["Target"]


@record
class Loop(Node):
    """One `for target in items if condition` of a comprehension."""

    target: Target
    items: Node
    condition: Node | None

    def names(self) -> Iterator[Word]:
        pending = [self.target]
        while pending:
            target = pending.pop()
            if isinstance(target, Word):
                yield target
            else:
                pending.extend(reversed(target))


@record
class Comprehension(Node):
    loops: tuple[Loop, ...]
    element: Node


@record
class Parameter(Node):
    name: Word
    default: Node | None


@record
class Expectation(Node):
    quantity: Word
    values: tuple[Word, ...]


@record
class Definition(Node):
    """A `net`, `block` or `let`. A bare chain is a net named after its file."""

    keyword: str
    name: Word
    parameters: tuple[Parameter, ...] | None
    where: tuple[Node, ...]
    body: Node
    expectations: tuple[Expectation, ...]

    @property
    def bare(self) -> bool:
        return self.span.start == self.body.span.start


@record
class Import(Node):
    module: Word
    names: tuple[Word, ...]


@record
class File:
    source: Source
    imports: tuple[Import, ...]
    defaults: tuple[Node, ...]
    definitions: tuple[Definition, ...]
