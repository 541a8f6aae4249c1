"""One entity's rows, to its record."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_data.misspelling import suggestion
from relflow_tools.live import limits
from relflow_tools.live.isolation import Isolated
from relflow_tools.live.recipe import Recipe, as_text
from relflow_tools.live.rows import Columns, columns_of
from relflow_tools.nest.spec import time_or_number


class RecordBuilder:
    """Builds the records that `nest --at` would, by the spec in a model's `provenance`. Threads may share one."""

    def __init__(self, provenance: Mapping[str, Any]) -> None:
        self._recipe = Recipe.of(provenance.get("roles"))
        self._isolated = Isolated(as_text(provenance.get("roles")))

    def prepare(self) -> None:
        """Starts a process and plans the query. It raises `SchemaError` if no request could ever be answered."""
        self._isolated.records(())

    def records(self, tables: Mapping[str, Any], at: str | datetime | float | None) -> pa.Table:
        """`notes_of` reads from them what was left out. The first call prepares, and later ones reuse that."""
        moment = self._moment(at)
        return self._isolated.records((self._given(tables), moment))

    def describe(self) -> dict[str, Any]:
        """The JSON Schema of a request, `{"at": ..., "tables": {name: [rows]}}`."""
        tables = {
            name: {"type": "array", "items": _json_schema(pa.struct(each.schema)) | {"type": "object"}}
            for name, each in self._recipe.inputs.items()
        }
        members: dict[str, Any] = {"tables": {"type": "object", "properties": tables, "required": list(tables)}}
        if self._recipe.spec.cutoffs:
            meaning = "The time to score at, as ISO 8601 text, or a number if the tables' times are numbers."
            members = {"at": {"type": ["string", "number"], "description": meaning}} | members
        return {"type": "object", "properties": members, "required": list(members)}

    def _moment(self, at: object) -> datetime | float | None:
        if self._recipe.spec.cutoffs is None:
            if at is not None:
                raise rf.DataError("at: the model's spec has no cutoffs, so every row counts. Leave the time out.")
            return None
        if at is None:
            raise rf.DataError("at: give the time to score at, such as 2024-03-01T08:30:00.")
        try:
            return time_or_number(at)
        except (ValueError, OverflowError) as error:
            raise rf.DataError(f"at: {str(error)[-200:]}.") from None

    def _given(self, tables: Mapping[str, Any]) -> dict[str, Columns]:
        recipe = self._recipe
        if not isinstance(tables, Mapping):
            raise rf.DataError(f"tables: give the rows of each table under its name: {', '.join(recipe.inputs)}.")
        for name in tables:
            if name not in recipe.known:
                raise rf.DataError(
                    f"tables: the spec has no table {name!s:.100}. {suggestion(str(name)[:100], recipe.inputs)}"
                )
        for name in recipe.inputs:
            if name not in tables:
                raise rf.DataError(f"tables: {name} is missing. Give its rows, or [] if the entity has none.")
        given, room = {}, limits.ROWS
        for name, each in recipe.inputs.items():
            given[name] = columns_of(tables[name], each.schema, f"tables.{name}", room)
            room -= given[name].count
        return given


def _json_schema(kind: pa.DataType) -> dict[str, Any]:
    if pa.types.is_struct(kind):
        return {"type": ["object", "null"], "properties": {each.name: _json_schema(each.type) for each in kind}}
    if pa.types.is_list(kind):
        return {"type": ["array", "null"], "items": _json_schema(kind.value_type)}
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return {
            "type": ["string", "null"],
            "description": "ISO 8601, such as 2024-03-01" + ("" if pa.types.is_date(kind) else "T08:30:00"),
        }
    names = {
        "boolean": pa.types.is_boolean(kind),
        "integer": pa.types.is_integer(kind),
        "number": pa.types.is_floating(kind) or pa.types.is_decimal(kind),
    }
    return {"type": [next((name for name, fits in names.items() if fits), "string"), "null"]}
