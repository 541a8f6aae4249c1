"""A register of floats at a time, for Numba. LLVM maps the vectors onto whatever instructions the CPU has.

Numba's own vectoriser gives up on a loop that writes to rows which might overlap.
"""

from functools import reduce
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
_EACH_INDICES = ir.VectorType(ir.IntType(32), EACH)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="lanes")


_lanes = _Lanes()
_each = types.UniTuple(_lanes, EACH)
_starts = types.UniTuple(types.int64, EACH)


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, declared: Any) -> None:
        super().__init__(manager, declared, _VECTOR)


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any, further: int = 0) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(
        builder.gep(builder.gep(data, [arguments[1]]), [ir.IntType(32)(further)]), _VECTOR.as_pointer()
    )


def _rows(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """For an array, the flat positions of some rows and a column: where that column is in each row."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    rows = (builder.gep(data, [start]) for start in cgutils.unpack_tuple(builder, arguments[1]))
    return [builder.bitcast(builder.gep(row, [arguments[2]]), _VECTOR.as_pointer()) for row in rows]


def _prefetch(builder: Any, address: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    # For writing, into the nearest cache.
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), word(1), word(3), word(1)])


def _spread(builder: Any, number: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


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
    return types.void(array, types.int64), lambda *call: _prefetch(call[1], _pointer(*call))


@intrinsic
def prefetch_each(typing: Any, array: Any, rows: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for place in _rows(context, builder, signature, arguments):
            _prefetch(builder, place)

    return types.void(array, _starts, types.int64), generate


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
def gather_each(typing: Any, array: Any, rows: Any, at: Any) -> Any:
    """The vectors from column `at` of the rows that start at the flat positions in `rows`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = _rows(context, builder, signature, arguments)
        return context.make_tuple(builder, _each, [builder.load(place, align=4, typ=_VECTOR) for place in places])

    return _each(array, _starts, types.int64), generate


@intrinsic
def scatter_each(typing: Any, array: Any, rows: Any, at: Any, lefts: Any, right: Any) -> Any:
    """Add each `left * right` where `gather_each` reads. A row that is named twice gets both."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = _rows(context, builder, signature, arguments)
        for place, left in zip(places, cgutils.unpack_tuple(builder, arguments[3]), strict=True):
            total = _fused(builder, left, arguments[4], builder.load(place, align=4, typ=_VECTOR))
            builder.store(total, place, align=4)

    return types.void(array, _starts, types.int64, _each, _lanes), generate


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


def _words(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int) -> Any:
    words = ir.VectorType(ir.IntType(32), count)
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [at])
    return builder.load(builder.bitcast(first, words.as_pointer()), align=4, typ=words)


@intrinsic
def run_length(typing: Any, pairs: Any, at: Any) -> Any:
    """How many of the EACH pairs of int32 from flat position `at` begin as the first does, before one that doesn't."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        found, places = _words(context, builder, signature.args[0], arguments[0], arguments[1], 2 * EACH), _EACH_INDICES
        firsts = (builder.shuffle_vector(found, found, places(each)) for each in (list(range(0, 2 * EACH, 2)), None))
        unlike = builder.bitcast(builder.icmp_signed("!=", *firsts), ir.IntType(EACH))
        return builder.zext(builder.cttz(unlike, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(pairs, types.int64), generate


@intrinsic
def seconds_times(typing: Any, pairs: Any, at: Any, factor: Any) -> Any:
    """`factor` times the second of each of the EACH pairs of int32 from flat position `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])
        seconds = (builder.load(builder.gep(first, [ir.IntType(32)(2 * k + 1)])) for k in range(EACH))
        products = [builder.mul(builder.sext(second, ir.IntType(64)), arguments[2]) for second in seconds]
        return context.make_tuple(builder, _starts, products)

    return _starts(pairs, types.int64, types.int64), generate


@intrinsic
def any_equal(typing: Any, pairs: Any, at: Any, labels: Any, start: Any) -> Any:
    """Whether one of the EACH int32 labels from `start` is in one of the EACH pairs from flat position `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        found = _words(context, builder, signature.args[0], arguments[0], arguments[1], 2 * EACH)
        first = builder.gep(context.make_array(signature.args[2])(context, builder, arguments[2]).data, [arguments[3]])
        each = (_spread(builder, builder.load(builder.gep(first, [ir.IntType(32)(k)])), 2 * EACH) for k in range(EACH))
        met = reduce(builder.or_, (builder.icmp_signed("==", found, label) for label in each))
        return builder.icmp_unsigned("!=", builder.bitcast(met, ir.IntType(2 * EACH)), ir.IntType(2 * EACH)(0))

    return types.boolean(pairs, types.int64, labels, types.int64), generate


@intrinsic
def shorten(typing: Any, array: Any, at: Any, most: Any) -> Any:
    """Scale the 2 * EACH numbers from `at` so that their magnitudes sum to no more than `most`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        numbers, words = (ir.VectorType(kind, 2 * EACH) for kind in (ir.FloatType(), ir.IntType(32)))
        address = builder.bitcast(_pointer(context, builder, signature, arguments), numbers.as_pointer())
        values = builder.load(address, align=4, typ=numbers)
        sums = builder.bitcast(builder.and_(builder.bitcast(values, words), words([2**31 - 1] * 2 * EACH)), numbers)
        for apart in (8, 4, 2, 1):
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, words([k ^ apart for k in range(2 * EACH)])))
        total = builder.extract_element(sums, ir.IntType(32)(0))
        with builder.if_then(builder.fcmp_ordered(">", total, arguments[2]), likely=False):
            factor = _spread(builder, builder.fdiv(arguments[2], total), 2 * EACH)
            builder.store(builder.fmul(values, factor), address, align=4)

    return types.void(array, types.int64, types.float32), generate
