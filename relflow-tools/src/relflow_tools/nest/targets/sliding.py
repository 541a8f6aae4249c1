"""Aggregates over windows that overlap, as those of one busy entity do, without visiting each window's rows.

There are two ways. DuckDB's window operator combines partial results in a tree, so a window costs the logarithm of
its length. An aggregate that it cannot combine is given only the rows that matter: those that pass its FILTER, and
for DISTINCT the first with each value.
"""

import re
from collections.abc import Callable
from functools import partial

from relflow_tools.nest.memory import by_length
from relflow_tools.nest.targets.aggregate_calls import Call, calls_apart
from relflow_tools.nest.workspace import Workspace

#: The windows that a row must lie in, on average, before sliding pays for its sort.
OVERLAP = 32
#: The aggregates that DuckDB's window operator computes from a tree.
_IN_TREE = {
    *("count", "count_star", "count_if", "countif", "sum", "fsum", "avg", "mean", "min", "max", "bool_and", "bool_or"),
    *("stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"),
}
_QUANTILES = {"median", "quantile", "quantile_cont", "quantile_disc"}
#: About what those trees keep for one row and one aggregate, counted in values.
_TREE_VALUES = 8
#: The fewest rows that a part spans. DuckDB finds a frame's ends more slowly in a longer part.
_MIN_PART = 2**13


def aggregate(database: Workspace, rows: str, value: str, ranges: str, *, own: bool) -> str:
    """A table of `_rf_id` and `_rf_target`, for the ranges that hold any row.

    With `own`, a range leaves out every row whose `_rf_row` is its `_rf_own`.
    """
    columns = [name for name, *_ in database.connection.execute(f"DESCRIBE {rows}").fetchall()]
    if not (apart := calls_apart(database.connection, value, columns)):
        return _visit_all(
            database,
            rows,
            lambda members: f"SELECT _rf_id, {value} AS _rf_target FROM {members} GROUP BY _rf_id",
            ranges,
            own,
        )
    outer, calls = apart
    results = "".join(f", {call.sql} AS _rf_aggregate{number}" for number, call in enumerate(calls))

    def plain(members: str) -> str:
        return f"SELECT _rf_id, {outer} AS _rf_target FROM (SELECT _rf_id{results} FROM {members} GROUP BY _rf_id)"

    if not database.value(
        f"SELECT sum(_rf_high + 1 - _rf_low) > {OVERLAP} * (count(*) + (SELECT count(*) FROM {rows})) FROM {ranges}"
    ):
        return _visit_all(database, rows, plain, ranges, own)
    sliding = _Sliding(database, rows, ranges, own)
    scattered = _visit_all(database, rows, plain, sliding.scattered, own)
    found = database.store(
        f"SELECT _rf_id, {outer} AS _rf_target FROM ({sliding.results(calls)}) UNION ALL FROM {scattered}"
    )
    database.drop(scattered, *sliding.tables)
    return found


def _visit_all(database: Workspace, rows: str, query: Callable[[str], str], ranges: str, own: bool) -> str:
    """A table of `query(each range's rows, with its _rf_id)`."""
    return database.in_parts(
        ranges,
        by_length(database.memory.rows(len(database.columns(rows)))),
        lambda some, covered: query(
            f"(SELECT _rf_id, _rf_own, unnest(range(_rf_low, _rf_high + 1)) AS _rf_member FROM {some}) "
            f"JOIN (FROM {rows} WHERE {covered}) ON _rf_seq = _rf_member {'WHERE _rf_row != _rf_own' if own else ''}"
        ),
    )


def _in_tree(call: Call) -> bool:
    if call.distinct or call.ordered:
        return _counts_distinct(call)
    return call.name in _IN_TREE | _QUANTILES or (
        call.name.startswith("arg_m") and "create_sort_key" in call.arguments[1]
    )


def _counts_distinct(call: Call) -> bool:
    return call.name == "count" and call.distinct


