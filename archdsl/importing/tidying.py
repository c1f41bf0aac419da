"""Rewrite recorded operations into the layers that a person would have written."""

from collections import Counter

from torch import nn

from archdsl.importing.trace import DROPOUTS, Op, Value


def tidied(ops: list[Op], outputs: dict[str, Value]) -> list[Op]:
    """The operations that the outputs need, in order."""
    _nest_growing_concatenations(ops)
    outputs.update({name: _past_idle_padding(value) for name, value in outputs.items()})
    for op in ops:
        op.inputs = [_past_idle_padding(value) for value in op.inputs]
    ops = _needed(ops, outputs)
    uses = Counter([*(value for op in ops for value in op.operands), *outputs.values()])

    def before(op: Op | None, *kinds: str) -> Op | None:
        """The operation that feeds only this one."""
        source = op.inputs[0].op if op and uses[op.inputs[0]] == 1 else None
        return source if source and source.kind in kinds else None

    for op in ops:
        op.inputs = [_past_idle_dropout(value) for value in op.inputs]
        if (
            op.kind == "Flatten"
            and (pool := before(op, "AdaptiveAP", "AdaptiveMP"))
            and pool.arguments["size"] == 1
        ):
            op.kind, op.inputs = f"G{pool.kind[-2:]}", pool.inputs
            op.frames = tuple(frame for frame in op.frames if frame in pool.frames)
        elif (
            op.kind == "ChannelsFirst"
            and (norm := before(op, "LN", "RMSNorm"))
            and (move := before(norm, "ChannelsLast"))
        ):
            op.kind, op.arguments, op.weights, op.seen = (
                norm.kind,
                norm.arguments,
                norm.weights,
                norm.seen,
            )
            op.inputs, op.frames = move.inputs, norm.frames
    return _needed(ops, outputs)


def _past_idle_padding(value: Value) -> Value:
    while (op := value.op) and op.kind == "Pad" and op.arguments["n"] == 0:
        value = op.inputs[0]
    return value


def _past_idle_dropout(value: Value) -> Value:
    """Dropout of 0 matters only where it holds a place in a Sequential."""
    op = value.op
    if op is None or op.kind not in DROPOUTS or op.arguments["p"]:
        return value
    holds_place = len(op.frames) > 1 and isinstance(op.frames[-2].module, nn.Sequential)
    return value if holds_place or op.kind == "DropPath" else op.inputs[0]


def _nest_growing_concatenations(ops: list[Op]) -> None:
    """cat(a, b, c) after cat(a, b) extends that one, as in DenseNet."""
    earlier: dict[tuple[object, ...], Value] = {}
    for op in ops:
        if op.kind == "Concat":
            key = op.arguments["axis"], *op.inputs
            if key[:-1] in earlier:
                op.inputs = [earlier[key[:-1]], op.inputs[-1]]
            earlier[key] = op.output


def _needed(ops: list[Op], outputs: dict[str, Value]) -> list[Op]:
    needed = set(outputs.values())
    for op in reversed(ops):
        if op.output in needed:
            needed.update(op.inputs)
    return [op for op in ops if op.output in needed]
