"""What the block diagram shows of one definition: boxes, and what feeds each."""

from collections import Counter
from collections.abc import Callable

from archdsl.analysis.flattening import Unchecked
from archdsl.drawing import canvas
from archdsl.drawing.folding import folded
from archdsl.drawing.symbol import OPERATORS, Symbol, call_text
from archdsl.graph import Graph, Node, Region, Value
from archdsl.layers import Layout
from archdsl.layers.activation import Activation
from archdsl.layers.merge import Merge
from archdsl.layers.noise import DO, DropPath
from archdsl.layers.normalisation import LRN, Norm

_FOLLOWERS = Activation | Norm | LRN | DO | DropPath


class Outline:
    """A graph as a tree of regions."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.contents = graph, graph.contents()
        self.faulty = {
            region for node in graph if node.problem for region in node.regions()
        }

    def size(self, item: Node | Region) -> int:
        return 1 if isinstance(item, Node) else sum(map(self.size, self.contents[item]))


class Panel:
    """One block, or for None the net. Blocks within `depth` levels are opened; `closed` gets the others."""

    def __init__(
        self, title: str, outline: Outline, block: Region | None, depth: int
    ) -> None:
        self.title, self._outline = title, outline
        self.closed: list[Region] = []
        graph = outline.graph
        inputs = (
            block.inputs if block else [(value.name, value) for value in graph.inputs]
        )
        outputs = {"out": graph.region_outputs[block][""]} if block else graph.outputs
        self._drawn = {
            value: Symbol(name or "in", canvas.PLAIN_FILL, value.tensor)
            for name, value in inputs
        }
        self.symbols = list(self._drawn.values())
        self._add(block, depth, "")
        for name, value in outputs.items():
            if value.tensor.layout is not Layout.UNKNOWN:
                self._append(name or "output", [value], value)
        self._join(self._absorbs)
        self._join(self._repeats)
        self.symbols, self.repeats = folded(self.symbols)

    def _append(self, title: str, inputs: list[Value], output: Value) -> Symbol | None:
        """None if nothing that is drawn leads to it."""
        sources = [self._drawn[value] for value in inputs if value in self._drawn]
        if not sources:
            return None
        self.symbols.append(Symbol(title, canvas.PLAIN_FILL, output.tensor, sources))
        return self.symbols[-1]

    def _add(self, region: Region | None, depth: int, holder: str) -> None:
        for item in self._outline.contents[region]:
            name = item.label or holder
            if isinstance(item, Node):
                self._add_layer(item, name)
            elif item.kind in ("sequence", "merge"):
                self._add(item, depth, name)
            elif item.kind == "block" and (depth > 0 or not item.attribute):
                self._add(item, depth - bool(item.attribute), name)
            else:
                self._add_closed(item, name)

    def _add_closed(self, region: Region, name: str) -> None:
        inputs = [value for _, value in region.inputs]
        outputs = self._outline.graph.region_outputs[region]
        title = call_text(region.title, region.arguments)
        if _is_lost(inputs) or not (symbol := self._append(title, inputs, outputs[""])):
            return
        symbol.name, symbol.fill = name, canvas.BLOCK_FILL
        symbol.faulty = region in self._outline.faulty
        if region.kind == "block":
            self.closed.append(region)
            symbol.signature = region.call, name
        for labels, value in outputs.items():
            self._drawn[value] = symbol
            if labels:
                tap = Symbol(
                    f"{name}.{labels}", canvas.PLAIN_FILL, value.tensor, [symbol]
                )
                self.symbols.append(tap)
                self._drawn[value] = tap

    def _add_layer(self, node: Node, name: str) -> None:
        layer = node.layer
        if isinstance(layer, Unchecked) and not node.problem:
            if node.inputs[0] in self._drawn:
                self._drawn[node.output] = self._drawn[node.inputs[0]]
            return
        if _is_lost(node.inputs) and not node.problem:
            return
        title = OPERATORS.get(layer.kind) or call_text(
            layer.kind, layer.arguments().replace(", bias=false", "")
        )
        if not (symbol := self._append(title, node.inputs, node.output)):
            return
        self._drawn[node.output], symbol.faulty = symbol, bool(node.problem)
        if isinstance(layer, Unchecked):
            symbol.title, symbol.name = node.span.brief, name
            return
        follows = symbol.follows = isinstance(layer, _FOLLOWERS)
        symbol.fill = canvas.fill_of(layer)
        symbol.signature = None if isinstance(layer, Merge) else (layer, name)
        symbol.takes_followers = bool(node.weights) and not follows
        symbol.name = "" if symbol.is_operator or follows else name

    def _join(self, joins: Callable[[Symbol, Symbol], bool]) -> None:
        """Offer each box to the one that feeds only it, and drop it if `joins` merges the two."""
        users = Counter(source for symbol in self.symbols for source in symbol.sources)
        replaced: dict[Symbol, Symbol] = {}
        for symbol in self.symbols:
            alone = len(symbol.sources) == 1 and users[symbol.sources[0]] == 1
            symbol.sources = [replaced.get(source, source) for source in symbol.sources]
            before = symbol.sources[0] if symbol.sources else symbol
            if (
                (alone or self._only_adds_side_inputs(symbol, before, users))
                and not (symbol.faulty or before.faulty)
                and joins(before, symbol)
            ):
                replaced[symbol], before.tensor = before, symbol.tensor
        self.symbols = [symbol for symbol in self.symbols if symbol not in replaced]

    @staticmethod
    def _only_adds_side_inputs(
        symbol: Symbol, before: Symbol, users: "Counter[Symbol]"
    ) -> bool:
        """Whether a box follows another and shares its further inputs, such as a mask."""
        return (
            len(symbol.sources) > 1
            and symbol.sources[1:] == before.sources[1:]
            and users[before] == 1
        )

    @staticmethod
    def _absorbs(before: Symbol, symbol: Symbol) -> bool:
        if not (symbol.follows and before.takes_followers and len(before.details) < 3):
            return False
        before.details.append(symbol.title.partition("(")[0])
        return True

    @staticmethod
    def _repeats(before: Symbol, symbol: Symbol) -> bool:
        if symbol.signature is None or (before.signature, before.details) != (
            symbol.signature,
            symbol.details,
        ):
            return False
        before.times += 1
        return True


def _is_lost(inputs: list[Value]) -> bool:
    return any(value.tensor.layout is Layout.UNKNOWN for value in inputs)
