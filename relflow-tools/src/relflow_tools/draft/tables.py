"""What is known of a database as the draft goes on: its tables, their columns, and the links between them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_data.column_names import is_text
from relflow_data.duckdb_connection import Connection, identifier
from relflow_data.misspelling import suggestion
from relflow_tools.nest.tables.sources import is_number, is_time

Values = NDArray[np.floating[Any]]
Kind = Literal["integer", "number", "text", "boolean", "time"]

#: A table's sample has about this many rows, or this many values if that is less.
_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 2_000_000
#: Longer text is neither a label nor a key.
_LONGEST_LABEL = 100


@dataclass(eq=False)
class Column:
    """`low` and `high` are in seconds for a time. `distinct` may be off by a fifth, unless the column is `unique`.

    Attributes:
        thing: The columns of all tables whose values name the same things as this one's. It is one list for them all.
        planned: Whether it is a time that is known ahead.
        doubt: Why it may not be an input.
    """

    table: "Table"
    name: str
    kind: Kind
    filled: int
    distinct: int
    low: float
    high: float
    unique: bool = False
    thing: "list[Column]" = field(default_factory=list)
    planned: bool = False
    doubt: str | None = None

    def __str__(self) -> str:
        return f"{self.table.name}.{self.name}"

    @property
    def sql(self) -> str:
        return identifier(self.name)

    @property
    def as_number(self) -> str:
        return f"epoch({self.sql})" if self.kind == "time" else f"{self.sql}::DOUBLE"

    @property
    def is_linked(self) -> bool:
        return len(self.thing) > 1

    @property
    def share_filled(self) -> float:
        return self.filled / max(self.table.rows, 1)

    @cached_property
    def values(self) -> Values:
        """In the sample: numbers, seconds or codes of labels, with NaN for null."""
        return as_numbers(self.table.sample[self.name].combine_chunks())


@dataclass(eq=False)
class Lookup:
    """Each row of `child` names at most one row of `parent`. `pairs` has the child's columns and the parent's."""

    pairs: list[tuple[Column, Column]]

    @property
    def child(self) -> "Table":
        return self.pairs[0][0].table

    @property
    def parent(self) -> "Table":
        return self.pairs[0][1].table

    @property
    def columns(self) -> list[Column]:
        return [own for own, _ in self.pairs]

    @property
    def condition(self) -> str:
        """Joins the child as `c` to the parent as `p`."""
        return " AND ".join(f"c.{own.sql} = p.{other.sql}" for own, other in self.pairs)

    def share_found(self) -> float:
        """Of the child's rows that name something."""
        found = f"SELECT count(*) FROM {self.child.view} c SEMI JOIN {self.parent.view} p ON {self.condition}"
        return float(self.child.one(found)[0] / min(each.filled for each in self.columns))

    def __str__(self) -> str:
        return f"{', '.join(each.name for each in self.columns)} -> {self.parent.name}"


@dataclass(frozen=True)
class Reached:
    """A column of a table's own, or one at the end of some lookups."""

    column: Column
    path: tuple[Lookup, ...] = ()