class _Sliding:
    """Rows are taken in blocks: neighbours that share a `_rf_row`, and that no range divides.

    `_rf_block` is a block's first `_rf_seq`, and a range's `_rf_self` is the block that it leaves out, or 0. The ranges
    that leave out several blocks are in `scattered`, and have no results here.
    """

    def __init__(self, database: Workspace, rows: str, ranges: str, own: bool) -> None:
        self.database, self.width = database, len(database.columns(rows))
        self.tables: list[str] = []
        ranges = f"(SELECT _rf_id, _rf_own, _rf_low, _rf_high FROM {ranges} WHERE _rf_low <= _rf_high)"
        self.rows = f"(SELECT *, _rf_seq AS _rf_block FROM {rows})"
        if own and database.value(f"SELECT count(DISTINCT _rf_row) < count(*) FROM {rows}"):
            edges = f"SELECT _rf_low FROM {ranges} UNION SELECT _rf_high + 1 FROM {ranges}"
            starts = f"_rf_row IS DISTINCT FROM lag(_rf_row) OVER (ORDER BY _rf_seq) OR _rf_seq IN ({edges})"
            self.rows = self._store(
                "SELECT *, max(_rf_seq) FILTER (_rf_starts) OVER (ORDER BY _rf_seq ROWS UNBOUNDED PRECEDING) "
                f"AS _rf_block FROM (SELECT *, {starts} AS _rf_starts FROM {rows}) ORDER BY _rf_seq"
            )
        selves = (
            "SELECT _rf_id, min(_rf_seq) AS _rf_start, max(_rf_seq) AS _rf_end, max(_rf_block) AS _rf_last_block "
            f"FROM {ranges} JOIN {self.rows} ON _rf_row = _rf_own "
            f"WHERE {own} AND _rf_seq BETWEEN _rf_low AND _rf_high GROUP BY _rf_id"
        )
        # A range usually starts with its own block, and then simply starts later.
        both = self._store(
            "SELECT _rf_id, _rf_own, _rf_high, _rf_start < _rf_last_block AS _rf_scattered, "
            "if(_rf_start = _rf_low AND NOT _rf_scattered, _rf_end + 1, _rf_low) AS _rf_low, "
            "if(_rf_start > _rf_low, _rf_start, 0) AS _rf_self, _rf_end - _rf_start + 1 AS _rf_own_rows "
            f"FROM {ranges} LEFT JOIN ({selves}) USING (_rf_id)"
        )
        self.scattered = f"(FROM {both} WHERE _rf_scattered)"
        self.ranges = f"(FROM {both} WHERE _rf_scattered IS NOT TRUE AND _rf_low <= _rf_high)"

    def _store(self, query: str) -> str:
        return self._keep(self.database.store(query))

    def _keep(self, table: str) -> str:
        self.tables.append(table)
        return table

    def results(self, calls: list[Call]) -> str:
        """SQL for `_rf_id`, `_rf_aggregate0` and so on, for the ranges that hold any row."""
        in_tree = {number: call for number, call in enumerate(calls) if _in_tree(call)}
        size = self.database.memory.rows(self.width + _TREE_VALUES * len(in_tree))
        alone = "_rf_own_rows = 1 AND count(*) OVER (PARTITION BY _rf_self) = 1"
        # A part spans about the length of its ranges, rounded up to a power of two.
        power = f"ceil(log2(least(greatest(_rf_high - _rf_low, {_MIN_PART}), {size})))::BIGINT"
        short, long = f"(_rf_low >> {power}) * 64 + {power}", f"_rf_low // {size}"
        framed = " UNION ALL ".join(
            "FROM "
            + self._keep(
                self.database.in_parts(f"(FROM {self.ranges} WHERE {which})", part, partial(self._framed, in_tree, lay))
            )
            for which, part, lay in (
                ("_rf_self = 0", long, _after_the_rows),
                (f"_rf_self > 0 QUALIFY {alone}", long, _on_own_row),
                (f"_rf_self > 0 QUALIFY NOT ({alone})", short, _beside_own_block),
            )
        )
        columns, joins = "", ""
        for number, call in enumerate(calls):
            result, other = f"f._rf_aggregate{number}", f"t{number}"
            if _counts_distinct(call):
                joins += f" LEFT JOIN ({self._only_own(call)}) {other} USING (_rf_id)"
                result += f" - coalesce({other}._rf_result, 0)"
            elif number not in in_tree:
                joins += f" LEFT JOIN {self._keep(self._visit_some(call))} {other} USING (_rf_id)"
                empty = f"(SELECT {call.sql} FROM {self.rows} WHERE false)"
                result = f"CASE WHEN {other}._rf_id IS NULL THEN {empty} ELSE {other}._rf_result END"
            columns += f", {result} AS _rf_aggregate{number}"
        return f"SELECT f._rf_id{columns} FROM ({framed}) f{joins}"

    def _framed(
        self, calls: dict[int, Call], lay: Callable[[str, str], tuple[str, str, str]], ranges: str, covered: str
    ) -> str:
        """`lay` gives the rows with the ranges among them, the frame of a range, and what that excludes."""
        mixed, whole, excluded = lay(ranges, f"(FROM {self.rows} WHERE {covered})")
        windows = f"WINDOW whole AS ({whole}), others AS ({whole} EXCLUDE {excluded})"
        counts, results = "", ""
        for number, call in calls.items():
            passes = f"_rf_seq IS NOT NULL AND ({call.condition})"
            if self._is_ranked(call):
                value = f"CASE WHEN {passes} THEN {call.arguments[0]} END"
                counts += f", count({value}) OVER others AS _rf_count{number}"
                result = _quantile(call, value, f"_rf_count{number}")
            else:
                # With EXCLUDE, DuckDB would count distinct values row by row.
                distinct, window = ("DISTINCT ", "whole") if call.distinct else ("", "others")
                # It also walks the frame for a count(*) that has a FILTER.
                name, arguments = (call.name, ", ".join(call.arguments)) if call.arguments else ("count", "_rf_seq")
                result = f"{name}({distinct}{arguments}) FILTER ({passes}) OVER {window}"
            results += f", {result} AS _rf_aggregate{number}"
        return (
            f"SELECT _rf_id{results} FROM (SELECT *{counts} FROM ({mixed}) {windows}) {windows} "
            "QUALIFY count(_rf_seq) OVER others > 0 AND _rf_id IS NOT NULL"
        )

    def _is_ranked(self, call: Call) -> bool:
        """Whether `_quantile` can compute it."""
        if call.name not in _QUANTILES or not re.fullmatch(r"0?\.\d+", [*call.arguments, "0.5"][1]):
            return False
        kind = self.database.columns(f"SELECT {call.sql} AS kind FROM {self.rows}")["kind"]
        return call.name != "quantile_cont" or kind == "DOUBLE"

    def _occurrences(self, call: Call) -> str:
        """The rows that matter to `call`: one for each value and block, standing for `_rf_copies` rows.

        `_rf_before` and `_rf_after` are the `_rf_seq` of the same value's last and next occurrences.
        """
        passing = f"{self.rows} WHERE ({call.condition})"
        if not (call.distinct or call.is_mode):
            return f"SELECT *, 0 AS _rf_before, NULL::BIGINT AS _rf_after FROM {passing}"
        if call.is_mode or _counts_distinct(call):
            passing += f" AND ({call.arguments[0]}) IS NOT NULL"
        return (
            "SELECT *, coalesce(lag(_rf_seq) OVER w, 0) AS _rf_before, lead(_rf_seq) OVER w AS _rf_after, "
            "sum(_rf_copies) OVER w AS _rf_so_far FROM (SELECT *, count(*) OVER b AS _rf_copies FROM "
            f"(SELECT *, row({', '.join(call.arguments)}) AS _rf_value FROM {passing}) "
            "WINDOW b AS (PARTITION BY _rf_value, _rf_block) QUALIFY _rf_seq = min(_rf_seq) OVER b) "
            "WINDOW w AS (PARTITION BY _rf_value ORDER BY _rf_seq ROWS UNBOUNDED PRECEDING)"
        )

    def _only_own(self, call: Call) -> str:
        """SQL for how many of each range's distinct values occur only in its own block."""
        return (
            f"SELECT _rf_id, count(*) AS _rf_result FROM ({self._occurrences(call)}) JOIN {self.ranges} ON _rf_block = "
            "_rf_self WHERE _rf_before < _rf_low AND (_rf_after > _rf_high) IS NOT FALSE GROUP BY _rf_id"
        )

    def _visit_some(self, call: Call) -> str:
        """A table of `_rf_id` and `_rf_result`, from each value's first occurrence in each range."""
        ranked = self._store(
            "SELECT *, row_number() OVER w AS _rf_rank, max(_rf_high) OVER w AS _rf_reach "
            f"FROM {self.ranges} WINDOW w AS (ORDER BY _rf_low, _rf_high, _rf_id ROWS UNBOUNDED PRECEDING)"
        )
        lows, reaches = (
            f"(SELECT {end} AS _rf_end, max(_rf_rank) AS _rf_rank FROM {ranked} GROUP BY ALL)"
            for end in ("_rf_low", "_rf_reach")
        )
        # An occurrence is the first in the ranges that start after the one before it, and reach it. Those are
        # neighbours: the ranks from _rf_from to just before _rf_to.
        spans = self._store(
            "SELECT o.*, greatest(a._rf_rank, b._rf_rank, 0) + 1 AS _rf_from, coalesce(c._rf_rank, 0) + 1 AS _rf_to "
            f"FROM ({self._occurrences(call)}) o ASOF LEFT JOIN {lows} a ON _rf_before >= a._rf_end "
            f"ASOF LEFT JOIN {reaches} b ON _rf_seq > b._rf_end ASOF LEFT JOIN {lows} c ON _rf_seq >= c._rf_end "
            "ORDER BY _rf_seq"
        )
        changes = (
            "SELECT _rf_rank, sum(_rf_change) AS _rf_change FROM (SELECT unnest([_rf_from, _rf_to]) AS _rf_rank, "
            f"unnest([1, -1]) AS _rf_change FROM {spans} WHERE _rf_from < _rf_to) GROUP BY ALL"
        )
        so_far = "OVER (ORDER BY _rf_rank ROWS UNBOUNDED PRECEDING)"
        sized = f"(SELECT *, sum(_rf_change) {so_far} AS _rf_size FROM {ranked} LEFT JOIN ({changes}) USING (_rf_rank))"

        def query(some: str, covered: str) -> str:
            first, last = (f"(SELECT {end}(_rf_rank) FROM {some})" for end in ("min", "max"))
            near = f"(FROM {spans} WHERE {covered})"
            ranks = f"unnest(range(greatest(_rf_from, {first}), least(_rf_to, {last} + 1))) AS _rf_rank"
            members = (
                f"(FROM (SELECT *, {ranks} FROM {near}) JOIN {some} USING (_rf_rank) "
                "WHERE if(_rf_block = _rf_self, _rf_after, _rf_seq) <= _rf_high)"
            )
            if call.is_mode:
                return _mode(members, near)
            return f"SELECT _rf_id, {call.sql} AS _rf_result FROM {members} GROUP BY _rf_id"

        size = self.database.memory.rows(self.width + _TREE_VALUES)
        return self.database.in_parts(sized, f"(sum(coalesce(_rf_size, 0) + 1) {so_far} // {size})::BIGINT", query)


