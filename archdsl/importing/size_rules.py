"""Where an operation's arguments change with the input's size, find the layer that means them all."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from archdsl.importing.comparing import Pairs, op_text
from archdsl.importing.trace import Op, Value, refusal
from archdsl.layers import Tensor
from archdsl.layers.arguments import per_axis
from archdsl.layers.lowering import compact
from archdsl.layers.rearrange import WILDCARD


class Rewrite(NamedTuple):
    """What an operation should be, to suit every run."""

    op: Op
    kind: str
    arguments: dict[str, Any]
    like: Value | None = None


def rewrites_for(ops: list[Op], runs: list[Pairs]) -> list[Rewrite]:
    """`runs` pair these operations' values with those at other sizes."""
    needed = [op for op in ops if op.output in runs[0]]
    changed = {
        op: other
        for op in needed
        for other in _versions(op, runs)
        if other.arguments != op.arguments
    }
    # A line that computes a size does so in each of its uses, also where the runs happen to agree.
    computing = {(op.kind, op.place) for op in changed}
    rewrites = []
    for op in needed:
        if (op.kind, op.place) in computing:
            found = _RULES[op.kind](op, runs) if op.kind in _RULES else []
            if op in changed and not found:
                raise refusal(
                    f"this is {op_text(changed[op])} instead of {op_text(op)}",
                    op.place,
                    "Make this number a constant, or resize by a scale or to the size of an earlier tensor.",
                )
            rewrites += found
    return rewrites


def _versions(op: Op, runs: list[Pairs]) -> list[Op]:
    """The operation as it was in each run."""
    return [op, *filter(None, (run[op.output].op for run in runs))]


def _users(value: Value, among: Iterable[Value]) -> list[Op]:
    return [each.op for each in among if each.op and value in each.op.inputs]


def _up(op: Op, runs: list[Pairs]) -> list[Rewrite]:
    options = {name: value for name, value in op.arguments.items() if name != "scale"}
    size, *others = {each.output.tensor.spatial for each in _versions(op, runs)}
    if not others:
        return [Rewrite(op, "Up", {"size": compact(size), **options})]
    like = _sized_like(op, runs)
    return [Rewrite(op, "Up", options, like)] if like else []


def _crop(op: Op, runs: list[Pairs]) -> list[Rewrite]:
    lost, *others = {
        tuple(
            old - new
            for old, new in zip(
                each.inputs[0].tensor.spatial, each.output.tensor.spatial
            )
        )
        for each in _versions(op, runs)
    }
    if not others and not any(cells % 2 for cells in lost):
        return [
            Rewrite(
                op, "Crop", {"margin": compact(tuple(cells // 2 for cells in lost))}
            )
        ]
    like = _sized_like(op, runs)
    return [Rewrite(op, "Crop", {}, like)] if like else []


def _sized_like(op: Op, runs: list[Pairs]) -> Value | None:
    """A map on the way to `op` that has the size of its output in every run."""
    ancestors, pending = dict[Value, None](), list(op.inputs)
    while pending:
        if (value := pending.pop()) not in ancestors:
            ancestors[value] = None
            pending += value.op.inputs if value.op else ()

    def sizes(value: Value) -> object:
        return value.tensor.is_map, [
            each.tensor.spatial for each in (value, *(run[value] for run in runs))
        ]

    def nearness(value: Value) -> tuple[int, int]:
        """Near `op` and between modules is best: a module that a label crosses loses its names."""
        users = _users(value, (*ancestors, *runs[0]))
        depth = min(_shared_depth(user, value.op) for user in users) if value.op else 0
        return max(_shared_depth(user, op) for user in users), -depth

    matches = [
        value
        for value in ancestors
        # Padding may be merged into the convolution after it.
        if value in runs[0]
        and sizes(value) == sizes(op.output)
        and not (value.op and value.op.kind == "Pad")
    ]
    return max(matches, key=nearness, default=None)


def _shared_depth(first: Op, second: Op) -> int:
    return sum(a is b for a, b in zip(first.frames, second.frames))


def _whole_map_pool(op: Op, runs: list[Pairs]) -> list[Rewrite]:
    def covers(pool: Op) -> bool:
        x = pool.inputs[0].tensor
        return (
            pool.arguments["p"] == 0
            and per_axis(pool.arguments["k"], x.rank) == x.spatial
        )

    return (
        [Rewrite(op, f"Adaptive{op.kind}", {"size": 1})]
        if all(map(covers, _versions(op, runs)))
        else []
    )


def _select(op: Op, runs: list[Pairs]) -> list[Rewrite]:
    def spellings(select: Op) -> set[int]:
        length = select.inputs[0].tensor.positions
        index = select.arguments["i"] % length
        return {index, index - length}

    common = set.intersection(*map(spellings, _versions(op, runs)))
    return [Rewrite(op, "Select", {"i": max(common)})] if common else []


def _reshape(op: Op, runs: list[Pairs]) -> list[Rewrite]:
    shapes = [each.output.tensor.shape for each in _versions(op, runs)]
    shape = tuple(
        sizes[0] if len(set(sizes)) == 1 else WILDCARD for sizes in zip(*shapes)
    )
    if len(set(map(len, shapes))) > 1 or shape.count(WILDCARD) != 1:
        return []
    return [Rewrite(op, "Reshape", {"shape": Tensor(shape, op.output.tensor.layout)})]


def _same_padding(op: Op, runs: list[Pairs]) -> list[Rewrite]:
    """Padding that is computed for the convolution after it, as TensorFlow does."""
    users = _users(op.output, runs[0])
    if [(user.kind, user.arguments.get("p")) for user in users] != [("Conv", 0)]:
        return []
    (conv,) = users

    def is_same(pad: Op) -> bool:
        x = pad.inputs[0].tensor
        window = (per_axis(conv.arguments[name], x.rank) for name in "ksd")
        totals = (
            max((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in zip(x.spatial, *window)
        )
        sides = [per_axis(cells, 2) for cells in per_axis(pad.arguments["n"], x.rank)]
        return pad.arguments["mode"] == "zeros" and sides == [
            (total // 2, total - total // 2) for total in totals
        ]

    if not all(map(is_same, _versions(op, runs))):
        return []
    return [
        Rewrite(op, "Pad", {"n": 0}),
        Rewrite(conv, "Conv", conv.arguments | {"p": "same"}),
    ]


_RULES: dict[str, Callable[[Op, list[Pairs]], list[Rewrite]]] = {
    "Up": _up,
    "Crop": _crop,
    "AP": _whole_map_pool,
    "MP": _whole_map_pool,
    "Select": _select,
    "Reshape": _reshape,
    "Pad": _same_padding,
}
