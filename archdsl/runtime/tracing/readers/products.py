"""Readers of matrix products, Einstein sums and attention."""

from string import ascii_letters
from typing import Any

import torch

from archdsl.layers import Layout
from archdsl.layers.functions.products import Einsum, MatMul
from archdsl.layers.functions.sequences import Attend
from archdsl.runtime.tracing import mistakes
from archdsl.runtime.tracing.operands import Broadcast, view_of
from archdsl.runtime.tracing.readers.table import dropout_rate, listed_sizes, reads
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.views import Batch, View


@reads("matmul mm bmm mv dot vdot")
def _matmul(r: Recording, input: Any, other: Any = None, **named: Any) -> View:
    (other,) = [other] if other is not None else named.values()
    left, right = view_of(r, input), view_of(r, other)
    if (
        other.dim() <= 2
        and right.batch.dim is None
        and left.batch.dim != input.dim() - 1
    ):
        operands = [r.settled(each, Layout.PLAIN) for each in (left, right)]
        r.name(operands[0], input)
        return r.view(r.apply(MatMul, operands), left.batch)
    in_matrix = any(
        view.batch.dim is not None and view.batch.dim >= len(view.axes) - 2
        for view in (left, right)
    )
    if in_matrix or min(input.dim(), other.dim()) < 2:
        rows, columns = "i" * (input.dim() > 1), "k" * (other.dim() > 1)
        return _einsum(r, f"...{rows}j,...j{columns}->...{rows}{columns}", input, other)
    given = Broadcast(r, [input, other], kept=2)
    return given.result(r.apply(MatMul, given.tensors))


@reads("rmatmul")
def _reflected(r: Recording, input: Any, other: Any) -> View:
    return _matmul(r, other, input)


def _letters(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """A letter for each dimension of each operand, and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    sides = left.split(",")
    spares = [rank - len(side.replace("...", "")) for side, rank in zip(sides, ranks)]
    free = "".join(each for each in ascii_letters if each not in equation)[
        : max(spares)
    ]
    if not arrow:
        result = "..." + "".join(
            sorted(c for c in left if left.count(c) == 1 and c.isalpha())
        )
    sides = [
        side.replace("...", free[len(free) - n :]) for side, n in zip(sides, spares)
    ]
    return sides, result.replace("...", free)


@reads("einsum")
def _einsum(r: Recording, equation: str, *given: Any) -> View:
    tensors = listed_sizes(given)
    views = [view_of(r, each) for each in tensors]
    sides, result = _letters(equation, [each.dim() for each in tensors])
    batches = [
        (side[v.batch.dim], v.batch)
        for side, v in zip(sides, views)
        if v.batch.dim is not None
    ]
    letter, batch = batches[0] if batches else ("", Batch())
    if any(other != letter and {other, letter} <= set(result) for other, _ in batches):
        raise mistakes.PAIRS
    if letter not in result or any(other != letter for other, _ in batches):
        raise mistakes.across_batch(r, views)
    dropped = "" if batch.is_folded else letter
    values = []
    for side, view, tensor in zip(sides, views, tensors):
        if letter and letter in side and view.batch.dim is None:
            at = side.index(letter)
            if not view.repeats_along(view.axes[at]):
                raise mistakes.across_batch(r, views)
            view = view.with_axes(
                [*view.axes[:at], *[()] * batch.is_folded, *view.axes[at + 1 :]]
            )
        values.append(r.settled(view))
        r.name(values[-1], tensor)
    *inputs, output = (
        " ".join(c for c in side if c != dropped) for side in (*sides, result)
    )
    y = r.apply(Einsum, values, pattern=f"{', '.join(inputs)} → {output}")
    return r.view(y, batch._replace(dim=result.index(letter)) if letter else batch)


@reads("scaled_dot_product_attention")
def _attend(
    r: Recording,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View:
    tensors = [query, key, value]
    if attn_mask is not None and view_of(r, attn_mask).base != (
        attn_mask.dtype is torch.bool
    ):
        tensors.append(attn_mask)
    given = Broadcast(r, tensors, kept=2)
    if given.batch.dim is not None and given.batch.dim >= query.dim() - 2:
        raise mistakes.along_batch(r, given.batch.dim, query.dim())
    q, k, v, *masks = given.tensors
    role = "mask" if masks and attn_mask.dtype is torch.bool else "bias"
    is_usual = scale is None or abs(scale * query.size(-1) ** 0.5 - 1) < 1e-7
    y = r.apply(
        Attend,
        [q, k, v],
        dict(zip([role], masks)),
        causal=bool(is_causal),
        scale=None if is_usual else scale,
        dropout=dropout_rate(r, dropout_p, True) if dropout_p else 0,
    )
    return given.result(y)
