"""Vectors of floats for Numba. A value of one lives in registers, which its arrays cannot promise.

Memory is addressed by a tensor's `data_ptr()` and an offset in floats. Nothing checks
bounds, so callers must check shapes first.
"""

import math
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
WIDE = 32
"""The width of the paired product's eight accumulators, which leave room for its sums."""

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


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    one = builder.insert_element(empty, value, _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, lanes)(None))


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
                lanes,
            )

        return vector(types.int64, types.int64), code

    @intrinsic
    def fill(_: Any, value: Any) -> Any:
        return vector(types.float32), lambda context, builder, signature, args: _spread(
            builder, args[0], lanes
        )

    return load, broadcast, fill


load, _, fill = _accessors(LANES)
load_panel, broadcast_panel, fill_panel = _accessors(PANEL)
load_wide, broadcast_wide, fill_wide = _accessors(WIDE)


@intrinsic
def load_halves(_: Any, address: Any, offset: Any) -> Any:
    """`LANES` floats of which memory has only the upper halves. The offset counts halves."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = ir.VectorType(ir.IntType(16), LANES)
        start = builder.add(args[0], builder.add(args[1], args[1]))
        given = builder.load(builder.inttoptr(start, halves.as_pointer()), align=2)
        wide = builder.zext(given, ir.VectorType(_INT, LANES))
        bits = builder.shl(wide, _spread(builder, _INT(16), LANES))
        return builder.bitcast(bits, signature.return_type.llvm)

    return Vector(LANES)(types.int64, types.int64), code


@intrinsic
def store(_: Any, address: Any, offset: Any, value: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(builder, args[0], args[1], value.llvm), align=4)

    return types.void(types.int64, types.int64, value), code


def _masked(builder: Any, verb: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    lanes = arguments[-1].type.count
    name = f"llvm.masked.{verb}.v{lanes}f32.p0"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments)


def _first_lanes(builder: Any, count: Any, vector: Vector) -> Any:
    lanes = ir.VectorType(_INT, vector.llvm.count)
    bound = _spread(builder, builder.trunc(count, _INT), lanes.count)
    return builder.icmp_signed("<", lanes(list(map(_INT, range(lanes.count)))), bound)


@intrinsic
def load_first(_: Any, address: Any, offset: Any, count: Any, rest: Any) -> Any:
    """Reads no more than `count` floats. The other lanes are those of `rest`."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(builder, args[0], args[1], rest.llvm)
        mask = _first_lanes(builder, args[2], rest)
        return _masked(builder, "load", rest.llvm, pointer, _INT(4), mask, args[3])

    return rest(types.int64, types.int64, types.int64, rest), code


@intrinsic
def store_first(_: Any, address: Any, offset: Any, count: Any, value: Any) -> Any:
    """Writes no more than `count` floats."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointer(builder, args[0], args[1], value.llvm)
        mask = _first_lanes(builder, args[2], value)
        _masked(builder, "store", ir.VoidType(), args[3], pointer, _INT(4), mask)

    return types.void(types.int64, types.int64, types.int64, value), code


def _prefetcher(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, address: Any, offset: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
            line = _pointer(builder, args[0], args[1], ir.IntType(8))
            kind = ir.FunctionType(ir.VoidType(), [line.type, _INT, _INT, _INT])
            function = cgutils.get_or_insert_function(
                builder.module, kind, "llvm.prefetch.p0"
            )
            builder.call(function, [line, _INT(0), _INT(locality), _INT(1)])

        return types.void(types.int64, types.int64), code

    return prefetch


# They start to bring a line into the second-level cache, or the first. Any address is harmless.
prefetch, prefetch_near = _prefetcher(2), _prefetcher(3)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """The larger value in each lane. As in PyTorch, a NaN in either wins."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        keeps = builder.or_(
            builder.fcmp_ordered(">", *args),
            builder.fcmp_unordered("uno", args[0], args[0]),
        )
        return builder.select(keeps, *args)

    return first(first, second), code


def _clamped(builder: Any, x: Any, low: Any, high: Any) -> Any:
    for comparison, bound in (("<", low), (">", high)):
        bounds = _spread(builder, bound, x.type.count)
        x = builder.select(builder.fcmp_ordered(comparison, x, bounds), bounds, x)
    return x


@intrinsic
def clamp(_: Any, vector: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _clamped(builder, *args)

    return vector(vector, types.float32, types.float32), code


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """e to each lane's power, within 3e-7 of its size. It is exactly 0 below -88, and stops growing at 88."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = vector.llvm.count

        def number(value: float) -> Any:
            return _spread(builder, _FLOAT(value), lanes)

        def fused(a: Any, b: Any, c: Any) -> Any:
            product = builder.fmul(a, b, flags=("contract",))
            return builder.fadd(product, c, flags=("contract",))

        # x = n·ln 2 + r. Adding this rounds n, and leaves the exponent of 2ⁿ in the last bits.
        rounder = number(1.5 * 2**23 + 127)
        x = _clamped(builder, args[0], _FLOAT(-88), _FLOAT(88))
        biased = fused(x, number(1 / math.log(2)), rounder)
        for part in (0.6875, math.log(2) - 0.6875):
            x = fused(builder.fsub(rounder, biased), number(part), x)
        series = number(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = fused(series, x, number(1 / math.factorial(power)))
        bits = builder.bitcast(biased, ir.VectorType(_INT, lanes))
        exponent = builder.shl(bits, _spread(builder, _INT(23), lanes))
        return builder.fmul(series, builder.bitcast(exponent, vector.llvm))

    return vector(vector), code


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


@intrinsic
def take_ticket(_: Any, address: Any) -> Any:
    """Add 1 to a 32-bit count that threads share, and return what it was."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count = builder.inttoptr(args[0], _INT.as_pointer())
        return builder.atomic_rmw("add", count, _INT(1), "monotonic")

    return types.int32(types.int64), code


@intrinsic
def number_at(_: Any, address: Any, offset: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(builder, args[0], args[1], _FLOAT))

    return types.float32(types.int64, types.int64), code


@intrinsic
def store_number(_: Any, address: Any, offset: Any, value: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(builder, args[0], args[1], _FLOAT))

    return types.void(types.int64, types.int64, types.float32), code


def _arithmetic(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = args[0]
            if left != right:
                number = context.cast(builder, first, left, types.float32)
                first = _spread(builder, number, right.llvm.count)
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
_arithmetic(operator.truediv, "fdiv")
