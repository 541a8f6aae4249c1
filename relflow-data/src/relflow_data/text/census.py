"""Counts of the values of many columns, so that a question about one is answered for all in one query."""

from collections import defaultdict
from dataclasses import dataclass

from relflow_data.duckdb_connection import Connection, literal, stored


@dataclass(frozen=True)
class Spelling:
    """The values of a column that are spelled in one way, and the first of them."""

    rows: int
    distinct: int
    row: int
    value: str


class Census:
    """`counts` is a table of each column `c`'s distinct values `v`, with their counts `n` and their first rows `r`.

    `present` is SQL that makes `v` a value `s` or null, and `kind` is SQL that names the way in which `s` is spelled.
    """

    def __init__(self, connection: Connection, counts: str, present: str, kind: str) -> None:
        self._connection, self._counts = connection, counts
        words = f"SELECT v, {present} s FROM (SELECT DISTINCT v FROM {counts})"
        self._words = stored(connection, f"SELECT v, s, {kind} k FROM ({words}) WHERE s IS NOT NULL")
        self._asked: dict[tuple[str, str | None], tuple[set[str], dict[int, dict[str, Spelling]]]] = {}
        self._spellings: dict[int, dict[str, Spelling]] = defaultdict(dict)
        self._count("true", None, self._spellings)

    def spellings(self, column: int) -> dict[str, Spelling]:
        return self._spellings[column]

    def first(self, column: int, condition: str, beside: str | None = None) -> Spelling | None:
        """A column's values `s` that meet a condition and, with `beside`, for which it also has that other value."""
        kinds, answers = self._asked.setdefault((condition, beside), (set(), defaultdict(dict)))
        # A question about dates is not put to a million numbers.
        if new := self.spellings(column).keys() - kinds:
            self._count(
                f"CASE WHEN k IN ({', '.join(map(literal, sorted(new)))}) THEN {condition} END", beside, answers
            )
            kinds |= new
        if not (found := answers[column].values()):
            return None
        earliest = min(found, key=lambda each: each.row)
        rows, distinct = sum(each.rows for each in found), sum(each.distinct for each in found)
        return Spelling(rows, distinct, earliest.row, earliest.value)

    def _count(self, condition: str, beside: str | None, into: dict[int, dict[str, Spelling]]) -> None:
        words = stored(self._connection, f"FROM {self._words} WHERE {condition}") if condition != "true" else None
        values = f"{self._counts} JOIN {words or self._words} USING (v)"
        if beside:
            others = f"SELECT c other_c, s other_s FROM {self._counts} JOIN {self._words} USING (v)"
            values += f" SEMI JOIN ({others}) ON c = other_c AND other_s = {beside}"
        if not words or self._connection.execute(f"FROM {words} LIMIT 1").fetchall():
            for column, kind, *counts in self._connection.execute(
                f"SELECT c, k, sum(n), count(*), min(r), arg_min(s, r) FROM {values} GROUP BY c, k"
            ).fetchall():
                into[column][kind] = Spelling(*counts)
        if words:
            self._connection.execute(f"DROP TABLE {words}")
