"""Which Arrow types a datatype accepts, and the preparation of a column that it does."""

import datetime
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.layouts import is_list, is_scalar, plain

Matcher = Callable[[pa.DataType], bool]


def _any_of(*matchers: Matcher) -> Matcher:
    return lambda datatype: any(matches(datatype) for matches in matchers)


_STANDARD: dict[type, Matcher] = {
    bool: pa.types.is_boolean,
    int: pa.types.is_integer,
    float: pa.types.is_floating,
    str: _any_of(pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    bytes: _any_of(
        pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary
    ),
    datetime.date: pa.types.is_date,
    datetime.datetime: pa.types.is_timestamp,
    datetime.time: pa.types.is_time,
    datetime.timedelta: pa.types.is_duration,
    dict: _any_of(pa.types.is_struct, pa.types.is_map),
}


class Families:
    """Groups of terminal types. One column may mix the members of a group, but not two groups."""

    def __init__(self, types: tuple[Any, ...], custom: Mapping[type, Matcher]) -> None:
        if not isinstance(types, tuple) or not types:
            raise ValueError("types must be a tuple with at least one family, such as (int | float,).")
        self._groups = [typing.get_args(family) or (family,) for family in types]
        self._matchers = {**_STANDARD, **custom}
        self._verdicts: dict[pa.DataType | int, bool] = {}
        atoms = [atom for group in self._groups for atom in group]
        for atom in custom:
            if atom not in atoms:
                raise ValueError(f"arrow= has a matcher for {atom!r}, which is not in types. Add it there.")
            if not callable(custom[atom]):
                raise ValueError(f"the matcher for {atom!r} must be a function from a pyarrow DataType to a bool.")
        for atom in atoms:
            if atom not in self._matchers:
                raise ValueError(
                    f"{atom!r} has no Arrow equivalent. Give a matcher in arrow=, or leave it out: "
                    "lists and nulls need no entry."
                )

    def __str__(self) -> str:
        return " or ".join(" | ".join(atom.__name__ for atom in group) for group in self._groups)

    def accept(self, datatype: pa.DataType) -> bool:
        """Whether one family covers every terminal type of `datatype`."""
        if self._direct(datatype):
            return True
        terminals = list(self._terminals(datatype))
        return any(all(self._within(group, terminal) for terminal in terminals) for group in self._groups)

    def prepare(self, array: pa.Array) -> pa.Array:
        """An accepted array with its wrappers removed, its unions promoted where safe, and NaN as null."""
        datatype = array.type
        if isinstance(array, pa.FloatingPointArray):
            array = array.cast(pa.float32()) if isinstance(array, pa.HalfFloatArray) else array
            if not array.null_count and not np.count_nonzero(np.isnan(array.to_numpy())):
                return array
            missing = pc.is_nan(array)
            return pc.if_else(missing, None, array) if missing.true_count else array
        if self._direct(datatype):
            return array
        if isinstance(array, pa.ExtensionArray):
            return self.prepare(plain(array.storage))
        if pa.types.is_union(datatype):
            return self._promote(array)
        if is_list(datatype) and not self._direct(datatype.value_type) and not pa.types.is_null(datatype.value_type):
            lists = plain(array.cast(pa.large_list(datatype.value_type)))
            return pa.LargeListArray.from_arrays(lists.offsets, self.prepare(lists.values), mask=lists.is_null())
        return array

    def _within(self, group: tuple[type, ...], datatype: pa.DataType) -> bool:
        return any(self._matchers[atom](datatype) for atom in group)

    def _direct(self, datatype: pa.DataType) -> bool:
        if datatype.id in self._verdicts:
            return self._verdicts[datatype.id]
        if datatype.num_fields or isinstance(datatype, pa.BaseExtensionType):
            return any(self._within(group, datatype) for group in self._groups)
        key = datatype.id if is_scalar(datatype) else datatype  # A type is hashed as its text, which is slow.
        if key not in self._verdicts:
            self._verdicts[key] = any(self._within(group, datatype) for group in self._groups)
        return self._verdicts[key]

    def _terminals(self, datatype: pa.DataType) -> Iterator[pa.DataType]:
        # A pandas period is stored as an ordinal that depends on its frequency, and would be misread as a number.
        if self._direct(datatype) or getattr(datatype, "extension_name", None) == "pandas.period":
            yield datatype
        elif isinstance(datatype, pa.BaseExtensionType):
            yield from self._terminals(datatype.storage_type)
        elif is_list(datatype) or pa.types.is_dictionary(datatype) or pa.types.is_run_end_encoded(datatype):
            yield from self._terminals(datatype.value_type)
        elif pa.types.is_union(datatype):
            for member in datatype:
                yield from self._terminals(member.type)
        elif not pa.types.is_null(datatype):
            yield datatype

    def _promote(self, union: pa.Array) -> pa.Array:
        # `type_codes` and `offsets` ignore a slice's start, and take() gives an array without one.
        union = union.take(np.arange(len(union)))
        members = [self.prepare(plain(union.field(number))) for number in range(union.type.num_fields)]
        codes = union.type_codes.to_numpy() if len(union) else np.empty(0, dtype=np.int8)
        within = union.offsets.to_numpy() if union.type.mode == "dense" and len(union) else np.arange(len(union))
        chosen = [np.flatnonzero(codes == code) for code in union.type.type_codes]
        try:
            schemas = [pa.schema({"value": member.type}) for member in members]
            common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            if pa.types.is_floating(common):
                common = pa.float64()
            parts = [member.take(within[at]).cast(common) for member, at in zip(members, chosen, strict=True)]
        except pa.ArrowException:
            return union
        return pa.concat_arrays(parts).take(np.argsort(np.concatenate(chosen)))