@dataclass(eq=False)
class Table:
    """`view` is its name in DuckDB, and `origin` the keys by which a spec reads it.

    Attributes:
        names: Of all its columns. `columns` are those with single values that could be keys or inputs.
        times: The columns that say when something happens.
        time: When a row came to be.
        lookups: Its links to other tables, and `children` theirs to it.
        until: When its data ends, if that is after its last row.
        note: A comment for its line in the spec.
    """

    connection: Connection
    name: str
    view: str
    origin: dict[str, str]
    rows: int = 0
    names: list[str] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    derive: dict[str, str] = field(default_factory=dict)
    key: list[Column] = field(default_factory=list)
    times: list[Column] = field(default_factory=list)
    time: Reached | None = None
    lookups: list[Lookup] = field(default_factory=list)
    children: list[Lookup] = field(default_factory=list)
    until: Any = None
    note: str = ""
    #: The rows as they were read, with nothing derived.
    first_view: str = ""
    nested: bool = False
    sample: pa.Table = field(default_factory=lambda: pa.table({}), repr=False)

    def __post_init__(self) -> None:
        self.first_view = self.first_view or self.view

    def profile(self) -> None:
        """Takes the sample, and counts in one pass over all rows. A column that can be no input is passed over."""
        described = self.connection.execute(f"DESCRIBE {self.view}").fetchall()
        self.names = [name for name, *_ in described]
        self.nested = any(kind.startswith("STRUCT") and kind.endswith("]") for _, kind, *_ in described)
        kinds = {name: kind for name, given, *_ in described if (kind := _kind(given))}
        measures = ", ".join(["count(*)", *(_measures(identifier(name), kind) for name, kind in kinds.items())])
        self.rows, *found = self.one(f"SELECT {measures} FROM {self.view}")
        every = math.ceil(self.rows / min(_SAMPLE_ROWS, _SAMPLE_VALUES / max(len(kinds), 1))) or 1
        chosen = ", ".join(identifier(name) + "::VARCHAR" * (kind == "text") for name, kind in kinds.items()) or "1"
        rows = self.connection.sql(f"SELECT {chosen} FROM {self.view} QUALIFY hash(row_number() OVER ()) % {every} = 0")
        self.sample = rows.to_arrow_table().rename_columns(list(kinds) or [""])
        self.columns = []
        for (name, kind), (filled, distinct, low, high, whole) in zip(kinds.items(), found, strict=True):
            if filled and not (kind == "text" and high > _LONGEST_LABEL):
                column = Column(self, name, "integer" if kind == "number" and whole else kind, filled, 0, low, high)
                seen = len(self.sample[name].drop_null().unique())
                column.distinct, column.thing = seen if every == 1 else min(max(seen, distinct), filled), [column]
                self.columns.append(column)
                column.unique = column.kind in ("integer", "text") and filled == self.rows and self.is_unique([column])

    def add_derived(self, derive: dict[str, str]) -> None:
        """Adds or replaces columns, as `derive` in a spec does."""
        replaced = ", ".join(identifier(name) for name in derive if name in self.names)
        added = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in derive.items())
        kept = f"* EXCLUDE ({replaced})" if replaced else "*"
        self.connection.execute(f"CREATE TEMP VIEW {self.view}d AS SELECT {kept}, {added} FROM {self.view}")
        self.view, self.derive = f"{self.view}d", self.derive | derive
        self.profile()

    @property
    def own_time(self) -> Column | None:
        """Its time, unless it takes that from another table."""
        return self.time.column if self.time and not self.time.path else None

    @property
    def is_copied(self) -> bool:
        """Whether reading it took more than opening a file."""
        return not self.origin.get("file", "").lower().endswith((".parquet", ".pq"))

    def one(self, query: str) -> tuple[Any, ...]:
        return self.connection.execute(query).fetchall()[0]

    def is_unique(self, columns: Iterable[Column]) -> bool:
        """Whether no two rows agree in these."""
        names = [each.name for each in columns]
        if len(self.sample.group_by(names).aggregate([])) < len(self.sample):
            return False
        repeats = f"SELECT 1 FROM {self.view} GROUP BY {', '.join(map(identifier, names))} HAVING count(*) > 1"
        return len(self.sample) == self.rows or not self.one(f"SELECT EXISTS ({repeats})")[0]

    def find(self, name: str) -> Column | None:
        return next((each for each in self.columns if each.name.lower() == name.lower()), None)

    def column(self, name: str, flag: str) -> Column:
        if (found := self.find(name)) is None:
            offered = suggestion(name, [each.name for each in self.columns])
            raise rf.SchemaError(f"{flag}: {self.name} has no column {name} with single values. {offered}")
        return found

    @property
    def timed(self) -> str:
        """SQL for the rows of a table that has a time, with that in seconds as `_t`."""
        assert self.time is not None
        if not self.time.path:
            return f"(SELECT {self.time.column.as_number} AS _t, * FROM {self.view})"
        lookup = self.time.path[0]
        return f"(SELECT p._t, c.* FROM {self.view} c JOIN {lookup.parent.timed} p ON {lookup.condition})"


def _kind(given: str) -> Kind | None:
    if is_number(given):
        return "number"
    if is_time(given):
        return "time"
    if given == "BOOLEAN":
        return "boolean"
    return "text" if given in ("VARCHAR", "UUID") or (given.startswith("ENUM(") and given.endswith(")")) else None


def _measures(column: str, kind: Kind) -> str:
    number = {"time": f"epoch({column})", "text": f"length({column}::VARCHAR)"}.get(kind, f"{column}::DOUBLE")
    high = f"avg({number})" if kind == "text" else f"max({number})"
    whole = f"bool_and({number} = trunc({number}) AND isfinite({number}))" if kind == "number" else "false"
    return f"row(count({column}), approx_count_distinct({column}), min({number}), {high}, {whole})"


def as_numbers(values: pa.Array) -> Values:
    """Numbers, seconds or codes of labels, with NaN for null."""
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return as_numbers(values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6
    if is_text(values.type):
        values = values.dictionary_encode().indices
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def table_named(tables: Iterable[Table], name: str, flag: str) -> Table:
    known = {each.name.lower(): each for each in tables}
    if name.lower() not in known:
        raise rf.SchemaError(f"{flag}: there is no table {name}. {suggestion(name, [t.name for t in known.values()])}")
    return known[name.lower()]
