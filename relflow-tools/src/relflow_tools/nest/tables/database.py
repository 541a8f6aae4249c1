"""Loads the tables into DuckDB, with their lookups, derived columns and filters, and notes what is wrong in them."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from datetime import datetime

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_data.column_names import check_names
from relflow_data.duckdb_connection import scratch
from relflow_data.misspelling import suggestion
from relflow_data.roles import EDITION, SourceTable
from relflow_tools.nest.expressions import Expression, column, parse, quote
from relflow_tools.nest.memory import Memory
from relflow_tools.nest.rounded_keys import KEPT, SHORTENED, long_numbers, lost_digits, rounded
from relflow_tools.nest.spec import Spec, Table
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.bare_dates import bare_dates
from relflow_tools.nest.tables.corrections import corrected, without_repeats
from relflow_tools.nest.tables.origins import File, Origin
from relflow_tools.nest.tables.row_times import check_typed, row_times
from relflow_tools.nest.tables.sources import (
    Column,
    Lookup,
    Read,
    Scope,
    Source,
    family,
    is_number,
    is_time,
    matching,
    present,
)
from relflow_tools.nest.workspace import Workspace, blaming

_RESERVED = "column names that start with _rf_ are reserved. Rename the column."


class Database(Workspace):
    """A workspace with the tables of a spec, each loaded when it is first asked for.

    If only the events `since` some time get records, lookups and derived columns are left as views, and each level
    stores the rows that it can reach.
    """

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        spec: Spec,
        origins: Mapping[str, Origin],
        memory: Memory,
        edition: int = EDITION,
        since: datetime | float | None = None,
    ) -> None:
        super().__init__(connection, spec, memory, edition)
        self.origins, self.since = origins, since
        self._read_once: dict[Hashable, str] = {}
        self._offered: dict[str, dict[str, str]] = {}
        self._as_read: dict[str, str] = {}
        self._exact: set[tuple[str, str]] = set()
        self._sources: dict[str, Source | None] = {}

    def set_clock(self) -> None:
        """Finds whether times are plain numbers, which says what is a time, before any column is taken for one."""
        for name, time in self.spec.times():
            if self.delays_values and self.can_read(name):
                self._meet(self.source(name, "tables"), time)
                return

    def _meet(self, source: Source, time: str) -> None:
        kinds = {each.lower(): kind for each, kind in source.columns.items()}
        if is_number(kind := kinds.get(time.lower(), "")) or is_time(kind):
            self.clock.meet(f"{source.name}.{time}", is_number(kind), f"tables.{source.name}")

    def source(self, name: str, place: str) -> Source:
        if name not in self.spec.tables:
            raise rf.SchemaError(f"{place}: there is no table {name}. {suggestion(name, self.spec.tables)}")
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
                check_typed(self, a, left, place)
                check_typed(self, b, right, place)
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
        if (read.rows, read.name) in self._exact:
            return
        if not (value := self._rounded(read)):
            self._exact.add((read.rows, read.name))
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

    def note_lookups(self, source: Source, rows: str) -> None:
        """Counts those of the source's `rows` that find nothing to look up."""
        for each in source.scope.values():
            if isinstance(each, Lookup):
                self._note_lookup(source, rows, each)

    def _note_lookup(self, source: Source, rows: str, lookup: Lookup) -> None:
        place = f"tables.{source.name}.lookup.{lookup.other.name}"
        message = f"rows of {source.name} with no {', '.join(lookup.keys)} to look up"
        self.note("missing_keys", place, f"{rows} WHERE NOT ({present(lookup.keys)})", message)
        self.orphans(rows, source, lookup.other, lookup.keys, place)

    def can_read(self, name: str) -> bool:
        """Whether a table, and all that it looks up, is at hand. One that only targets use need not be."""
        names = [name]
        for each in names:
            origin = self.origins.get(each)
            if origin is None or (isinstance(origin, File) and not origin.path.exists()):
                return False
            names += [other for other in self.spec.tables[each].lookup if other not in names]
        return True

    def with_key(self, source: Source, key: list[str], place: str) -> Source:
        """The source, with only the rows that have the key."""
        message = f"rows of {source.name} left out for no {', '.join(key)}"
        self.note("missing_keys", place, f"{source.sql} WHERE NOT ({present(key)})", message)
        return dataclasses.replace(source, sql=self.store(f"FROM {source.sql} WHERE {present(key)}", "VIEW"))

    def _read(self, name: str, table: Table, place: str) -> str:
        """The table's rows as its origin has them, with `_rf_row`."""
        origin = self.origins[name]
        # Tables share their origin's rows, unless each says in its own way how text is to be read.
        once = name if isinstance(origin, File) and origin.textual else ("origin", origin.identity)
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
            for other, same in self.origins.items():
                if same.identity == origin.identity:
                    self.zones |= {(other, each): zone for each, zone in origin.zones.items()}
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

        scope: Scope = {each.lower(): Column(each, each, kind) for each, kind in (read | self.columns(rows)).items()}

        as_read = rows

        def source() -> Source:
            return Source(
                name, rows, rows, as_read, read | self.columns(rows), table, origin.identity, bare, made_from, scope
            )

        late = [other for other, by in table.lookup.items() if by.keys() & table.derive.keys()]
        for other in table.lookup:
            rows = rows if other in late else self._look_up(source(), other, f"{place}.lookup.{other}")
        for number, (derived, given) in enumerate(table.derive.items()):
            with blaming(at := f"{place}.derive.{derived}"):
                parsed = parse(self.connection, given, source().columns, at)
                rows = self._derive(rows, scope, derived, parsed, f"_rf_replaced{number}")
            inherited = [bare[each] for each in sorted(parsed.columns) if each in bare]
            used = parsed.columns | {".".join(path) for path in parsed.paths if len(path) > 1}
            made_from[derived] = frozenset().union(*(made_from.get(each, ()) for each in used))
            bare.pop(derived, None)
            if inherited and self.columns(rows)[derived].startswith("TIMESTAMP"):
                bare[derived] = inherited[0]
        for other in late:
            rows = self._look_up(source(), other, f"{place}.lookup.{other}")
        rows = self.store(f"FROM {rows}") if (table.derive or table.lookup) and self.since is None else rows
        loaded = source()
        for each in table.planned:
            column(each, loaded.columns, f"{place}.planned")
        if table.where:
            loaded = self._filtered(loaded, parse(self.connection, table.where, loaded.columns, f"{place}.where"))
        if not table.key:
            return loaded
        key = [column(each, loaded.columns, f"{place}.key") for each in table.key]
        self.check_exact(loaded, key, f"{place}.key")
        return corrected(self, self.with_key(loaded, key, place), key, place)

    def _filtered(self, source: Source, where: Expression) -> Source:
        # This may be the table that `set_clock` is loading, and its filter may read a time that is a plain number.
        if self.delays_values and (time := next((t for name, t in self.spec.times() if name == source.name), None)):
            self._meet(source, time)
        if AsOf(self, source, source.spec.time).changes(where):
            return dataclasses.replace(source, where=where)
        message = f"rows of {source.name} filtered out"
        self.note("filtered_rows", f"tables.{source.name}", f"{source.sql} WHERE {where.sql} IS NOT TRUE", message)
        return dataclasses.replace(source, sql=self.store(f"FROM {source.sql} WHERE {where.sql}", "VIEW"))

    def _derive(self, rows: str, scope: Scope, name: str, expression: Expression, spare: str) -> str:
        """Adds a column. One that it replaces is kept as `spare`, since its value at an earlier moment needs that."""
        kept = "*"
        if (replaced := scope.get(name.lower())) and name.lower() in map(str.lower, self.columns(rows)):
            kept = f"* EXCLUDE ({quote(name)})" + (f", {quote(name)} AS {spare}" if self.delays_values else "")
            replaced.stored = spare
        rows = self.store(f"SELECT {kept}, {expression.sql} AS {quote(name)} FROM {rows} a", "VIEW")
        scope[name.lower()] = Column(name, name, self.columns(rows)[name], expression, dict(scope))
        return rows

    def _look_up(self, source: Source, name: str, place: str) -> str:
        other = self.source(name, place)
        if name.lower() in map(str.lower, source.columns) or not source.spec.lookup[name]:
            raise rf.SchemaError(f"{place}: a lookup needs a key, and a table that is not named as a column here is.")
        pairs = self.keys(source, other, source.spec.lookup[name], place)
        first, versions = self._rows_to_look_up(other, list(pairs.values()), place)
        lookup = Lookup(name, self.unique_name("hidden"), other, pairs, dict(source.scope), versions)
        if self.since is None:
            self._note_lookup(source, source.sql, lookup)
        packed = {quote(name): list(map(quote, other.columns))}
        if self.delays_values:
            stored = self.connection.sql(f"FROM {first}").columns
            packed[lookup.hidden] = [each for each in stored if each.startswith("_rf_")]
        structs = ", ".join(
            f"struct_pack({', '.join(f'{each} := b.{each}' for each in members)}) AS {struct}"
            for struct, members in packed.items()
        )
        rows = self.store(f"SELECT a.*, {structs} FROM {source.sql} a LEFT JOIN {first} b ON {matching(pairs)}", "VIEW")
        source.scope[name.lower()] = lookup
        times = {time.lower() for _, time in self.spec.times()}
        for each in other.columns:
            dotted = f"{name}.{each}"
            source.made_from[dotted.lower()] = other.made_from.get(each, frozenset())
            # A time is a column of its own, which other steps then treat as any other.
            if any(f".{time}".endswith(f".{dotted.lower()}") for time in times):
                check_names([*source.columns, dotted], place)
                member = parse(self.connection, f"{quote(name)}.{quote(each)}", [name], place)
                rows = self._derive(rows, source.scope, dotted, member, "")
                source.bare.update({dotted: other.bare[each]} if each in other.bare else {})
        return rows

    def _rows_to_look_up(self, other: Source, key: list[str], place: str) -> tuple[str, str | None]:
        """One row for each key, and the table of all their versions if a later one may replace it."""
        rows, repeats = other.sql, other.corrected
        if set(map(str.lower, key)) != set(map(str.lower, other.spec.key)):
            rows, repeats = without_repeats(self, self.with_key(other, key, place), key, place)
        if other.spec.time is None or self.edition == 1:
            return rows, None
        if self.delays_values:
            known = row_times(self, other, other.spec.time, f"tables.{other.name}").known
            rows = self.store(f"SELECT *, {known} AS _rf_since FROM {rows}", "TABLE" if repeats else "VIEW")
        if not repeats:
            return rows, None
        order = quote(other.spec.time) + ("" if self.delays_values else " DESC")
        rank = f"row_number() OVER (PARTITION BY {', '.join(map(quote, key))} ORDER BY {order})"
        return self.store(f"FROM {rows} QUALIFY {rank} = 1"), rows if self.delays_values else None
