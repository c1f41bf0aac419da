"""Readers of the functions that make a tensor from sizes."""

from math import ceil
from typing import Any

import torch

from archdsl.layers.functions.elementwise import Operator
from archdsl.runtime.tracing.constants import arange, limited
from archdsl.runtime.tracing.operands import view_of
from archdsl.runtime.tracing.readers.moves import axis_for, moved
from archdsl.runtime.tracing.readers.table import listed_sizes, reads
from archdsl.runtime.tracing.recording import Recording
from archdsl.runtime.tracing.sizes import follows_batch
from archdsl.runtime.tracing.trace import Unreadable
from archdsl.runtime.tracing.views import Batch, View

SAMPLE_NUMBERS = "arange over the batch"


def _filled(r: Recording, shape: Any, value: Any, dtype: Any) -> View:
    if torch.is_tensor(value):
        value = view_of(r, value).base
    if not isinstance(value, int | float):
        raise TypeError(value)
    is_whole = dtype is not None and not dtype.is_floating_point
    number = (
        int(value)
        if type(value) is bool or (is_whole and type(value) is float)
        else value
    )
    number = limited(number) if type(number) is float else number
    return moved(r, View(number, (), tuple(axis_for(r, size) for size in shape)))


@reads("zeros empty", 0.0)
@reads("ones", 1.0)
def _constant(
    value: float, r: Recording, *shape: Any, size: Any = (), **options: Any
) -> View:
    return _filled(r, listed_sizes(shape) or size, value, options.get("dtype"))


@reads("full")
def _full(r: Recording, size: Any, fill_value: Any, **options: Any) -> View:
    return _filled(r, size, fill_value, options.get("dtype"))


@reads("new_zeros new_empty", 0.0)
@reads("new_ones", 1.0)
def _new(value: float, r: Recording, like: Any, *shape: Any, **options: Any) -> View:
    options["dtype"] = options.get("dtype") or like.dtype
    return _constant(value, r, *shape, **options)


@reads("new_full")
def _new_full(
    r: Recording, like: Any, size: Any, fill_value: Any, **options: Any
) -> View:
    return _filled(r, size, fill_value, options.get("dtype") or like.dtype)


@reads("zeros_like empty_like zero", 0.0)
@reads("ones_like", 1.0)
def _like(value: float, r: Recording, input: Any, **options: Any) -> View:
    return _full_like(r, input, value, **options)


@reads("full_like fill")
def _full_like(r: Recording, input: Any, fill_value: Any, **options: Any) -> View:
    filled = _filled(r, (), fill_value, options.get("dtype") or input.dtype)
    return filled.with_axes(view_of(r, input).axes)


@reads("tensor as_tensor scalar_tensor")
def _tensor(r: Recording, data: Any, **options: Any) -> View:
    if torch.is_tensor(data):
        return view_of(r, data)
    if isinstance(data, list | tuple):
        (only,) = data
        return _filled(r, (1,), only, options.get("dtype"))
    return _filled(r, (), data, options.get("dtype"))


@reads("arange")
def _arange(r: Recording, *given: Any, **named: Any) -> View:
    names = (
        ("end",) if len(given) == 1 and "end" not in named else ("start", "end", "step")
    )
    given_as = {"start": 0, "step": 1} | dict(zip(names, given)) | named
    start, stop, step = (given_as[name] for name in ("start", "end", "step"))
    if follows_batch(stop) and (start, stop, step) == (0, r.batch, 1):
        why = Unreadable(
            "the language has no numbers of samples, except as the first index in x[arange(batch), …]"
        )
        samples = View(r.trace.graph.inputs[0], (), (r.batch_axis(),))
        return r.opaque(SAMPLE_NUMBERS, [samples], torch.arange(r.batch), why)
    bounds = [
        int(n) if type(n) is float and n.is_integer() else n
        for n in (start, stop, step)
    ]
    if all(isinstance(n, int) for n in bounds):
        return r.view(arange(r, *bounds), Batch())
    steps = arange(r, 0, ceil((stop - start) / step), 1)
    scaled = steps if step == 1 else r.apply(Operator, [steps], symbol="*", right=step)
    return r.view(r.apply(Operator, [scaled], symbol="+", right=start), Batch())
