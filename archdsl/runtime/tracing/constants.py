"""Bring into the graph the tensors that no traced operation has made: weights, buffers and constants."""

from math import isfinite
from typing import Any

import torch
from torch import nn

from archdsl.graph import Value
from archdsl.layers.functions.elementwise import Operator, Where
from archdsl.layers.functions.indexing import Index, Range
from archdsl.layers.functions.sources import Arange, Buffer, ListTensor, Param
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import mistakes
from archdsl.runtime.tracing.recording import Recording, attribute_names
from archdsl.runtime.tracing.trace import lacking
from archdsl.runtime.tracing.views import Batch, View, axis_of

_LONGEST_LIST = 16
_LARGEST = 1e18


def introduced(r: Recording, tensor: torch.Tensor) -> View:
    if tensor.is_complex() or tensor.layout is not torch.strided or not tensor.numel():
        raise lacking("complex, sparse or empty tensor")
    if tensor in r.drawn:
        r.miss(mistakes.DRAWS, r.drawn[tensor])
    name, owner = r.state.get(storage_of(tensor), ("", None))
    if owner is None and (isinstance(tensor, nn.Parameter) or tensor.requires_grad):
        raise mistakes.unregistered(r, tensor)
    if owner is None or is_table(owner):
        return _written_out(r, tensor)
    if owner is not tensor:
        raise lacking("weight that shares its memory with another")
    return r.view(_stored(r, name, tensor), Batch())


def is_table(tensor: torch.Tensor) -> bool:
    """Whether a buffer is one that no training changes: a row of positions, or a causal mask."""
    if isinstance(tensor, nn.Parameter) or tensor.is_meta:
        return False
    values = tensor.squeeze()
    is_positions = not values.is_floating_point() and _as_range(values)
    return bool(is_positions or _as_triangle(values))


def _stored(r: Recording, name: str, tensor: torch.Tensor) -> Value:
    shape, start = tuple(tensor.shape), _uniform(tensor)
    if tensor.requires_grad:
        y = r.apply(Param, [], shape=shape, init=0)
    else:
        whole = not tensor.is_floating_point()
        start = int(start) if whole and start is not None else start
        y = r.apply(Buffer, [], shape=shape, init=start, integers=whole)
    assert y.producer is not None
    r.trace.stored[y.producer] = name, tensor
    return y


def _uniform(tensor: torch.Tensor) -> Any:
    """The one value that a tensor has throughout, if it has one."""
    if tensor.is_meta:
        return None
    values = tensor.detach().flatten()
    return number(values[0]) if (values == values[0]).all() else None


def limited(number: float) -> float:
    """A mask's lowest float becomes one that a spec can hold, and that hides as much."""
    return min(max(number, -_LARGEST), _LARGEST) if isfinite(number) else number


def number(value: torch.Tensor) -> Any:
    """A number with as few digits as give the same float32."""
    if not value.is_floating_point():
        return int(value)
    return limited(float(str(value.float().cpu().numpy())))


def _written_out(r: Recording, tensor: torch.Tensor) -> View:
    """Along some axes its values may only repeat, and those are left to broadcasting."""
    core, axes = tensor.detach(), list(map(axis_of, tensor.shape))
    for dim in range(0 if core.is_meta else core.dim()):
        if (core == (first := core.narrow(dim, 0, 1))).all():
            core = first
    source = tuple(axis for axis, size in zip(axes, core.shape) if size > 1)
    core = core.squeeze()
    if not source and not core.is_meta:
        if core.isnan():
            raise lacking("NaN")
        return View(number(core), (), tuple(axes))
    value = None if core.is_meta else _formula_for(r, core)
    if value is None:
        value = _stored(r, _attribute_name(r, tensor), core)
        r.learned.discard(value)
    return View(value, source, tuple(axes))


def _attribute_name(r: Recording, tensor: torch.Tensor) -> str:
    storage = storage_of(tensor)
    name = attribute_names([r.module]).get(storage) or r.attributes.get(storage)
    return (name or "table").strip("_").rpartition("_")[2]


def _formula_for(r: Recording, values: torch.Tensor) -> Value | None:
    if bounds := _as_range(values):
        return arange(r, *bounds)
    if triangle := _as_triangle(values):
        symbol, inside, outside = triangle
        places = arange(r, 0, len(values), 1)
        rows = r.apply(Index, [places], items=(Range(), None))
        columns = r.apply(Index, [places], items=(None, Range()))
        mask = r.apply(Operator, [rows, columns], symbol=symbol)
        if (inside, outside) == (1, 0):
            return mask
        return r.apply(Where, [mask], left=inside, right=outside)
    if base := _as_rates(values):
        steps = arange(r, 0, len(values), 1)
        power = r.apply(Operator, [steps], symbol="/", right=-len(values))
        return r.apply(Operator, [power], symbol="^", left=base)
    if values.numel() <= _LONGEST_LIST and values.isfinite().all():
        return r.apply(ListTensor, [], values=_as_list(values))
    return None


def arange(r: Recording, start: Any, stop: Any, step: Any) -> Value:
    if type(start) is type(step) is int and (start, step) == (0, 1):
        return r.apply(Arange, [], start=stop)
    return r.apply(Arange, [], start=start, stop=stop, step=step)


def _as_list(values: torch.Tensor) -> Any:
    return tuple(map(_as_list, values)) if values.dim() else number(values)


def _as_range(values: torch.Tensor) -> tuple[int, int, int] | None:
    if values.dim() != 1 or len(values) < 3 or values.dtype is torch.bool:
        return None
    if not values.isfinite().all() or values.abs().max() > 2**24:
        return None
    start, step = int(values[0]), int(values[1] - values[0])
    places = start + step * torch.arange(len(values), device=values.device)
    is_range = step and (values == places).all()
    return (start, start + step * len(values), step) if is_range else None


def _as_triangle(values: torch.Tensor) -> tuple[str, Any, Any] | None:
    """How a row compares with a column where a square has its one value, that value, and its other."""
    if values.dim() != 2 or not 2 < len(values) == values.size(1):
        return None
    below, above = values[-1, 0], values[0, -1]
    lower = torch.ones_like(values, dtype=torch.bool).tril(-int(values[0, 0] != below))
    if below == above or not torch.equal(values, torch.where(lower, below, above)):
        return None
    has_diagonal = values[0, 0] == below
    if above == 1:
        return "<" if has_diagonal else "<=", number(above), number(below)
    return ">=" if has_diagonal else ">", number(below), number(above)


def _as_rates(values: torch.Tensor) -> float | None:
    """The base of the falling rates `base^(-i/n)` that sinusoids and rotary encodings have."""
    if values.dim() != 1 or len(values) < 2 or values[0] != 1 or not 0 < values[-1] < 1:
        return None
    count = len(values)
    base = float(f"{float(values[-1]) ** (-count / (count - 1)):.4g}")
    rates = base ** -(torch.arange(count, device=values.device) / count)
    fits = isfinite(base) and torch.allclose(rates, values.float(), rtol=2e-6, atol=0)
    return base if fits else None
