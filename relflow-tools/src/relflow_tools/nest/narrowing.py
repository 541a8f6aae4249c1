"""Narrows each level's rows to those that the events from `--at` on can reach, before they are stored and sorted.

Tables stay whole, as views, so every fact and refusal that is taken from one is that of a full run. A level may keep
rows that no record holds, since its ranges still choose among them.
"""

from dataclasses import dataclass
from datetime import datetime

from relflow_data.duckdb_connection import literal
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.spec import Period
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database

#: The most pairs of a row and a cutoff that are looked at to narrow a level. Beyond that, it keeps more rows.
MAX_PAIRS = 2_000_000
#: DuckDB finds at most a million of the latest times of a key.
_MAX_LAST = 100_000
#: How many times `last` rows are tried, where a filter that depends on the cutoff may leave some out.
_SPARE = 8


@dataclass(frozen=True)
class NewEvents:
    """The records' own rows."""

    since: datetime | float

    def narrowed(self, database: Database, rows: str, view: AsOf, link: Period, condition: str | None) -> str:
        return database.store(f"FROM {rows} WHERE _rf_time >= {database.clock.moment(self.since, '--at')}")


@dataclass(frozen=True)
class Reach:
    """What a level's parents can ask of it.

    Attributes:
        cutoffs: A table of each `_rf_at` and `_rf_until` at which they ask.
        parents: A table of their rows, whose values at a cutoff `above` gives.
        last: How many rows each keeps, if that is limited.
    """

    cutoffs: str
    parents: str
    above: AsOf
    last: int | None
    place: str

    def narrowed(self, database: Database, rows: str, view: AsOf, link: Period, condition: str | None) -> str:
        """A table of those `rows` that may be needed. They have `_rf_known`, and must pass `condition` at a cutoff."""
        rows = self._of_parents(database, rows, link)
        if link.window:
            start = f"_rf_at - {database.clock.span(link.window, f'{self.place}.window')}"
            rows = f"(FROM {rows} WHERE _rf_known >= {_earliest(database, start, self.cutoffs)})"
        if not (self.last and link.time and self.last * _SPARE < _MAX_LAST):
            return database.store(f"FROM {rows}")
        # One more, as the event's own row may have to go.
        count, keys = self.last + 1, ", ".join(map(quote, link.by))
        near = self._latest(database, rows, keys, count * _SPARE if condition else count)
        if not condition:
            return near
        if not self._affords(database, near):
            return database.store(f"FROM {rows}")
        # A key's earlier rows are needed after all if too few of these pass at some cutoff.
        passing = f"FROM {self._at_cutoffs(near, view)} WHERE _rf_known < _rf_until AND {condition}"
        enough = f"SELECT {keys} FROM ({passing}) GROUP BY {keys}, _rf_at HAVING count(*) >= {count}"
        full = database.store(
            f"SELECT {keys} FROM ({enough}) GROUP BY ALL HAVING count(*) = (SELECT count(*) FROM {self.cutoffs})"
        )
        return database.store(
            f"FROM {near} SEMI JOIN {full} USING ({keys}) UNION ALL FROM {rows} ANTI JOIN {full} USING ({keys})"
        )

    def _of_parents(self, database: Database, rows: str, link: Period) -> str:
        """The rows whose keys some parent has at some cutoff."""
        keys = {name: self.above.parse(quote(theirs), self.place) for name, theirs in link.by.items()}
        parents = self.parents
        if changing := [name for name, key in keys.items() if self.above.changes(key)]:
            if self._affords(database, parents):
                parents = self._at_cutoffs(parents, self.above)
            else:
                keys = {name: key for name, key in keys.items() if name not in changing}
        if not keys:
            return rows
        values = ", ".join(f"{self.above.sql(key)} AS _rf_key{number}" for number, key in enumerate(keys.values()))
        same = " AND ".join(f"{quote(name)} = _rf_key{number}" for number, name in enumerate(keys))
        return f"(FROM {rows} SEMI JOIN {database.store(f'SELECT DISTINCT {values} FROM {parents}')} ON {same})"

    def _latest(self, database: Database, rows: str, keys: str, count: int) -> str:
        """A table of each key's last `count` rows before the first cutoff, those that tie with them, and all later."""
        first = _earliest(database, "_rf_until", self.cutoffs)
        start = f"coalesce(list_min(max(_rf_known, {count}) FILTER (_rf_known < {first})), {first})"
        starts = database.store(f"SELECT {keys}, {start} AS _rf_start FROM {rows} GROUP BY ALL")
        # A constant bound is applied before the table's lookups are.
        recent = f"(FROM {rows} WHERE _rf_known >= {_earliest(database, '_rf_start', starts)})"
        return database.store(f"SELECT a.* FROM {recent} a JOIN {starts} USING ({keys}) WHERE _rf_known >= _rf_start")

    def _at_cutoffs(self, rows: str, view: AsOf) -> str:
        return view.joined(f"(FROM {rows} CROSS JOIN {self.cutoffs})")

    def _affords(self, database: Database, rows: str) -> bool:
        pairs: int = database.value(f"SELECT (SELECT count(*) FROM {rows}) * (SELECT count(*) FROM {self.cutoffs})")
        return pairs <= MAX_PAIRS


def _earliest(database: Database, time: str, rows: str) -> str:
    """The least `time` of the rows, as a constant."""
    found = database.value(f"SELECT min({time})::VARCHAR FROM {rows}")
    return f"{literal(found) if found else 'NULL'}::TIMESTAMP"
