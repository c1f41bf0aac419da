"""Follow the positions of a net's inputs through its graph.

A value has one axis of positions, or two, as scores have. A new position adds to its *rows*. The other
axis holds *keys*: all positions so far. Keys may be summed over only where later ones are masked.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from archdsl.analysis.causality.masks import (
    MASKING,
    Masks,
    axis_maps,
    axis_that_becomes,
)
from archdsl.graph import Graph, Node, Value
from archdsl.layers.attention import Attention
from archdsl.layers.axis_maps import (
    KEYS,
    AxisUse,
    Cut,
    Last,
    Normalised,
    Running,
    Sliding,
    place_of,
)
from archdsl.layers.functions.conversions import Conversion, Expand
from archdsl.layers.functions.sequences import Attend
from archdsl.layers.normalisation import BN

_PRODUCTS = ("@", "einsum")
_IGNORING_ZEROS = (*_PRODUCTS, "sum", "norm")
_IGNORING_THE_LOWEST = ("max", "logsumexp", "Softmax", "LogSoftmax")
_MASK = "hide later keys first, as with `scores if i[:, none] >= i[none] else -inf`"


class Leak(Exception):
    """A node at which a position may see a later one."""

    def __init__(self, node: Node, why: str, help: str | None = None) -> None:
        name = (
            f"{node.name} ({node.kind})" if node.attribute else f"`{node.span.brief}`"
        )
        super().__init__(f"a position may see later ones: {name} {why}")
        self.node, self.help = node, help


class Stream(NamedTuple):
    """A value that has positions."""

    axes: tuple[int, ...]
    surplus: int = 0
    """How many more positions it has than the input."""
    lead: int = 0
    """How many more are final than the input has had so far."""
    looks_ahead: Node | None = None
    """The node because of which some are not final."""


class Arrival(NamedTuple):
    """An axis of positions in one of a node's inputs."""

    x: Value
    axis: int
    use: AxisUse


