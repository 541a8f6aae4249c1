"""Arrow's values, as the columns that scoring reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow_scoring.columns import (
    PER_SECOND,
    AbsentError,
    Column,
    Flags,
    Indices,
    Numbers,
    UnfitError,
    kind_named,
    ranks_within,
)

#: Longer than the start of any type's name that tells its kind.
_NAME_START = 20


class Arrow(Column):
    """The values of `source` at `index`, where -1 is null. Lists and structs are never copied."""

    __slots__ = ("index", "source")

    def __init__(self, source: pa.Array, index: Indices | None = None) -> None:
        self.source, self.index = _decoded(source, index)
        self.kind = _kind(self.source.type)
        if self.kind not in ("dict", "list", "map"):
            self.source, self.index = _single(self.array()), None
            self.kind = _kind(self.source.type)

    def array(self) -> pa.Array:
        return self.source if self.index is None else self.source.take(nullable(self.index))

    def _places(self) -> Indices:
        return np.arange(len(self.source)) if self.index is None else self.index

    def __len__(self) -> int:
        return len(self.source if self.index is None else self.index)

    def type_name(self) -> str:
        return str(self.source.type)

    def value(self, index: int) -> Any:
        scalar = self.source[int(self._places()[index])]
        try:
            return scalar.as_py()
        except (OverflowError, ValueError):
            return getattr(scalar, "value", None)

    def missing(self) -> Flags | None:
        if self.kind == "float":
            missing = np.isnan(self.source.to_numpy(zero_copy_only=False))
        elif self.index is None:
            return _flags(self.source.is_null()) if self.source.null_count else None
        elif self.source.null_count:
            missing = ~_flags(self.source.is_valid().take(nullable(self.index)))
        else:
            missing = self.index < 0
        return missing if missing.any() else None

    def take(self, index: Indices) -> Column:
        return Arrow(self.source, index if self.index is None else self.index[index])

    def nulls(self) -> Column:
        return Arrow(pa.nulls(len(self)))

    def member(self, key: str | int) -> Column:
        if self.kind == "map":
            try:
                return Arrow(pc.map_lookup(self.array(), pa.scalar(key, self.source.type.key_type), "last"))
            except (pa.ArrowException, OverflowError):
                raise AbsentError([str(self.source.type.key_type)]) from None
        found = self.source.type.get_all_field_indices(str(key))
        if len(found) != 1:
            raise AbsentError(self.source.type.names)
        missing = self.missing() if self.source.null_count else None
        return Arrow(
            self.source.field(found[0]), self.index if missing is None else np.where(missing, -1, self._places())
        )

    def items(self) -> tuple[Column, Indices]:
        lists, index, missing = self.source, self._places(), self.missing()
        if self.kind not in ("list", "map") or not len(lists):
            values = pa.nulls(0, lists.type.value_type) if self.kind == "list" else pa.nulls(0)
            return Arrow(values), np.full(len(index), -1)
        if pa.types.is_fixed_size_list(lists.type):
            starts, sizes = (index + lists.offset) * lists.type.list_size, np.full(len(index), lists.type.list_size)
        else:
            offsets = lists.offsets.to_numpy()
            starts = offsets[index].astype(np.int64)
            sizes = (
                lists.sizes.to_numpy()[index].astype(np.int64)
                if hasattr(lists, "sizes")
                else offsets[index + 1] - starts
            )
        sizes = sizes if missing is None else np.where(missing, -1, sizes)
        counts, values = np.maximum(sizes, 0), lists.values
        if self.kind == "map":
            values = pa.StructArray.from_arrays(values.flatten(), ["key", "value"])
        return Arrow(values, starts.repeat(counts) + ranks_within(counts)), sizes

    def numbers(self) -> Numbers:
        if self.kind == "timedelta":
            return np.asarray(self.source.cast(pa.int64()).to_numpy() / float(PER_SECOND[self.source.type.unit]))
        values = self.source.cast(pa.float64(), safe=False) if self.kind == "Decimal" else self.source
        return np.asarray(values.to_numpy(zero_copy_only=False), np.float64)

    def whole(self) -> tuple[Column, Flags]:
        numbers = self.source.to_numpy()
        exact = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
        return Arrow(pa.array(np.where(exact, numbers, 0).astype(np.int64))), exact

    def distinct(self) -> tuple[Sequence[Any], Indices | None]:
        encoded = self.source.dictionary_encode()
        labels = encoded.dictionary
        # to_pylist makes an Arrow scalar of each on the way.
        found = labels.to_numpy(zero_copy_only=False).tolist() if self.kind in ("str", "int") else labels.to_pylist()
        return found, encoded.indices.to_numpy().astype(np.int64)

    def ranks(self) -> NDArray[Any] | None:
        if self.kind in ("list", "dict", "map", "other"):
            return None
        if self.kind in ("datetime", "timedelta"):
            return np.asarray(self.source.cast(pa.int64()))
        if self.kind in ("int", "float"):
            return np.asarray(self.source)
        return np.asarray(pc.rank(self.source, tiebreaker="dense"), np.int64)

    def octets(self) -> tuple[NDArray[np.uint8], Indices]:
        spelled = (self.source.cast(pa.large_string()) if self.kind == "int" else self.source).cast(pa.large_binary())
        _, offsets, data = spelled.buffers()
        ends = np.frombuffer(offsets, np.int64, len(spelled) + 1, 8 * spelled.offset)
        return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], np.diff(ends)

    def ticks(self) -> tuple[Indices, int, bool]:
        times = self.source
        if self.kind == "date":
            times = times.cast(pa.timestamp("s" if pa.types.is_date32(times.type) else "ms"))
        return times.cast(pa.int64()).to_numpy(), PER_SECOND[times.type.unit], times.type.tz is not None

    def matches(self, pattern: str) -> Flags:
        return _flags(pc.match_substring_regex(self.source, pattern))

    def parsed(self, zoned: bool) -> Indices:
        text = pc.replace_substring_regex(self.source, r"(\.\d{6})\d+", r"\1")
        datatype = pa.timestamp("us", "UTC" if zoned else None)
        try:
            return np.asarray(text.cast(datatype).cast(pa.int64()))
        except pa.ArrowInvalid:
            # Arrow does not say which value failed, so halve until one is left.
            start, stop = 0, len(text)
            while stop - start > 1:
                middle = (start + stop) // 2
                try:
                    text[start:middle].cast(datatype)
                    start = middle
                except pa.ArrowInvalid:
                    stop = middle
            raise UnfitError(start, self.value(start), "") from None

    def to_utc(self, micros: Indices, zone: str) -> Indices:
        clock = pa.array(micros, pa.timestamp("us"))
        return np.asarray(pc.assume_timezone(clock, zone, ambiguous="earliest", nonexistent="latest").cast(pa.int64()))

    def to_clock(self, micros: Indices, zone: str) -> Indices:
        return np.asarray(pc.local_timestamp(pa.array(micros, pa.timestamp("us", zone))).cast(pa.int64()))


_KINDS: dict[int, str] = {}


def _kind(datatype: pa.DataType) -> str:
    if datatype.id not in _KINDS:
        _KINDS[datatype.id] = kind_named(str(datatype)[:_NAME_START])
    return _KINDS[datatype.id]


def _flags(array: pa.Array) -> Flags:
    return np.asarray((array.fill_null(False) if array.null_count else array).to_numpy(zero_copy_only=False))


def nullable(index: Indices) -> pa.Array:
    """Indices for `take`, with null for -1."""
    return pa.array(index, mask=index < 0) if index.min(initial=0) < 0 else pa.array(index)


def _decoded(array: pa.Array, index: Indices | None) -> tuple[pa.Array, Indices | None]:
    """The same values, in an array that is no dictionary, run or extension."""
    if isinstance(array, pa.DictionaryArray):
        codes = array.indices if index is None else array.indices.take(nullable(index))
        return _decoded(array.dictionary, codes.cast(pa.int64()).fill_null(-1).to_numpy())
    if isinstance(array, pa.RunEndEncodedArray):
        index = np.arange(len(array)) if index is None else index
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + index, side="right")
        return _decoded(array.values, np.where(index < 0, -1, runs))
    # A pandas period is stored as an ordinal that depends on its frequency, and would be misread as a number.
    if isinstance(array, pa.ExtensionArray) and array.type.extension_name != "pandas.period":
        return _decoded(array.storage, index)
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray):
        return array.cast(pa.large_string() if isinstance(array, pa.StringViewArray) else pa.large_binary()), index
    return array, index


def _single(array: pa.Array) -> pa.Array:
    """Single values in a type that Arrow's kernels take."""
    datatype = array.type
    if isinstance(array, pa.HalfFloatArray):
        return array.cast(pa.float32())
    if isinstance(array, pa.Decimal32Array | pa.Decimal64Array):
        return array.cast(pa.decimal128(datatype.precision, datatype.scale))
    return _promoted(array) if isinstance(array, pa.UnionArray) and len(array) else array


def _promoted(union: pa.Array) -> pa.Array:
    """A union of numbers as one type, if that changes no value."""
    # `type_codes` and `offsets` ignore a slice's start, and take() gives an array without one.
    union = union.take(np.arange(len(union)))
    members = [union.field(number) for number in range(union.type.num_fields)]
    within = union.offsets.to_numpy() if union.type.mode == "dense" else np.arange(len(union))
    chosen = [np.flatnonzero(union.type_codes.to_numpy() == code) for code in union.type.type_codes]
    try:
        schemas = [pa.schema({"value": member.type}) for member in members]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        common = pa.float64() if pa.types.is_floating(common) else common
        parts = [member.take(within[at]).cast(common) for member, at in zip(members, chosen, strict=True)]
    except pa.ArrowException:
        return union
    return pa.concat_arrays(parts).take(np.argsort(np.concatenate(chosen)))