def _after_the_rows(ranges: str, rows: str) -> tuple[str, str, str]:
    """A range that leaves nothing out is put after the last row, and looks back from there."""
    return (
        f"SELECT *, _rf_seq AS _rf_place FROM {rows} UNION ALL BY NAME SELECT _rf_id, _rf_low, _rf_high, "
        f"(SELECT max(_rf_seq) FROM {rows}) + row_number() OVER (ORDER BY _rf_low, _rf_id) AS _rf_place FROM {ranges}",
        "ORDER BY _rf_place ROWS BETWEEN coalesce(_rf_place - _rf_low, 0) PRECEDING "
        "AND coalesce(_rf_place - _rf_high, 1) PRECEDING",
        "NO OTHERS",
    )


def _on_own_row(ranges: str, rows: str) -> tuple[str, str, str]:
    """A range that leaves out one row is worked out at that row."""
    return (
        f"SELECT r.*, _rf_id, _rf_low, _rf_high FROM {rows} r LEFT JOIN {ranges} ON _rf_self = _rf_seq",
        "ORDER BY _rf_seq ROWS BETWEEN coalesce(_rf_seq - _rf_low, 0) PRECEDING "
        "AND coalesce(_rf_high - _rf_seq, 0) FOLLOWING",
        "CURRENT ROW",
    )


