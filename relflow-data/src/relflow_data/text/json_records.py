"""JSON and JSON Lines. DuckDB finds the shape of all records, and each value in it is typed as a column is."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_data import file_kinds
from relflow_data.column_names import Unread
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, identifier, literal, reason, stored
from relflow_data.locations import Location
from relflow_data.misspelling import misspells
from relflow_data.text import dates, numbers
from relflow_data.text.census import Spelling
from relflow_data.text.columns import Column, matched
from relflow_data.text.types import typed

MAX_DEPTH = 32
#: DuckDB's description of JSON: a dict of members, a list of one item, or the name of a type.
Shape = Any


def query(
    connection: Connection, path: Location, lines: bool, types: pa.Schema | None, dialect: Dialect, unread: Unread
) -> str:
    """SQL for the file's typed records."""
    with file_kinds.opened(path, dialect.encoding) as text:
        head = file_kinds.beginning(text, path, dialect.encoding)
        array = head.lstrip().startswith("[")
        with file_kinds.staged(head, text) as copy:
            raw = _load(connection, copy, path, array, lines)

    def place(row: int) -> str:
        if lines and not array:
            with file_kinds.opened(path, dialect.encoding) as text:
                filled = (number for number, line in enumerate(text, 1) if line.strip())
                return f"{path}, line {next(itertools.islice(filled, row, None), row + 1):,}"
        return f"{path}, record {row + 1:,}"

    shape = _shape(connection, raw, path, place)
    if types is None and not lines and not array:
        _check_wrapper(connection, raw, shape, path)
    try:
        table = stored(connection, f"SELECT json_transform(json, {literal(json.dumps(_as_text(shape)))}) v FROM {raw}")
    except (duckdb.BinderException, duckdb.InvalidInputException) as error:
        raise rf.DataError(
            f"{path} has empty or clashing keys ({reason(error)}). Give each key one spelling."
        ) from None
    root = Column(connection, "", f"SELECT rowid r, v FROM {table}", place, dialect)
    wanted = pa.null() if types is None else pa.struct(types)
    members = _Node(root, "v", shape, wanted, f"SELECT rowid r, json j FROM {raw}", unread).members()
    selected = ", ".join(f"{value} AS {identifier(name)}" for name, value in members)
    return f"SELECT {selected} FROM {table} ORDER BY {table}.rowid"


def _load(connection: Connection, copy: Path, path: Location, array: bool, lines: bool) -> str:
    form = "array" if array else "newline_delimited" if lines else "unstructured"
    try:
        return stored(
            connection,
            f"SELECT json FROM read_json_objects({literal(str(copy))}, format = '{form}', "
            f"maximum_object_size = {file_kinds.MAX_RECORD_BYTES})",
        )
    except duckdb.InvalidInputException as error:
        if "maximum_object_size" in str(error):
            raise rf.DataError(
                f"{path} has a record of over {file_kinds.MAX_RECORD_BYTES >> 20} MiB. Write one record on each line."
            ) from None
        cause = reason(error).replace(f' in file "{copy}"', "").partition(" Try")[0].rstrip(". ")
        # DuckDB's own count of records is one too high.
        cause = re.sub(r", at byte \d+ in record/value (\d+)", lambda found: f" near record {int(found[1]) - 1}", cause)
        if form == "newline_delimited":
            with copy.open(encoding="utf-8") as text:
                for number, line in enumerate(text, 1):
                    try:
                        json.loads(line.strip() or "0")
                    except (ValueError, RecursionError) as fault:
                        cause = f"line {number:,}, {line!r:.60}: {getattr(fault, 'msg', 'too deep')}"
                        break
        raise rf.DataError(
            f"{path} is not JSON ({cause}). Write an array of records or one record a line, and check that it is whole."
        ) from None