class Timeline:
    """Follows the position axis through a graph.

    Raises `Leak` unless the graph is causal in `sequences`. Its other inputs are known from the start.
    """

    def __init__(self, graph: Graph, sequences: Sequence[Value]) -> None:
        self.streams = {x: Stream((int(x.tensor.is_map),)) for x in sequences}
        self.latest: dict[Value, Node] = {}
        """The values that stand for the last position alone, each with the node that picked it."""
        self.rows: dict[Value, int] = {}
        self.keys: dict[Node, object] = {}
        """Where a node's keys go: an axis of its output, or the name of a sum."""
        self._places: dict[Node, list[object]] = {}
        self._masks = Masks(self.streams)
        for node in graph:
            self._follow(node)
        for y in graph.outputs.values():
            self._require_final(y)
        for node in reversed(self._places):
            self._choose_rows(node)
        self.rows |= {x: self.streams[x].axes[0] for x in sequences}
        for node in self._places:
            self._require_masks(node)

    def arrivals(self, node: Node) -> Iterator[Arrival]:
        if not any(x in self.streams for x in node.inputs):
            return
        depth = len(node.tensor.batch or ())
        mixes_samples = (
            isinstance(node.layer, BN) and not node.layer.track_running_stats
        )
        for at, (x, uses) in enumerate(zip(node.inputs, axis_maps(node))):
            # A conversion takes only a dtype or a batch size from its second input.
            is_like = at > 0 and isinstance(node.layer, Conversion)
            for axis in self.streams[x].axes if x in self.streams else ():
                if axis >= 0 and not is_like:
                    yield Arrival(x, axis, uses[axis])
                elif axis < 0 and (not is_like or isinstance(node.layer, Expand)):
                    unfolded = axis if -axis <= depth else 0
                    yield Arrival(x, axis, None if mixes_samples else unfolded)

    def _require_final(self, x: Value) -> None:
        if stream := self.streams.get(x):
            if stream.looks_ahead:
                raise _looking_ahead(stream.looks_ahead)
            if x.producer and stream.axes[1:]:
                raise Leak(x.producer, "gives a value for each pair of positions")

    def _follow(self, node: Node) -> None:
        arrivals = list(self.arrivals(node))
        picked = [self.latest[x] for x in node.inputs if x in self.latest]
        if picked and arrivals:
            raise Leak(picked[0], "picks the last position, which the others then see")
        if any(each.use is None for each in arrivals):
            raise Leak(node, *_mixing(node))
        if any(isinstance(each.use, Last) for each in arrivals):
            for each in arrivals:
                self._require_final(each.x)
            if not all(isinstance(each.use, Last) for each in arrivals):
                raise Leak(node, "gives every position a part of the last")
            picked = [node]
        if picked:
            self.latest[node.output] = picked[0]
        elif arrivals:
            places = self._places[node] = self._places_of(node, arrivals)
            axes = tuple(each for each in places if isinstance(each, int))
            self.streams[node.output] = self._timed(node, arrivals)._replace(axes=axes)

    def _places_of(self, node: Node, arrivals: list[Arrival]) -> list[object]:
        places = list(dict.fromkeys(place_of(each.use) for each in arrivals))
        if KEYS not in places and _queries(node) in places and _is_its_own_key(node):
            places.append(KEYS)
        if node.kind in _PRODUCTS and not any(isinstance(p, int) for p in places):
            x, axis, _ = arrivals[0]
            places += self._rows_of_a_mask(node, places[0], x.shape[axis])
        if not any(isinstance(each, int) for each in places):
            raise Leak(node, "makes one value of all positions")
        if places[2:]:
            raise Leak(node, "has more than two axes of positions")
        return places

    def _rows_of_a_mask(self, node: Node, keys: object, length: int) -> list[int]:
        """The axis of rows, if the node multiplies by a fixed square matrix that is 0 at later keys."""
        rows = (
            use
            for at, uses in enumerate(axis_maps(node))
            for use in uses
            if isinstance(use, int)
            and node.shape[use] == length
            and self._masks.number(node, at, use, keys) == 0
        )
        return list(rows)[:1]

    def _timed(self, node: Node, arrivals: list[Arrival]) -> Stream:
        streams = [self.streams[each.x] for each in arrivals]
        stream = min(streams, key=lambda each: each.lead)
        if any(isinstance(each.use, Sliding | Cut) for each in arrivals):
            if arrivals[1:]:
                raise Leak(node, "shifts or joins several axes of positions")
            return _shifted(node, stream, arrivals[0])
        if any(each.lead != stream.lead for each in streams):
            raise _looking_ahead(stream.looks_ahead or node)
        return stream._replace(
            looks_ahead=next(filter(None, (each.looks_ahead for each in streams)), None)
        )

    def _choose_rows(self, node: Node) -> None:
        """Settles which of a node's two position axes are rows and which keys, as its users have said."""
        rows = self.rows.setdefault(node.output, self.streams[node.output].axes[0])
        for keys in set(self._places[node]) - {rows}:
            self.keys[node] = keys
        for x, axis, use in self.arrivals(node):
            is_chosen = place_of(use) == rows and self.streams[x].axes[1:]
            if is_chosen and self.rows.setdefault(x, axis) != axis:
                raise Leak(node, "takes queries for keys")

    def _require_masks(self, node: Node) -> None:
        rows, keys = self.rows[node.output], self.keys.get(node)
        uses = [each.use for each in self.arrivals(node)]
        kinds = {type(use) for use in uses if place_of(use) == rows}
        if Normalised in kinds:
            raise Leak(node, "normalises along the positions")
        if keys is None:
            return
        if Running in kinds or (isinstance(keys, int) and keys < 0):
            raise Leak(node, "cannot be followed on a tensor of queries by keys")
        is_pooled = isinstance(keys, str) or Normalised in map(type, uses)
        if is_pooled and not self._hides_later_keys(node, rows, keys):
            is_attention = isinstance(node.layer, Attention | Attend)
            help = "give it causal=true" if is_attention else _MASK
            raise Leak(node, "is not masked at later keys", help)

    def _hides_later_keys(self, node: Node, rows: int, keys: object) -> bool:
        def held(at: int) -> float | None:
            return self._masks.number(node, at, rows, keys)

        def is_lowest(at: int) -> bool:
            return (number := held(at)) is not None and number <= MASKING

        if isinstance(node.layer, Attention | Attend):
            if node.layer.causal:
                return rows == _queries(node)
            first = len(node.positional_inputs)
            return any(
                held(at) == 0 if name == "mask" else name != "context" and is_lowest(at)
                for at, name in enumerate(node.input_names, first)
            )
        if node.kind in _IGNORING_ZEROS:
            return any(held(at) == 0 for at in range(len(node.inputs)))
        return node.kind in _IGNORING_THE_LOWEST and is_lowest(0)

    def gives_keys(self, node: Node, at: int) -> bool:
        """Whether a node needs all of an input's rows so far."""
        x = node.inputs[at]
        if node not in self.keys or x not in self.rows:
            return False
        rows = self.rows[x]
        return rows >= 0 and place_of(axis_maps(node)[at][rows]) == self.keys[node]

    def fixed_axes(self, node: Node, at: int) -> tuple[int | None, int | None]:
        """The axes of an input that line up with a node's rows and keys, but are whole from the start."""
        x, uses = node.inputs[at], axis_maps(node)[at]
        own = self.streams[x].axes if x in self.streams else ()
        uses = tuple(
            None if axis in own or isinstance(use, Sliding) else use
            for axis, use in enumerate(uses)
        )
        return (
            axis_that_becomes(self.rows[node.output], x, uses),
            axis_that_becomes(self.keys.get(node), x, uses),
        )


def _queries(node: Node) -> int | None:
    if isinstance(node.layer, Attend):
        return len(node.shape) - 2
    return 0 if isinstance(node.layer, Attention) else None


def _is_its_own_key(node: Node) -> bool:
    """Whether an attention has a key for each of its queries."""
    if isinstance(node.layer, Attend):
        return node.layer.causal
    return "context" not in node.input_names


def _shifted(node: Node, stream: Stream, arrival: Arrival) -> Stream:
    x, axis, use = arrival
    assert isinstance(use, Sliding | Cut)
    gain = use.before - use.reach + 1 if isinstance(use, Sliding) else -use.start
    surplus = stream.surplus + node.shape[use.axis] - x.shape[axis]
    lead = min(stream.lead + gain, surplus)
    # Cutting off the end leaves fewer positions, but none of them has seen a later one.
    is_early = lead < surplus or (lead < 0 and (gain < 0 or stream.looks_ahead))
    is_first = gain < 0 <= stream.lead or not stream.looks_ahead
    culprit = node if is_first else stream.looks_ahead
    return Stream((), surplus, lead, culprit if is_early else None)


def _looking_ahead(node: Node) -> Leak:
    help = "give it p=causal" if node.kind == "Conv" else None
    return Leak(node, "reaches forward", help)


def _mixing(node: Node) -> tuple[str, str | None]:
    if not node.layer.is_built_in():
        help = "if it mixes only features, give its class is_per_position = True"
        return "is your own code", help
    if getattr(node.layer, "bidirectional", False):
        return "runs backwards too", "remove bidirectional=true"
    return "mixes or moves the positions", None
