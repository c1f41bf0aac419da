"""Vectors of floats for Numba. A value of one lives in registers, which its arrays cannot promise.

Memory is addressed by a tensor's `data_ptr()` and an offset in floats. Nothing checks
bounds, so callers must check shapes first.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
"""The channels that transforms and pools take at once: one cache line."""
PANEL = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
"""The width of a matrix product's six accumulators, which fill three quarters of the registers."""

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.llvm = ir.VectorType(_FLOAT, lanes)
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _pointer(builder: Any, address: Any, offset: Any, pointee: Any) -> Any:
    first = builder.inttoptr(address, _FLOAT.as_pointer())
    return builder.bitcast(builder.gep(first, [offset]), pointee.as_pointer())


def _spread(builder: Any, value: Any, vector: Vector) -> Any:
    one = builder.insert_element(vector.llvm(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(
        one, one, ir.VectorType(_INT, vector.llvm.count)(None)
    )


def _accessors(lanes: int) -> tuple[Any, Any, Any]:
    vector = Vector(lanes)

    @intrinsic
    def load(_: Any, address: Any, offset: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(
                _pointer(builder, args[0], args[1], vector.llvm), align=4
            )

        return vector(types.int64, types.int64), code

    @intrinsic
    def broadcast(_: Any, address: Any, offset: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _spread(
                builder,
                builder.load(_pointer(builder, args[0], args[1], _FLOAT)),
                vector,
            )

        return vector(types.int64, types.int64), code

    @intrinsic
    def fill(_: Any, value: Any) -> Any:
        return vector(types.float32), lambda context, builder, signature, args: _spread(
            builder, args[0], vector
        )

    return load, broadcast, fill


load, _, fill = _accessors(LANES)
load_panel, broadcast_panel, fill_panel = _accessors(PANEL)


@intrinsic
def store(_: Any, address: Any, offset: Any, value: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(builder, args[0], args[1], value.llvm), align=4)

    return types.void(types.int64, types.int64, value), code


@intrinsic
def prefetch(_: Any, address: Any, offset: Any) -> Any:
    """Start to bring a line into the second-level cache. Any address is harmless."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = _pointer(builder, args[0], args[1], ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [line.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(
            builder.module, kind, "llvm.prefetch.p0"
        )
        builder.call(function, [line, _INT(0), _INT(2), _INT(1)])

    return types.void(types.int64, types.int64), code


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """As in PyTorch, a NaN in either wins."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        keeps = builder.or_(
            builder.fcmp_ordered(">", *args),
            builder.fcmp_unordered("uno", args[0], args[0]),
        )
        return builder.select(keeps, *args)

    return first(first, second), code


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, vector.llvm])
        name = f"llvm.vector.reduce.fadd.v{vector.llvm.count}f32"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [_FLOAT(0), args[0]], fastmath=("reassoc",))

    return types.float32(vector), code


@intrinsic
def store_flag(_: Any, address: Any) -> Any:
    """Set the Boolean at an address."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = ir.IntType(8)
        builder.store(byte(1), builder.inttoptr(args[0], byte.as_pointer()))

    return types.void(types.int64), code


def _arithmetic(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = (
                args[0]
                if left == right
                else _spread(
                    builder, context.cast(builder, args[0], left, types.float32), right
                )
            )
            # `contract` lets a product and a sum become one fused instruction.
            return getattr(builder, instruction)(first, args[1], flags=("contract",))

        return right(left, right), code

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(operation)
    def for_vectors(left: Any, right: Any) -> Any:
        return implementation if isinstance(right, Vector) else None


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
