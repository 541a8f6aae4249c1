"""A register of floats at a time, for Numba. LLVM maps the vectors onto whatever instructions the CPU has.

Numba's own vectoriser gives up on a loop that writes to rows which might overlap.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

#: Vectors wider than the registers spill onto the stack.
LANES = 16 if "+avx512f" in codegen.get_host_cpu_features() else 8

#: The functions that end in `_each` work on this many vectors at once.
EACH = 8

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDICES = ir.VectorType(ir.IntType(32), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="lanes")


_lanes = _Lanes()
_each = types.UniTuple(_lanes, EACH)


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, declared: Any) -> None:
        super().__init__(manager, declared, _VECTOR)


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any, further: int = 0) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(
        builder.gep(builder.gep(data, [arguments[1]]), [ir.IntType(32)(further)]), _VECTOR.as_pointer()
    )


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INDICES(None))


def _fused(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    """The lanes from flat position `at` of a contiguous float32 array."""
    return _lanes(array, types.int64), lambda *call: call[1].load(_pointer(*call), align=4, typ=_VECTOR)


@intrinsic
def store(typing: Any, array: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, _lanes), generate


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(_pointer(context, builder, signature, arguments), cgutils.voidptr_t)
        builder.call(function, [address, word(1), word(3), word(1)])  # For writing, into the nearest cache.

    return types.void(array, types.int64), generate


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return _lanes(types.float32), lambda context, builder, signature, arguments: _spread(builder, *arguments)


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`."""
    return _lanes(_lanes, _lanes, _lanes), lambda context, builder, signature, arguments: _fused(builder, *arguments)


@intrinsic
def load_each(typing: Any, array: Any, at: Any) -> Any:
    """The vectors that lie one after another from flat position `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = (_pointer(context, builder, signature, arguments, k * LANES) for k in range(EACH))
        return context.make_tuple(builder, _each, [builder.load(place, align=4, typ=_VECTOR) for place in places])

    return _each(array, types.int64), generate


@intrinsic
def store_each(typing: Any, array: Any, at: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for k, value in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            builder.store(value, _pointer(context, builder, signature, arguments, k * LANES), align=4)

    return types.void(array, types.int64, _each), generate


@intrinsic
def splat_each(typing: Any, array: Any, at: Any) -> Any:
    """A vector for each of the numbers from flat position `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])
        numbers = (builder.load(builder.gep(first, [ir.IntType(32)(k)])) for k in range(EACH))
        return context.make_tuple(builder, _each, [_spread(builder, number) for number in numbers])

    return _each(array, types.int64), generate


@intrinsic
def fma_each(typing: Any, lefts: Any, right: Any, addends: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        both = zip(*(cgutils.unpack_tuple(builder, each) for each in arguments[::2]), strict=True)
        return context.make_tuple(builder, _each, [_fused(builder, left, arguments[1], to) for left, to in both])

    return _each(_each, _lanes, _each), generate


@intrinsic
def dot_each(typing: Any, lefts: Any, rights: Any, addend: Any) -> Any:
    """`addend` plus every `left * right`, in two chains that run side by side."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, *rest = zip(*(cgutils.unpack_tuple(builder, each) for each in arguments[:2]), strict=True)
        one, other = arguments[2], builder.fmul(*first)
        for left, right in rest:
            one, other = other, _fused(builder, left, right, one)
        return builder.fadd(one, other)

    return _lanes(_each, _each, _lanes), generate


@intrinsic
def total_each(typing: Any, array: Any, at: Any, values: Any) -> Any:
    """Write the sum of each vector's lanes, from flat position `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def pick(left: Any, right: Any, places: list[int]) -> Any:
            return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(places))(places))

        def fold(left: Any, right: Any, places: list[int], apart: int) -> Any:
            return builder.fadd(pick(left, right, places), pick(left, right, [place + apart for place in places]))

        sums = cgutils.unpack_tuple(builder, arguments[2])
        if LANES > EACH:
            sums = [fold(each, each, list(range(EACH)), EACH) for each in sums]
        # Each round adds halves of two vectors at once, with shuffles that are single instructions.
        for places, apart in (
            ([0, 8, 1, 9, 4, 12, 5, 13], 2),
            ([0, 1, 8, 9, 4, 5, 12, 13], 2),
            ([0, 1, 2, 3, 8, 9, 10, 11], 4),
        ):
            sums = [fold(left, right, places, apart) for left, right in zip(sums[::2], sums[1::2], strict=True)]
        address = builder.bitcast(_pointer(context, builder, signature, arguments), sums[0].type.as_pointer())
        builder.store(sums[0], address, align=4)

    return types.void(array, types.int64, _each), generate


@intrinsic
def sigmoid(typing: Any, value: Any) -> Any:
    """`1 / (1 + exp(-value))` to within 1e-4, and NaN for NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def constant(number: float) -> Any:
            return _VECTOR([number] * LANES)

        # exp(-value) is the 32nd power of a short series. Values count as at most 16 from zero.
        small, power = builder.fmul(arguments[0], constant(-1 / 32)), constant(1 / 24)
        small = builder.select(builder.fcmp_ordered("<", small, constant(-0.5)), constant(-0.5), small)
        small = builder.select(builder.fcmp_ordered(">", small, constant(0.5)), constant(0.5), small)
        for term in (1 / 6, 1 / 2, 1.0, 1.0):
            power = _fused(builder, power, small, constant(term))
        for _ in range(5):
            power = builder.fmul(power, power)
        return builder.fdiv(constant(1.0), builder.fadd(constant(1.0), power))

    return _lanes(_lanes), generate


@intrinsic
def clear_each(typing: Any, array: Any, at: Any, labels: Any, start: Any, one: Any, other: Any) -> Any:
    """Zero those numbers from `at` whose int32 labels, from `start`, are `one` or `other`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        numbers, words = ir.VectorType(ir.FloatType(), EACH), ir.VectorType(ir.IntType(32), EACH)
        data = context.make_array(signature.args[2])(context, builder, arguments[2]).data
        found = builder.load(builder.bitcast(builder.gep(data, [arguments[3]]), words.as_pointer()), align=4, typ=words)
        firsts = (builder.insert_element(words(None), label, ir.IntType(32)(0)) for label in arguments[4:])
        met = (builder.icmp_signed("==", found, builder.shuffle_vector(each, each, words(None))) for each in firsts)
        address = builder.bitcast(_pointer(context, builder, signature, arguments), numbers.as_pointer())
        kept = builder.select(builder.or_(*met), numbers(None), builder.load(address, align=4, typ=numbers))
        builder.store(kept, address, align=4)

    return types.void(array, types.int64, labels, types.int64, types.int32, types.int32), generate
