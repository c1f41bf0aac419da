"""What the block diagram shows of one definition: boxes, and what feeds each."""

from collections import Counter
from collections.abc import Callable

from archdsl.analysis.rows import block_arguments
from archdsl.drawing import canvas
from archdsl.drawing.folding import folded
from archdsl.drawing.node import SYMBOLS, Node, call_text
from archdsl.layers import Layout
from archdsl.layers.activation import Activation
from archdsl.layers.merge import Merge
from archdsl.layers.noise import DO, DropPath
from archdsl.layers.normalisation import LRN, Norm
from archdsl.wiring.circuit import (
    Again,
    Apply,
    Failure,
    Group,
    Instance,
    Step,
    Use,
    Wire,
)

_FOLLOWERS = Activation | Norm | LRN | DO | DropPath


class Panel:
    """Blocks within `depth` levels are opened in place; `closed` gets those that are not."""

    def __init__(
        self, title: str, instance: Instance, depth: int, is_net: bool
    ) -> None:
        self.title = title
        self.closed: list[Use] = []
        made = {
            wire: Node(
                wire.name or ("input" if is_net else "in"),
                canvas.PLAIN_FILL,
                wire.tensor,
            )
            for wire in instance.inputs
        }
        self.nodes = [
            node for wire, node in made.items() if wire.used or instance.failed
        ]
        self._add(instance.steps, made, depth, "")
        for name, wire in instance.outputs.items():
            if wire in made and wire.tensor.layout is not Layout.UNKNOWN:
                self.nodes.append(
                    Node(
                        name or ("output" if is_net else "out"),
                        canvas.PLAIN_FILL,
                        wire.tensor,
                        [made[wire]],
                    )
                )
        self._join(self._absorbs)
        self._join(self._repeats)
        self.nodes, self.repeats = folded(self.nodes)

    def _add(
        self, steps: list[Step], made: dict[Wire, Node], depth: int, holder: str
    ) -> None:
        for step in steps:
            name = step.label.name if step.label else holder
            if isinstance(step, Group):
                self._add(step.steps, made, depth, name)
            elif isinstance(step, Use) and (depth > 0 or not step.name):
                inner = {
                    own: made[wire]
                    for own, wire in zip(step.instance.inputs, step.inputs)
                    if wire in made
                }
                self._add(step.instance.steps, inner, depth - bool(step.name), name)
                leaving = [(step.instance.output, step.output), *step.taps.values()]
                made |= {
                    outside: inner[inside]
                    for inside, outside in leaving
                    if inside in inner
                }
            elif not (
                sources := [made[wire] for wire in step.consumed() if wire in made]
            ):
                continue
            elif isinstance(step, Failure) and not step.problem:
                made[step.output] = sources[0]
            elif step.problem or all(
                wire.tensor.layout is not Layout.UNKNOWN for wire in step.inputs
            ):
                made[step.output] = node = self._node(step, sources, name)
                self.nodes.append(node)
                for path, tap in step.taps.items() if isinstance(step, Use) else ():
                    made[tap.outside] = Node(
                        ".".join((name, *path)),
                        canvas.PLAIN_FILL,
                        tap.outside.tensor,
                        [node],
                    )
                    self.nodes.append(made[tap.outside])

    def _node(self, step: Step, sources: list[Node], name: str) -> Node:
        node = Node(
            step.span.brief,
            canvas.PLAIN_FILL,
            step.output.tensor,
            sources,
            name=name,
            faulty=bool(step.problem),
        )
        if isinstance(step, Use):
            self.closed.append(step)
            node.title, node.fill = (
                call_text(step.call.block.name, block_arguments(step.call)),
                canvas.BLOCK_FILL,
            )
            node.signature, node.faulty = (step.call.key, name), step.instance.failed
        elif isinstance(step, Again):
            node.title, node.fill = f"Reuse({step.original.name})", canvas.BLOCK_FILL
        elif isinstance(step, Apply):
            layer = step.layer
            node.title, node.fill = (
                SYMBOLS.get(layer.kind)
                or call_text(layer.kind, layer.arguments().replace(", bias=false", "")),
                canvas.fill_of(layer),
            )
            node.signature = None if isinstance(layer, Merge) else (layer, name)
            node.takes_followers = bool(step.weights) and not isinstance(
                layer, _FOLLOWERS
            )
            node.name = "" if node.is_symbol or isinstance(layer, _FOLLOWERS) else name
        return node

    def _join(self, joins: "Joins") -> None:
        """Merge each box into the one that feeds it alone, where `joins` has done so."""
        users = Counter(source for node in self.nodes for source in node.sources)
        replaced: dict[Node, Node] = {}
        for node in self.nodes:
            alone = len(node.sources) == 1 and users[node.sources[0]] == 1
            node.sources = [replaced.get(source, source) for source in node.sources]
            before = node.sources[0] if node.sources else node
            if (
                (alone or self._only_adds_side_inputs(node, before, users))
                and not (node.faulty or before.faulty)
                and joins(before, node)
            ):
                replaced[node], before.tensor = before, node.tensor
        self.nodes = [node for node in self.nodes if node not in replaced]

    @staticmethod
    def _only_adds_side_inputs(
        node: Node, before: Node, users: "Counter[Node]"
    ) -> bool:
        """As with layers that each take the same mask."""
        return (
            len(node.sources) > 1
            and node.sources[1:] == before.sources[1:]
            and users[before] == 1
        )

    @staticmethod
    def _absorbs(before: Node, node: Node) -> bool:
        follows = isinstance(node.signature, tuple) and isinstance(
            node.signature[0], _FOLLOWERS
        )
        if not (follows and before.takes_followers and len(before.details) < 3):
            return False
        before.details.append(node.title.partition("(")[0])
        return True

    @staticmethod
    def _repeats(before: Node, node: Node) -> bool:
        if node.signature is None or (before.signature, before.details) != (
            node.signature,
            node.details,
        ):
            return False
        before.times += 1
        return True


Joins = Callable[[Node, Node], bool]
