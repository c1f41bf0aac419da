"""What the block diagram shows of one definition: boxes, and what feeds each."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from archdsl.analysis.flattening import Unchecked
from archdsl.analysis.outline import Folded, Outline, origin, shortened
from archdsl.drawing import canvas
from archdsl.drawing.folding import folded
from archdsl.drawing.symbol import OPERATORS, Symbol, short_call
from archdsl.graph import Graph, Node, Region, Value
from archdsl.layers import Layout
from archdsl.layers.activation import Activation
from archdsl.layers.merge import Merge
from archdsl.layers.noise import Dropouts
from archdsl.layers.normalisation import LRN, Norm

_FOLLOWERS = Activation | Norm | LRN | Dropouts
_LONGEST_EQUATION = 64
_RATE = re.compile(r"(?<![\w.])(0(?:\.\d+)?(?:…0[.\d]*)?)(?![\w.])")


class Panel:
    """One block, or for None the net. Blocks within `depth` levels are opened; `closed` gets the others."""

    def __init__(
        self, title: str, outline: Outline, block: Region | None, depth: int
    ) -> None:
        self.title, self._outline = title, outline
        self.closed: list[tuple[Region, Outline]] = []
        graph = outline.graph
        self._recursive = _recursive_blocks(graph)
        inputs = (
            block.inputs if block else [(value.name, value) for value in graph.inputs]
        )
        outputs = {"out": graph.region_outputs[block][""]} if block else graph.outputs
        self._drawn = {
            origin(value): Symbol(name or "in", canvas.PLAIN_FILL, value.tensor)
            for name, value in inputs
        }
        self.inputs = list(self._drawn.values())
        self.symbols = list(self.inputs)
        self._add(block, depth, "")
        for name, value in outputs.items():
            if value.tensor.layout is not Layout.UNKNOWN:
                self._append(name or "output", [value], value)
        self._join(self._absorbs)
        self._join(self._repeats)
        self.symbols, self.repeats = folded(self.symbols)

    def _append(
        self, title: str, inputs: list[Value], output: Value, names: Sequence[str] = ()
    ) -> Symbol | None:
        """Adds a symbol to the diagram.

        `names` are those of the last inputs. None if it has inputs, and none of them is drawn.
        """
        named = zip(map(origin, inputs), [*[""] * (len(inputs) - len(names)), *names])
        drawn = [
            (self._drawn[value], name) for value, name in named if value in self._drawn
        ]
        if inputs and not drawn:
            return None
        sources, roles = (
            [source for source, _ in drawn],
            dict(enumerate(name for _, name in drawn)),
        )
        self.symbols.append(
            Symbol(title, canvas.PLAIN_FILL, output.tensor, sources, roles)
        )
        return self.symbols[-1]

    def _add(self, region: Region | None, depth: int, holder: str) -> None:
        for item in self._outline.contents[region]:
            name = item.label or holder
            if isinstance(item, Node):
                self._add_layer(item, name)
            elif item.kind in ("sequence", "merge"):
                self._add(item, depth, name)
            elif item.definition in self._recursive:
                self._add(item, depth, "")
            elif item.kind == "block" and (depth > 0 or not item.attribute):
                self._add(item, depth - bool(item.attribute), name)
            else:
                self._add_closed(item, name)

    def _add_closed(self, region: Region, name: str) -> None:
        inputs = [value for _, value in region.inputs]
        outputs = self._outline.graph.region_outputs[region]
        title = short_call(region.title, region.arguments)
        names = [name for name, _ in region.inputs[1:]]
        if _is_lost(inputs) or not (
            symbol := self._append(title, inputs, outputs[""], names)
        ):
            return
        symbol.name, symbol.fill, symbol.span = name, canvas.BLOCK_FILL, region.span
        symbol.faulty = region in self._outline.faulty
        if region.kind == "block":
            self.closed.append((region, self._outline))
            symbol.signature = self._form(region), name
        for labels, value in outputs.items():
            self._drawn[origin(value)] = symbol
            if labels:
                tap = Symbol(
                    f"{name}.{labels}", canvas.PLAIN_FILL, value.tensor, [symbol]
                )
                self.symbols.append(tap)
                self._drawn[origin(value)] = tap

    def _form(self, block: Region) -> Hashable:
        """A key that is equal for calls that are alike, or that differ only in the rates of their dropout."""
        nodes = list(self._outline.nodes(block))
        if not any(isinstance(node.layer, Dropouts) for node in nodes):
            return block.call
        layers = (node.layer for node in nodes if not isinstance(node.layer, Dropouts))
        return block.definition, _RATE.sub("", block.arguments), *layers

    def _add_layer(self, node: Node, name: str) -> None:
        layer = node.layer
        if isinstance(layer, Unchecked) and not node.problem:
            if before := self._drawn.get(origin(node.inputs[0])):
                self._drawn[node.output] = before
            return
        if _is_lost(node.inputs) and not node.problem:
            return
        if not (
            symbol := self._append(
                _title(node), node.inputs, node.output, node.input_names
            )
        ):
            return
        self._drawn |= dict.fromkeys(node.outputs, symbol)
        symbol.faulty, symbol.span = bool(node.problem), node.span
        if isinstance(layer, Folded):
            symbol.name, symbol.fill = node.attribute, canvas.fill_of(layer)
            symbol.signature, symbol.others = (
                layer,
                [y.tensor for y in node.outputs[1:]],
            )
            return
        if node.expert:
            inside = Outline(node.expert)
            (expert, *_) = inside.contents[None]
            if isinstance(expert, Region):
                self.closed.append((expert, inside))
            symbol.details.append(
                title_of(expert) if isinstance(expert, Region) else _title(expert)
            )
        if isinstance(layer, Unchecked):
            symbol.title, symbol.name = node.span.brief, name
            return
        follows = symbol.follows = isinstance(layer, _FOLLOWERS)
        symbol.fill = canvas.fill_of(layer)
        symbol.signature = None if isinstance(layer, Merge) else (layer, name)
        symbol.takes_followers = bool(node.weights and node.inputs) and not (
            follows or node.expert
        )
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
        before.title = _with_ranges(before.title, symbol.title)
        return True


def _recursive_blocks(graph: Graph) -> set[int]:
    """The definitions that call themselves. No one level shows their form, so all are drawn in place."""
    found = set()
    for region in graph.region_outputs:
        outer = region.parent
        while outer and outer.definition != region.definition:
            outer = outer.parent
        if outer and region.kind == "block":
            found.add(region.definition)
    return found


def _with_ranges(first: str, last: str) -> str:
    """Two calls as one: `Unit(0.1)` and `Unit(0.3)` give `Unit(0.1…0.3)`."""
    ends = iter(_RATE.findall(last))

    def widened(rate: re.Match[str]) -> str:
        start = rate[0].partition("…")[0]
        end = next(ends, start)
        return rate[0] if end == start else f"{start}…{end}"

    return _RATE.sub(widened, first)


def _title(node: Node) -> str:
    layer = node.layer
    if isinstance(layer, Folded):
        return shortened(layer.text, _LONGEST_EQUATION)
    arguments = layer.arguments().replace(", bias=false", "")
    return OPERATORS.get(layer.kind) or short_call(layer.kind, arguments)


def title_of(region: Region) -> str:
    """An expert that is a chain has no name of its own."""
    return short_call(region.title or "Expert", region.arguments)


def _is_lost(inputs: list[Value]) -> bool:
    return any(value.tensor.layout is Layout.UNKNOWN for value in inputs)
