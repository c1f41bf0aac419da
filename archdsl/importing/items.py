"""What a recovered spec is made of, before it is text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Name(str):
    """Text that is printed as it is, without quotes."""


class Local(Name):
    """The name of a tensor in the same definition."""


class Template(NamedTuple):
    """Text with a `{}` for each number, so that uses of a block may differ in those."""

    text: str
    numbers: tuple[Any, ...] = ()


@dataclass
class Item:
    """One item of a chain.

    `kind` is the name of a layer, a function or an operator, or else `block`, `group`, `claim`,
    `ref`, or `where` for a named tensor, which stands behind the chain.
    """

    kind: str
    arguments: dict[str, Any] = field(default_factory=dict)
    chains: list[list["Item"]] = field(default_factory=list)
    """A merge's branches, an equation's operands, or the one body of anything else."""
    label: str = ""
    tensors: dict[str, Local] = field(default_factory=dict)
    """Those that it takes by name."""
    is_equation: bool = False
    """Whether it is a tensor made of its operands, and does not take the current one."""
    referred_to: bool = False
    times: Any = 1
    condition: Any = True
    block: Any = None
    """For a block, the name of its class; later, its definition."""
    cin: int = field(default=0, compare=False)

    @property
    def needs_names(self) -> bool:
        """Whether it gives or uses a name, so that it cannot be left out or repeated on its own."""
        return self.referred_to or self.is_equation or self.kind in ("ref", "where")


def walk(items: list[Item]) -> Iterator[Item]:
    """Every item of one definition."""
    for item in items:
        yield item
        for chain in item.chains if item.kind != "block" else ():
            yield from walk(chain)
