"""Loads the tables into DuckDB, with their lookups, derived columns and filters, and notes what is wrong in them."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_tools.nesting.bare_dates import bare_dates
from relflow_tools.nesting.clock import Clock
from relflow_tools.nesting.expressions import column, parse, quote
from relflow_tools.nesting.keys import KEPT, SHORTENED, long_numbers, lost_digits, rounded
from relflow_tools.nesting.origins import File, Origin
from relflow_tools.nesting.parts import Memory
from relflow_tools.nesting.sources import Read, Source, family, is_number, matching, present
from relflow_tools.nesting.spec import Spec, Table, closest
from relflow_tools.nesting.workspace import Workspace, blaming
from relflow_tools.reading import check_names
from relflow_tools.reading.engine import scratch
from relflow_tools.roles import SourceTable

_RESERVED = "column names that start with _rf_ are reserved. Rename the column."


class Database(Workspace):
    """A workspace with the tables of a spec, each loaded when it is first asked for."""

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, spec: Spec, origins: Mapping[str, Origin], memory: Memory
    ) -> None:
        super().__init__(connection, memory)
        self.spec, self.origins, self.clock = spec, origins, Clock()
        self._read_once: dict[Hashable, str] = {}
        self._offered: dict[str, dict[str, str]] = {}
        self._as_read: dict[str, str] = {}
        self._exact: set[Read] = set()
        self._sources: dict[str, Source | None] = {}

    def source(self, name: str, place: str) -> Source:
        if name not in self.spec.tables:
            raise rf.SchemaError(f"{place}: there is no table {name}. {closest(name, self.spec.tables)}")
        if name not in self._sources:
            self._sources[name] = None
            with blaming(f"tables.{name}"), scratch(self.connection):
                self._sources[name] = self._load(name, self.spec.tables[name], f"tables.{name}")
        if (source := self._sources[name]) is None:
            raise rf.SchemaError(f"{place}: the lookups of {name} lead back to it. Remove one of them.")
        return source

    def source_tables(self) -> dict[str, SourceTable]:
        """How each table was read. Ask before `keep_only`."""
        identities, found = [origin.identity for origin in self.origins.values()], {}
        for name, rows in self._as_read.items():
            origin, schema = self.origins[name], self.connection.sql(f"FROM {rows} LIMIT 0").to_arrow_table().schema
            found[name] = SourceTable.of(
                schema.remove(schema.get_field_index("_rf_row")),
                identities.index(origin.identity),
                origin.dialect if isinstance(origin, File) and origin.textual else None,
            )
        return found

    def keys(self, a: Source, b: Source, by: Mapping[str, str], place: str) -> dict[str, str]:
        """Checks that columns of `a` can be compared with those of `b`. DuckDB would let 007 equal 7."""
        pairs = {column(left, a.columns, place): column(right, b.columns, place) for left, right in by.items()}
        self.check_exact(a, pairs, place)
        self.check_exact(b, pairs.values(), place)
        for left, right in pairs.items():
            one, other = family(a.columns[left]), family(b.columns[right])
            if one != other:
                raise rf.DataError(
                    f"{place}: {a.name}.{left} is {one}, but {b.name}.{right} is {other}. List the column under "
                    "text: in both tables to match it as it is written, or cast one under derive:."
                )
        return pairs

    def check_exact(self, source: Source, key: Iterable[str], place: str) -> None:
        """Refuses a key that has lost digits, in its file or on its way from there."""
        for name in key:
            made = Read(source.name, source.unfiltered, name, source.columns[name])
            sources = sorted(source.made_from.get(name, ()), key=lambda each: each.name)
            for read in (*sources, made) if name in source.spec.derive else sources:
                # A day or a class that is derived from a huge number does not keep its digits.
                kept = long_numbers(source.unfiltered, name) if name in source.spec.derive else KEPT
                self._check_exact(read, kept, place)

    def _check_exact(self, read: Read, kept: str, place: str) -> None:
        """The query `kept` has a row if the key keeps the digits of `read`."""
        if read in self._exact:
            return
        if not (value := self._rounded(read)):
            self._exact.add(read)
        elif self.connection.execute(kept).fetchall():
            raise lost_digits(place, f"{read.table}.{read.name}", value)

    def _rounded(self, read: Read) -> str | None:
        origin, rows, kind = self.origins[read.table], read.rows, read.kind
        if found := rounded(self.connection, rows, read.name, kind):
            return found
        as_read = is_number(kind) and rows == self._read_once.get(read.table)
        largest = f"SELECT bool_or(abs({quote(read.name)}::DOUBLE) >= {SHORTENED}) FROM {rows}"
        if as_read and isinstance(origin, File) and origin.textual and self.value(largest):
            # Only the text tells 1.23457E+11 from 123457000000.
            origin.read(self.connection, pa.schema({read.name: pa.string()})).create_view("_rf_text")
            return rounded(self.connection, "_rf_text", read.name, "VARCHAR")
        return None

    def orphans(self, rows: str, a: Source, b: Source, pairs: Mapping[str, str], place: str) -> None:
        lost = f"(FROM {rows} WHERE {present(pairs)}) a ANTI JOIN {b.unfiltered} b ON {matching(pairs)}"
        self.note("orphan_rows", place, lost, f"rows of {a.name} whose {', '.join(pairs)} is not in {b.name}", pairs)

    def unique(self, rows: str, name: str, key: list[str], order: str, place: str) -> str:
        """The first row of each key."""
        names = ", ".join(key)
        self.note(
            "missing_keys", place, f"{rows} WHERE NOT ({present(key)})", f"rows of {name} left out for no {names}"
        )
        rank = f"row_number() OVER (PARTITION BY {', '.join(map(quote, key))} ORDER BY {order})"
        ranked = f"SELECT * FROM {rows} WHERE {present(key)} QUALIFY {rank}"
        message = f"rows of {name} left out for repeating an earlier row's {names}"
        self.note("duplicate_keys", place, f"({ranked} > 1) a", message, key)
        return self.store(f"{ranked} = 1")

    def _read(self, name: str, table: Table, place: str) -> str:
        """The table's rows as its origin has them, with `_rf_row`."""
        origin = self.origins[name]
        # A database may give its rows in another order the next time, and a stream gives them once.
        once = name if isinstance(origin, File) else ("origin", origin.identity)
        if once not in self._read_once:
            read = origin.read(self.connection)
            if any(each.lower().startswith("_rf_") for each in read.columns):
                raise rf.DataError(f"{place}: {_RESERVED}")
            text = [column(each, read.columns, f"{place}.text") for each in table.text]
            if text and isinstance(origin, File) and origin.textual:
                # The null type leaves a column's type to the reader.
                types = pa.schema([(each, pa.string() if each in text else pa.null()) for each in read.columns])
                read = origin.read(self.connection, types)
            read.create_view("_rf_file")
            # A lookup takes whole rows.
            looked_up = {each for other in self.spec.tables.values() for each in other.lookup if each in self.origins}
            whole = any(self.origins[each].identity == origin.identity for each in looked_up)
            chosen = "".join(
                f"{quote(each)}, " for each in (read.columns if whole else self.spec.mentioned(read.columns))
            )
            rows = self._read_once[once] = self.store(f"SELECT {chosen}row_number() OVER () AS _rf_row FROM _rf_file")
            self._offered[rows] = self.columns("_rf_file")
        return self._read_once[once]

    def _load(self, name: str, table: Table, place: str) -> Source:
        if any(each.lower().startswith("_rf_") for each in (*table.derive, *table.lookup)):
            raise rf.DataError(f"{place}: {_RESERVED}")
        origin, rows = self.origins[name], self._read(name, table, place)
        read, self._as_read[name] = self._offered[rows], rows
        check_names(dict.fromkeys([*read, *table.lookup, *table.derive]), f"{place}, with its lookup and derive,")
        made_from = {each: frozenset([Read(name, rows, each, kind)]) for each, kind in read.items()}
        for each in {column(each, read, f"{place}.text") for each in table.text}:
            rows = self.store(f"SELECT * REPLACE ({quote(each)}::VARCHAR AS {quote(each)}) FROM {rows}", "VIEW")
        bare = (
            bare_dates(self, rows, origin) if self.spec.cutoffs and isinstance(origin, File) and origin.textual else {}
        )

        def source() -> Source:
            return Source(name, rows, rows, read | self.columns(rows), table, origin.identity, bare, made_from)

        late = [other for other, by in table.lookup.items() if by.keys() & table.derive.keys()]
        for other in table.lookup:
            rows = rows if other in late else self._look_up(source(), other, f"{place}.lookup.{other}")
        for derived, given in table.derive.items():
            with blaming(at := f"{place}.derive.{derived}"):
                parsed = parse(self.connection, given, source().columns, at)
                rows = self._with(f"{rows} a", self.columns(rows), derived, parsed.sql)
            inherited = [bare[each] for each in sorted(parsed.columns) if each in bare]
            used = parsed.columns | parsed.members
            made_from[derived] = frozenset().union(*(made_from.get(each, ()) for each in used))
            bare.pop(derived, None)
            if inherited and self.columns(rows)[derived].startswith("TIMESTAMP"):
                bare[derived] = inherited[0]
        for other in late:
            rows = self._look_up(source(), other, f"{place}.lookup.{other}")
        rows = self.store(f"FROM {rows}") if table.derive or table.lookup else rows
        whole = source()
        if table.where:
            condition = parse(self.connection, table.where, whole.columns, f"{place}.where").sql
            rows = self.store(f"FROM {rows} WHERE {condition}", "VIEW")
            self.note(
                "filtered_rows", place, f"{whole.sql} WHERE {condition} IS NOT TRUE", f"rows of {name} filtered out"
            )
        if table.key:
            key = [column(each, whole.columns, f"{place}.key") for each in table.key]
            self.check_exact(whole, key, f"{place}.key")
            time = f"{quote(column(table.time, whole.columns, f'{place}.time'))}, " if table.time else ""
            rows = self.unique(rows, name, key, f"{time}_rf_row", place)
        return dataclasses.replace(whole, sql=rows)

    def _with(self, rows: str, columns: Iterable[str], name: str, sql: str) -> str:
        """Adds a column to the table called `a`, or replaces one."""
        replaced = f"EXCLUDE ({quote(name)})" if name.lower() in map(str.lower, columns) else ""
        return self.store(f"SELECT a.* {replaced}, {sql} AS {quote(name)} FROM {rows}", "VIEW")

    def _look_up(self, source: Source, name: str, place: str) -> str:
        other = self.source(name, place)
        # A row that takes its time from the row that it looks up is seen no earlier than that one.
        inherits = (source.spec.time or "").lower() == f"{name}.{other.spec.time}".lower()
        if other.spec.time and self.spec.cutoffs and not inherits:
            raise rf.SchemaError(
                f"{place}: {name} has a time, so a lookup could see past the cutoff. Use latest: instead, "
                f"or give {source.name} the time: {name}.{other.spec.time}."
            )
        if name.lower() in map(str.lower, source.columns) or not source.spec.lookup[name]:
            raise rf.SchemaError(f"{place}: a lookup needs a key, and a table that is not named as a column here is.")
        pairs = self.keys(source, other, source.spec.lookup[name], place)
        rows = self.unique(other.sql, name, list(pairs.values()), "_rf_row", place)
        message = f"rows of {source.name} with no {', '.join(pairs)} to look up"
        self.note("missing_keys", place, f"{source.sql} WHERE NOT ({present(pairs)})", message)
        self.orphans(source.sql, source, other, pairs, place)
        packed = ", ".join(f"{quote(each)} := b.{quote(each)}" for each in other.columns)
        rows = self._with(f"{source.sql} a LEFT JOIN {rows} b ON {matching(pairs)}", (), name, f"struct_pack({packed})")
        times = self.spec.time_names()
        for each in other.columns:
            dotted = f"{name}.{each}"
            source.made_from[dotted.lower()] = other.made_from.get(each, frozenset())
            # A time is a column of its own, which other steps then treat as any other.
            if any(f".{time}".endswith(f".{dotted.lower()}") for time in times):
                check_names([*source.columns, dotted], place)
                rows = self._with(f"{rows} a", (), dotted, f"a.{quote(name)}.{quote(each)}")
                source.bare.update({dotted: other.bare[each]} if each in other.bare else {})
        return rows
