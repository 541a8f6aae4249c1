"""The JSON form of each Arrow type. One pydantic schema both checks a request and describes it."""

import base64
import datetime
import decimal
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import CoreSchema, PydanticCustomError, SchemaValidator
from pydantic_core import core_schema as cs

from relflow_data.column_names import is_text
from relflow_data.misspelling import misspells

Keys = tuple[str, ...]
#: The name of a format, and its parser.
_Spelling = tuple[str, Callable[[Any], Any]]

_DURATION = SchemaValidator(cs.timedelta_schema())


def is_list(datatype: pa.DataType) -> bool:
    return isinstance(datatype, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(datatype)


def has_map(datatype: pa.DataType) -> bool:
    return pa.types.is_map(datatype) or any(has_map(datatype.field(n).type) for n in range(datatype.num_fields))


def plain(datatype: pa.DataType, fractional: Collection[Keys] = (), keys: Keys = ()) -> pa.DataType:
    """The type that Python values are gathered in. Numbers at the `fractional` places become doubles."""
    if isinstance(datatype, pa.BaseExtensionType):
        return plain(datatype.storage_type, fractional, keys)
    if pa.types.is_dictionary(datatype) or pa.types.is_run_end_encoded(datatype):
        return plain(datatype.value_type, fractional, keys)
    if pa.types.is_struct(datatype):
        return pa.struct({each.name: plain(each.type, fractional, (*keys, each.name)) for each in datatype})
    if pa.types.is_map(datatype):
        return pa.map_(plain(datatype.key_type), plain(datatype.item_type, fractional, (*keys, "value")))
    if is_list(datatype) or pa.types.is_list_view(datatype) or pa.types.is_large_list_view(datatype):
        return pa.list_(plain(datatype.value_type, fractional, keys), getattr(datatype, "list_size", -1))
    if pa.types.is_union(datatype):
        return plain(datatype.field(0).type, fractional, keys)
    if keys in fractional and (pa.types.is_integer(datatype) or pa.types.is_decimal(datatype)):
        return pa.float64()
    return pa.string() if is_text(datatype) else pa.float32() if pa.types.is_float16(datatype) else datatype


def record_form(datatype: pa.StructType) -> CoreSchema:
    """Every member is required, so a misspelt name is an error. Other keys are ignored."""
    return cs.typed_dict_schema({each.name: cs.typed_dict_field(_form(each.type)) for each in datatype}, strict=True)


def without_misspellings(form: Any) -> Any:
    """A form that refuses any unknown key in a nested object, and so needs no Python call for each."""
    if isinstance(form, list):
        return list(map(without_misspellings, form))
    if isinstance(form, dict) and form.get("type") == "function-before":
        return without_misspellings(form["schema"]) | {"extra_behavior": "forbid"}
    return {key: without_misspellings(each) for key, each in form.items()} if isinstance(form, dict) else form


def example(datatype: pa.DataType, only: Collection[Keys] | None = None, keys: Keys = ()) -> Any:
    """A value in the JSON form of a plain type. With `only`, the leaves at other places are null."""
    if pa.types.is_struct(datatype):
        return {each.name: example(each.type, only, (*keys, each.name)) for each in datatype}
    branch = is_list(datatype) and pa.types.is_struct(datatype.value_type)
    if only is not None and keys not in only and not branch:
        return None
    if is_list(datatype):
        return [example(datatype.value_type, only, keys)] * getattr(datatype, "list_size", 1)
    if pa.types.is_timestamp(datatype):
        return "2024-01-31T12:00:00" + ("Z" if datatype.tz else "")
    samples = {
        pa.types.is_boolean: True,
        pa.types.is_integer: 1,
        pa.types.is_floating: 1.5,
        pa.types.is_date: "2024-01-31",
        pa.types.is_time: "12:00:00",
        pa.types.is_duration: 90,
        is_text: "text",
    }
    return next((sample for matches, sample in samples.items() if matches(datatype)), None)


def _form(datatype: pa.DataType) -> CoreSchema:
    return cs.none_schema() if pa.types.is_null(datatype) else cs.nullable_schema(_valued(datatype))


def _nested_form(datatype: pa.StructType) -> CoreSchema:
    """An absent member is null, unless another key looks like a misspelling of it."""
    names = frozenset(datatype.names)

    def checked(given: Any) -> Any:
        if isinstance(given, dict) and not given.keys() <= names:
            absent = names - given.keys()
            for key in (key for key in given if key not in names):
                if meant := [name for name in absent if misspells(key, name)]:
                    raise PydanticCustomError("misspelt", "misspelt", {"name": min(meant), "key": ascii(key)[:80]})
        return given

    members = {
        each.name: cs.typed_dict_field(cs.with_default_schema(_form(each.type), default=None)) for each in datatype
    }
    return cs.no_info_before_validator_function(checked, cs.typed_dict_schema(members, strict=True))


def _valued(datatype: pa.DataType) -> CoreSchema:
    if pa.types.is_struct(datatype):
        return _nested_form(datatype)
    if pa.types.is_map(datatype):
        key, item = _valued(datatype.key_type), _form(datatype.item_type)
        if is_text(datatype.key_type):
            return cs.dict_schema(key, item, strict=True)
        return cs.list_schema(cs.tuple_schema([key, item]), fail_fast=True)
    if is_list(datatype):
        size = getattr(datatype, "list_size", None)
        return cs.list_schema(_form(datatype.value_type), min_length=size, max_length=size, strict=True, fail_fast=True)
    if pa.types.is_boolean(datatype):
        return cs.bool_schema(strict=True)
    if pa.types.is_integer(datatype):
        bounds = np.iinfo(str(datatype))
        return cs.int_schema(ge=bounds.min, le=bounds.max, strict=True)
    if pa.types.is_floating(datatype):
        most = float(np.finfo(np.float32).max) if datatype == pa.float32() else None
        return cs.float_schema(allow_inf_nan=False, ge=most and -most, le=most, strict=True)
    if is_text(datatype):
        # Only with a constraint does pydantic look at the text, and so refuse a lone surrogate.
        return cs.str_schema(min_length=0, strict=True)
    return _spelled(datatype)


def _spelled(datatype: pa.DataType) -> CoreSchema:
    """A type that JSON lacks, and that is written as text."""
    spellings: dict[Callable[[pa.DataType], bool], _Spelling] = {
        pa.types.is_timestamp: ("date-time", datetime.datetime.fromisoformat),
        pa.types.is_date: ("date", datetime.date.fromisoformat),
        pa.types.is_time: ("time", datetime.time.fromisoformat),
        pa.types.is_duration: ("duration", _DURATION.validate_python),
        pa.types.is_decimal: ("decimal", decimal.Decimal),
    }
    otherwise: _Spelling = ("base64url", _bytes)
    name, parse = next((each for matches, each in spellings.items() if matches(datatype)), otherwise)
    zoned = getattr(datatype, "tz", None) is not None

    def read(text: str | float) -> Any:
        try:
            value = parse(text)
            pa.scalar(value, datatype)
        except (ValueError, ArithmeticError, TypeError, pa.ArrowException):
            raise ValueError(f"write it as {name} text that fits {datatype}") from None
        if not zoned and isinstance(value, datetime.datetime) and value.utcoffset() == datetime.timedelta(0):
            return value.replace(tzinfo=None)  # As in a file: Z shifts nothing, so the time stands as it is written.
        if (getattr(value, "tzinfo", None) is not None) != zoned:
            raise ValueError("add an offset, such as Z" if zoned else "drop the offset: the model's times have no zone")
        return value

    described = {"pydantic_js_updates": {"format": name if name != "date-time" or zoned else "date-time-local"}}
    written: CoreSchema = cs.str_schema(strict=True, metadata=described)
    if pa.types.is_duration(datatype):
        written = cs.union_schema(
            [written, cs.float_schema(allow_inf_nan=False, strict=True)],
            custom_error_type="duration",
            custom_error_message="Write a duration as seconds or as ISO 8601 text",
        )
    return cs.no_info_after_validator_function(read, written)


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, altchars=b"-_", validate=True)
