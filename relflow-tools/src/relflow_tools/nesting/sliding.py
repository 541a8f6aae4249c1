"""Aggregates over windows that overlap, as those of one busy entity do, without visiting each window's rows.

DuckDB's window operator combines partial results in a tree, so a window costs the logarithm of its length.
"""

from relflow_tools.nesting.expressions import aggregates_apart
from relflow_tools.nesting.parts import by_length
from relflow_tools.nesting.workspace import Workspace
from relflow_tools.reading.engine import Connection

#: The windows that a row must lie in, on average, before sliding pays for its sort.
OVERLAP = 32
#: The aggregates whose partial results have a fixed size, and do not depend on the order of rows.
_COMBINABLE = {
    *("count", "count_star", "count_if", "countif", "sum", "fsum", "avg", "mean", "min", "max", "bool_and", "bool_or"),
    *("stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"),
}


def aggregate(database: Workspace, rows: str, value: str, ranges: str, *, own: bool) -> str:
    """A table of `_rf_id` and `_rf_target`, for the ranges that hold any row."""
    size = database.memory.rows(len(database.columns(rows)))
    visits = (
        f"SELECT sum(_rf_high + 1 - _rf_low) > {OVERLAP} * (count(*) + (SELECT count(*) FROM {rows})) FROM {ranges}"
    )
    if database.value(visits) and (sliding := Sliding.of(database.connection, value)):
        same = "r._rf_row = p._rf_own" if own else "false"
        inside = "CASE WHEN r._rf_seq BETWEEN p._rf_low AND p._rf_high THEN r._rf_seq END"
        return database.in_parts(
            f"(SELECT p.*, {inside} AS _rf_self FROM {ranges} p LEFT JOIN {rows} r ON {same})",
            f"_rf_low // {size}",
            lambda some, covered: sliding.query(some, f"(FROM {rows} WHERE {covered})"),
        )
    return database.in_parts(
        ranges,
        by_length(size),
        lambda some, covered: (
            f"SELECT _rf_id, {value} AS _rf_target "
            f"FROM (SELECT _rf_id, _rf_own, unnest(range(_rf_low, _rf_high + 1)) AS _rf_member FROM {some}) "
            f"JOIN (FROM {rows} WHERE {covered}) ON _rf_seq = _rf_member "
            f"{'WHERE _rf_row != _rf_own' if own else ''} GROUP BY _rf_id"
        ),
    )


class Sliding:
    """`value` is SQL over the columns `_rf_aggregate0` and so on, which are the results of `calls`."""

    def __init__(self, value: str, calls: list[str]) -> None:
        self.value, self.calls = value, calls

    @classmethod
    def of(cls, connection: Connection, sql: str) -> "Sliding | None":
        found = aggregates_apart(connection, sql, _COMBINABLE)
        return cls(*found) if found else None

    def query(self, ranges: str, rows: str) -> str:
        """`_rf_id` and `_rf_target` of the `ranges` that hold any of `rows`, besides their own row `_rf_self`."""
        # A range that holds its own row is worked out at that row, which the frame can then exclude.
        inside = self._framed(
            f"SELECT r.*, p._rf_id, p._rf_low, p._rf_high FROM {rows} r LEFT JOIN {ranges} p ON p._rf_self = r._rf_seq",
            "coalesce(_rf_seq - _rf_low, 0) PRECEDING AND coalesce(_rf_high - _rf_seq, 0) FOLLOWING "
            "EXCLUDE CURRENT ROW",
        )
        # Any other is put after the last row, and looks back from there.
        after = self._framed(
            f"FROM {rows} UNION ALL BY NAME SELECT _rf_id, _rf_low, _rf_high, "
            f"(SELECT max(_rf_seq) FROM {rows}) + row_number() OVER () AS _rf_seq FROM {ranges} WHERE _rf_self IS NULL",
            "coalesce(_rf_seq - _rf_low, 0) PRECEDING AND coalesce(_rf_seq - _rf_high, 0) PRECEDING",
        )
        return f"{inside} UNION ALL {after}"

    def _framed(self, rows: str, frame: str) -> str:
        calls = "".join(f", {call} OVER w AS _rf_aggregate{number}" for number, call in enumerate(self.calls))
        return (
            f"SELECT _rf_id, {self.value} AS _rf_target FROM (SELECT _rf_id, count(*) OVER w AS _rf_count{calls} "
            f"FROM ({rows}) WINDOW w AS (ORDER BY _rf_seq ROWS BETWEEN {frame})) "
            "WHERE _rf_id IS NOT NULL AND _rf_count > 0"
        )
