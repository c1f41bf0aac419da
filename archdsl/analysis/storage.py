"""Which of a graph's values have memory of their own, and how much."""

from math import prod

from archdsl.graph import Graph, Node, Value
from archdsl.layers import DType, Tensor
from archdsl.layers.functions.conversions import Conversion, Expand
from archdsl.layers.functions.patterns import parse_pattern
from archdsl.layers.functions.rearranging import Rearrange
from archdsl.layers.functions.sources import Stored

_BYTES = {DType.INTEGER: 8, DType.BOOLEAN: 1, DType.FLOAT32: 4}


def bytes_of(x: Tensor, float_bytes: int = 4) -> int:
    """The size of one tensor of this shape."""
    return prod(x.shape) * _BYTES.get(x.dtype, float_bytes)


class Storage:
    """Sizes are in bytes, for a whole batch."""

    def __init__(self, graph: Graph, batch: int, float_bytes: int) -> None:
        self.batch, self.float_bytes = batch, float_bytes
        self.owners: dict[Value, Value] = {source: source for source in graph.inputs}
        """For a view, the value whose memory it shares."""
        self.learning: set[Value] = set()
        """The values that have a gradient in training."""
        for node in graph:
            y = node.output
            self.owners[y] = self.owners[node.inputs[0]] if _is_view(node) else y
            learns = node.weights or not self.learning.isdisjoint(operands(node))
            if learns and y.tensor.dtype.is_float:
                self.learning.add(y)

    def samples(self, x: Tensor) -> int:
        """How many tensors of this shape a batch holds."""
        return self.batch * x.copies if x.is_batched else 1

    def size(self, value: Value) -> int:
        """A `Param` or `Buffer` has none here, since it counts among the weights."""
        if value.producer and isinstance(value.producer.layer, Stored):
            return 0
        x = value.tensor
        return self.samples(x) * bytes_of(x, self.float_bytes)

    def floats(self, node: Node, count: int) -> int:
        """The size of what a layer's rule counts for one sample."""
        return self.float_bytes * count * self.samples(node.tensor)


def operands(node: Node) -> list[Value]:
    """The inputs whose values it reads. A conversion takes only a size or a dtype from the others."""
    return node.inputs[:1] if isinstance(node.layer, Conversion) else node.inputs


def _is_view(node: Node) -> bool:
    if isinstance(node.layer, Expand):
        return not node.x.is_batched
    if not isinstance(node.layer, Rearrange):
        return node.layer.is_view
    # Axes are joined without a copy only if they were neighbours in that order.
    (before,), after = parse_pattern(node.layer.pattern)
    old = [axis for group in before for axis in group]
    return all(
        tuple(group) in (tuple(old[at : at + len(group)]) for at in range(len(old)))
        for group in after
        if group[1:]
    )
