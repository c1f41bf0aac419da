"""Concatenation and arithmetic, between tensors or with constants and parameters."""

from typing import Any

import torch

from archdsl.importing.readers.table import READERS, Context, Reader, reads
from archdsl.importing.trace import Lacking, Op, Value
from archdsl.layers import Layout
from archdsl.layers.lowering import compact
from archdsl.layers.tensor import AXIS_NAMES


@reads("cat concat concatenate")
def _cat(c: Context, tensors: Any, dim: int = 0, axis: int | None = None) -> Op | Value:
    dim = (dim if axis is None else axis) % tensors[-1].dim()
    if (
        len(tensors) == 2
        and c.is_learned(tensors[0])
        and dim == 1
        and tensors[0].size(1) == 1
    ):
        return Op(
            "ClassToken",
            {},
            [c.value(tensors[1], Layout.LAST)],
            {"weight": tensors[0][0]},
        )
    branches = [c.value(tensor) for tensor in tensors]
    x = branches[0].tensor
    if len(branches) == 1:
        return branches[0]
    if dim == 0:
        raise Lacking("concatenation along the batch")
    along = (
        "features"
        if dim == x.feature_axis % tensors[0].dim()
        else AXIS_NAMES[x.rank][dim - 1 - x.is_map]
    )
    return Op("Concat", {"axis": along}, branches)


def _per_feature(x: Value, constant: Any) -> Any:
    """A number, or a tuple of one for each feature."""
    if not isinstance(constant, torch.Tensor):
        return constant
    leading = constant.reshape(
        (1,) * (len(x.tensor.shape) + 1 - constant.dim()) + constant.shape
    )
    if constant.numel() not in (1, leading.size(x.tensor.feature_axis)):
        raise Lacking("arithmetic with a constant that varies over positions")
    values = [float(f"{value:.7g}") for value in constant.flatten().tolist()]
    return compact(tuple(values))


def _arithmetic(symbol: str, reflected: bool = False) -> Reader:
    def read(c: Context, input: Any, other: Any) -> Op:
        left, right = (other, input) if reflected else (input, other)
        if c.is_traced(left) and c.is_traced(right):
            return _merge(symbol, c.value(left), c.value(right))
        traced_first = c.is_traced(left)
        x, constant = (c.value(left), right) if traced_first else (c.value(right), left)
        if c.is_learned(constant):
            return _learned(symbol, x, constant)
        if isinstance(constant, torch.Tensor) and constant.requires_grad:
            c.refuse(
                "this value is computed from a parameter, and a spec would hold it as a constant",
                "Use the parameter as it is, or make the value a buffer.",
            )
        if symbol == "/" and not traced_first:
            raise Lacking("division by a tensor")
        constant = (
            1 / constant
            if symbol == "/"
            else -constant
            if symbol == "-" and traced_first
            else constant
        )
        number = _per_feature(x, constant)
        factor = 1 if traced_first or symbol != "-" else -1
        return Op(
            "Affine",
            {"mul": number, "add": 0}
            if symbol in "*/"
            else {"mul": factor, "add": number},
            [x],
        )

    return read


def _merge(symbol: str, left: Value, right: Value) -> Op:
    if symbol == "/":
        raise Lacking("division by a tensor")
    broadcasts = any(
        1 in pair and pair[0] != pair[1]
        for pair in zip(left.tensor.shape, right.tensor.shape)
    )
    kind = {"+": "Add", "-": "Sub", "*": "Mul"}[symbol]
    return Op(kind, {} if symbol == "*" else {"broadcast": broadcasts}, [left, right])


def _learned(symbol: str, x: Value, weight: torch.Tensor) -> Op:
    is_expanded = any(
        step == 0 and n > 1 for step, n in zip(weight.stride(), weight.shape)
    )
    if symbol == "*" and weight.numel() == x.tensor.features and not is_expanded:
        return Op("Scale", {"value": 1}, [x], {"weight": weight.reshape(-1)})
    if (
        symbol == "+"
        and x.tensor.layout is Layout.LAST
        and weight.shape[-2:] == x.tensor.shape
    ):
        return Op("PosEmbed", {}, [x], {"weight": weight.reshape(x.tensor.shape)})
    raise Lacking(
        "arithmetic with a parameter, except a factor for each feature or a position embedding"
    )


for _symbol, _name in {"+": "add", "-": "sub", "*": "mul", "/": "truediv"}.items():
    READERS |= dict.fromkeys([_name, f"i{_name}"], _arithmetic(_symbol))
    READERS[f"r{_name}"] = _arithmetic(_symbol, reflected=True)
READERS |= {"div": READERS["truediv"], "rdiv": READERS["rtruediv"]}
