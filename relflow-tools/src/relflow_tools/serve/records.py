"""JSON bodies, read strictly as the model's types."""

import json
from array import array
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate
from typing import Any, TypeAlias

import pyarrow as pa
from pydantic_core import ErrorDetails, SchemaValidator, ValidationError
from pydantic_core import core_schema as cs

import relflow as rf
from relflow_tools.serve.forms import Keys, is_list, plain, record_form, without_misspellings
from relflow_tools.serve.limits import Limits, RequestError

Records = list[dict[str, Any]]
Rows: TypeAlias = Records | pa.Table

_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


class Reader:
    """Checks records against one set of columns."""

    def __init__(self, columns: pa.Schema, fractional: Collection[Keys] = ()) -> None:
        self.type = plain(pa.struct(columns), fractional)
        self._width = _width(self.type)
        self.form = record_form(self.type)
        self._validator = SchemaValidator(cs.list_schema(self.form, fail_fast=True))
        self._quick = SchemaValidator(cs.list_schema(without_misspellings(self.form), fail_fast=True))

    def size(self, body: bytes, records: list[Any]) -> int:
        """The body's bytes, or its values if those are more once every absent key is filled in with a null."""
        if body.count(b"{") * self._width <= len(body):
            return len(body)
        return max(len(body), _values(records, self.type))

    def checked(self, records: list[Any]) -> Records:
        with suppress(ValidationError):
            return list(self._quick.validate_python(records))
        try:
            return list(self._validator.validate_python(records))
        except ValidationError as error:
            raise RequestError(" ".join(_explained(each) for each in error.errors()[:5])) from None

    def table(self, records: Records) -> pa.Table:
        return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(records, self.type))])


def _width(datatype: pa.DataType) -> int:
    """The most members that any struct in it has."""
    return max([int(datatype.num_fields), *(_width(datatype.field(n).type) for n in range(datatype.num_fields))])


def _values(given: list[Any], datatype: pa.DataType) -> int:
    """How many values the structs among these have, at any depth."""
    if pa.types.is_struct(datatype):
        objects = [each for each in given if isinstance(each, dict)]
        nested = (member for member in datatype if member.type.num_fields)
        within = (_values([each[m.name] for each in objects if m.name in each], m.type) for m in nested)
        return len(objects) * int(datatype.num_fields) + sum(within)
    if pa.types.is_map(datatype):
        pairs = (each.items() if isinstance(each, dict) else each for each in given if isinstance(each, dict | list))
        items = [pair[-1] for each in pairs for pair in each if pair and isinstance(pair, tuple | list)]
        return _values(items, datatype.item_type)
    if is_list(datatype):
        return _values([item for each in given if isinstance(each, list) for item in each], datatype.value_type)
    return 0


def parse(body: bytes, fields: Collection[str], limits: Limits) -> list[Any]:
    """The records of a body that is one record, a list of them, or {"records": [...]}."""
    value = decode(body, limits)
    if isinstance(value, dict) and "records" in value and value.keys().isdisjoint(fields):
        value = value["records"]
    records = value if isinstance(value, list) else [value]
    limits.check_rows(len(records))
    return records


def decode(body: bytes, limits: Limits) -> Any:
    limits.check_depth(_depth(body))
    try:
        return _DECODER.decode(body.decode("utf-8-sig"))
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The body is not JSON in UTF-8 ({error}).") from None


def _depth(body: bytes) -> int:
    """How deep the brackets outside strings go, which is known before the parser recurses into them."""
    marks = (
        body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_CHANGES, _NOT_STRUCTURE).replace(b'""', b"")
    )
    return max(accumulate(array("b", b"".join(marks.split(b'"')[::2]))), default=0)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise RequestError(f"An object has the key {name!r:.80} more than once. Give it once.")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _explained(error: ErrorDetails) -> str:
    row, *keys = error["loc"]
    keys += [error["ctx"]["name"]] if error["type"] == "misspelt" else []
    place = f"{rf.Address(*(str(key)[:200] for key in keys))}: record {row}" if keys else f"Record {row}"
    if error["type"] == "missing":
        return f"{place} lacks this field. Check its spelling, or send null if its value is not known."
    if error["type"] == "misspelt":
        return f"{place} lacks this field, but has {error['ctx']['key']}. Correct that key, or send this one as null."
    if error["type"] == "none_required":
        return f"{place} has a value, but the model never met one here. Send null."
    value = error["input"]
    kinds: dict[type, str] = {dict: "an object", list: "a list"}
    given = kinds.get(type(value)) or f"{json.dumps(value):.60}"
    return f"{place} has {given}. {error['msg'].replace('dictionary', 'object')}."
