"""What one check keeps for later ones. A search over architectures checks the same blocks again and again."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from archdsl.evaluate import plan
    from archdsl.evaluate.files import Namespace
    from archdsl.evaluate.scope import Scope
    from archdsl.layers import Layer, Tensor
    from archdsl.syntax import tree
    from archdsl.wiring.circuit import Cost, Instance


_MOST_CHARACTERS = 500_000


class Memo[Entry](dict[Hashable, Entry]):
    """A table that starts again when it is full. Read it with one `get`, so that threads may share it."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def remember(self, key: Hashable, value: Entry) -> Entry:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value


class Memos:
    """Every in-memory cache of the compiler. Answers are the same with a new one, only slower."""

    def __init__(self) -> None:
        self.trees: Memo[tree.File] = Memo(64)
        self.namespaces: Memo[Namespace] = Memo(64)
        # With each plan and block goes the number of evaluation steps that it took.
        self.plans: Memo[tuple[tuple[Scope, plan.Part], int]] = Memo(2_000)
        self.blocks: Memo[tuple[Instance, int]] = Memo(2_000)
        self.layers: Memo[Layer] = Memo(5_000)
        self.outputs: Memo[tuple[Layer, Tensor, Cost]] = Memo(20_000)
        self._characters = self._registry_revision = 0

    def clear(self) -> None:
        self._characters = 0
        for table in vars(self).values():
            if isinstance(table, Memo):
                table.clear()

    def make_room_for(self, text: str) -> None:
        """A small entry can keep the tree of a whole file alive, so the text read is bounded too."""
        if self._characters > _MOST_CHARACTERS:
            self.clear()
        self._characters += len(text)

    def follow_registry(self, revision: int) -> None:
        """A newly registered layer may change what a name means."""
        if revision != self._registry_revision:
            self._registry_revision = revision
            self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        # Some keys are identities, which mean nothing in a copy.
        return Memos, ()