def _shape(connection: Connection, raw: str, path: Location, place: Callable[[int], str]) -> dict[str, Shape]:
    # Depth is measured on the brackets alone, since DuckDB's own functions recurse without a limit.
    brackets = r"""translate(regexp_replace(json, '"(?:[^"\\]|\\.)*"|[^"\[\]{}]+', '', 'g'), '{}', '[]')"""
    for _ in range(MAX_DEPTH):
        brackets = f"replace({brackets}, '[]', '')"
    opening = "strlen(json) - strlen(replace(replace(json, '[', ''), '{', ''))"
    for condition, problem in (
        ("NOT starts_with(json, '{')", "is not a record. Write each record as {...}, with a name for each value."),
        (
            f"CASE WHEN {opening} > {MAX_DEPTH} THEN {brackets} != '' END",
            f"is nested over {MAX_DEPTH} levels deep. Flatten it.",
        ),
        ("len(json_keys(json)) != list_unique(json_keys(json))", "has a key twice. Rename or drop one."),
        (
            f"len(json_keys(json)) > {file_kinds.MAX_COLUMNS}",
            f"has over {file_kinds.MAX_COLUMNS:,} keys. Write an array of records.",
        ),
    ):
        [(row,)] = connection.execute(f"SELECT min(rowid) FROM {raw} WHERE {condition}").fetchall()
        if row is not None:
            raise rf.DataError(f"{place(row)} {problem}")
    [(described,)] = connection.execute(f"SELECT json_group_structure(json) FROM {raw}").fetchall()
    shape = json.loads(described or "null")
    if not isinstance(shape, dict):
        raise rf.DataError(f"{path} has no records with values. Export it again.")
    if _size(shape) > file_kinds.MAX_COLUMNS:
        raise rf.DataError(
            f"{path} has over {file_kinds.MAX_COLUMNS:,} different keys. Write data as values, not as keys."
        )
    return shape


def _check_wrapper(connection: Connection, raw: str, shape: dict[str, Shape], path: Location) -> None:
    nested = [name for name, member in shape.items() if not isinstance(member, str)]
    if nested and connection.execute(f"SELECT count(*) FROM {raw}").fetchall() == [(1,)]:
        raise rf.DataError(
            f"{path} is one object, with its data inside {nested[0]!r:.60}. "
            "Save an array of records, or put [ ] around it if it is one record."
        )


def _size(shape: Shape) -> int:
    if isinstance(shape, str):
        return 1
    return sum(map(_size, shape.values() if isinstance(shape, dict) else shape))


def _as_text(shape: Shape) -> Shape:
    if isinstance(shape, dict):
        return {name: _as_text(member) for name, member in shape.items()}
    return [_as_text(shape[0])] if isinstance(shape, list) else "VARCHAR"