def _beside_own_block(ranges: str, rows: str) -> tuple[str, str, str]:
    """Any other range sorts level with its own block. This is slower, as DuckDB must search for the frame's ends."""
    return (
        f"FROM {rows} UNION ALL BY NAME SELECT _rf_id, _rf_low, _rf_high, _rf_self AS _rf_block FROM {ranges}",
        "ORDER BY _rf_block RANGE BETWEEN coalesce(_rf_block - _rf_low, 0) PRECEDING "
        "AND coalesce(_rf_high - _rf_block, 0) FOLLOWING",
        "GROUP",
    )


def _quantile(call: Call, value: str, count: str) -> str:
    """A quantile from the values at its ranks. DuckDB's own walks the frame if any row is null or filtered."""

    def at(rank: str) -> str:
        return f"nth_value({value}, greatest({rank}, 1)::BIGINT ORDER BY {value} NULLS LAST) OVER others"

    if call.name == "median":
        return f"list_median([{at(f'({count} + 1) // 2')}, {at(f'{count} // 2 + 1')}])"
    if call.name != "quantile_cont":
        return at(f"ceil({count} * {call.arguments[1]})")
    place = f"(({count} - 1) * {call.arguments[1]}::DOUBLE)"
    below, above, share = at(f"floor({place}) + 1"), at(f"ceil({place}) + 1"), f"({place} - floor({place}))"
    return f"if({below} = {above}, {below}, {below} * (1 - {share}) + {above} * {share})"


def _mode(firsts: str, occurrences: str) -> str:
    """A value's count is the growth of its running count from its first occurrence to its last, less the own rows."""
    count = "z._rf_so_far - a._rf_so_far + a._rf_copies - coalesce(s._rf_copies, 0)"
    first = "if(a._rf_block = a._rf_self, a._rf_after, a._rf_seq)"
    return (
        f"SELECT _rf_id, arg_max(a._rf_value[1], ({count}, -{first})) AS _rf_result FROM {firsts} a "
        f"ASOF JOIN {occurrences} z ON a._rf_value = z._rf_value AND a._rf_high >= z._rf_seq "
        f"LEFT JOIN {occurrences} s ON a._rf_value = s._rf_value AND a._rf_self = s._rf_block GROUP BY _rf_id"
    )