@dataclass(frozen=True)
class _Node:
    """A place in the records. `wanted` is None where the model does not read it, and null where its type is unknown.

    `written` is a query for the JSON `j` at this place, in which an absent key is not yet null.
    """

    column: Column
    value: str
    shape: Shape
    wanted: pa.DataType | None
    written: str
    unread: Unread
    depth: int = 0

    def sql(self) -> str:
        if isinstance(self.shape, str):
            return self._leaf()
        if self.wanted is not None and not pa.types.is_null(self.wanted):
            fits = (
                pa.types.is_struct(self.wanted) if isinstance(self.shape, dict) else hasattr(self.wanted, "value_field")
            )
            if not fits and not pa.types.is_map(self.wanted):
                found = replace(self.column, query=f"SELECT r, v::VARCHAR v FROM ({self.column.query})").first("true")
                raise self.column.refusal(
                    found or Spelling(0, 0, 0, ""), f"is not {self.wanted}, which the model reads. Write it as that."
                )
        if isinstance(self.shape, dict):
            return self._packed(self.members())
        item = f"item{self.depth}"
        column = replace(self.column, query=f"SELECT r, unnest(v) v FROM ({self.column.query})")
        written = f"SELECT r, unnest(json_extract(j, '$[*]')) j FROM ({self.written})"
        wanted = getattr(self.wanted, "value_type", self.wanted)
        inner = _Node(column, item, self.shape[0], wanted, written, self.unread, self.depth + 1)
        return f"list_transform({self.value}, lambda {item}: {inner.sql()})"

    def members(self) -> list[tuple[str, str]]:
        known = self.wanted if self.wanted is not None and pa.types.is_struct(self.wanted) else None
        types = {field.name: field.type for field in known or ()}
        found = []
        keys = dict(zip(self.shape, matched(list(self.shape), known), strict=True))
        if self.column.name:
            self._check_spelling(keys, list(types))
        for index, (key, name) in enumerate(keys.items()):
            column = replace(
                self.column,
                name=f"{self.column.name}/{name}".removeprefix("/"),
                query=f"SELECT r, struct_extract_at(v, {index + 1}) v FROM ({self.column.query})",
            )
            wanted = types.get(name) if known is not None or self.wanted is None else pa.null()
            pointer = literal("/" + key.replace("~", "~0").replace("/", "~1"))
            written = f"SELECT r, json_extract(j, {pointer}) j FROM ({self.written})"
            value = f"struct_extract_at({self.value}, {index + 1})"
            node = _Node(column, value, self.shape[key], wanted, written, self.unread, self.depth)
            try:
                sql = node.sql()
            except rf.DataError:
                if not self.unread(column.name):
                    raise
                sql = "CAST(NULL AS VARCHAR)"
            found.append((name or f"column{index + 1}", sql))
        return found

    def _packed(self, members: list[tuple[str, str]]) -> str:
        """SQL for an object, with null for the members that the model reads and no object has."""
        named = dict(members)
        if isinstance(self.wanted, pa.StructType):
            named |= {field.name: self._null(field.type) for field in self.wanted if field.name not in named}
        packed = ", ".join(f"{identifier(name)} := {value}" for name, value in named.items())
        return f"CASE WHEN {self.value} IS NOT NULL THEN struct_pack({packed}) END"

    def _null(self, datatype: pa.DataType) -> str:
        [name] = self.column.connection.from_arrow(pa.table({"v": pa.nulls(0, datatype)})).types
        return "CAST(NULL AS {})".format(str(name).replace('"NULL"', "VARCHAR"))

    def _check_spelling(self, keys: dict[str, str], wanted: list[str]) -> None:
        spelled = {name: key for key, name in keys.items()}
        for key, name in itertools.product([key for key, name in keys.items() if name not in wanted], wanted):
            if not misspells(key, name):
                continue
            [(row,)] = self.column.connection.execute(
                f"SELECT min(r) FROM ({self.written}) "
                "WHERE list_contains(json_keys(j), ?) AND NOT list_contains(json_keys(j), ?)",
                [key, spelled.get(name, name)],
            ).fetchall()
            if row is not None:
                raise self.column.refusal(
                    Spelling(1, 1, row, key),
                    f"looks like a misspelling of the absent key {name!r}. Correct it, or give {name!r} as null.",
                )

    def _leaf(self) -> str:
        column, value = self.column, self.value
        if self.wanted is not None and pa.types.is_nested(self.wanted):
            # Nothing but null and {} is written here, or else what follows refuses it.
            if not column.first("s != '{}'"):
                return self._packed([]) if pa.types.is_struct(self.wanted) else self._null(self.wanted)
        elif column.verbatim and self.shape != "JSON":
            return typed(column, value, pa.null() if self.wanted is None else self.wanted, ".")
        if self.shape not in ("VARCHAR", "JSON"):
            column = replace(column, dialect=Dialect(decimal=".", null=column.dialect.null))
        unknown = self.wanted is None or pa.types.is_null(self.wanted)
        # Integers beyond 64 bits have the shape DOUBLE too.
        if unknown and self.shape == "DOUBLE" and column.spellings.keys() & {".", ".?"}:
            if numbers.long_integer(column):
                return value if self.wanted is None else typed(column, value, pa.null(), ".")
            return f"CAST({column.present(value)} AS DOUBLE)"
        if self.wanted is None:
            try:
                return value if self.shape in ("VARCHAR", "JSON") else typed(column, value, pa.null(), ".")
            except rf.DataError:
                return value
        if self.shape == "JSON":
            if nested := column.first("regexp_matches(s, '^[\\[{]') AND s != '{}' AND json_valid(s)"):
                raise column.refusal(nested, "has another shape than this key has elsewhere.", "Give it one shape.")
            column = replace(column, query=f"SELECT r, nullif(v, '{{}}') v FROM ({column.query})")
            value = f"nullif({value}, '{{}}')"
        if pa.types.is_null(self.wanted) and self.shape == "VARCHAR":
            # JSON has a way to write numbers and Booleans, but none for dates.
            found = column.spellings
            numbers.note_quotes(column)
            dated = "date" in found and found["date"].rows > sum(each.rows for each in found.values()) * 0.9
            return dates.moment(column, value) if dated else column.text(value)
        if pa.types.is_null(self.wanted) and self.shape == "NULL":
            return value
        return typed(column, value, self.wanted, ".")
