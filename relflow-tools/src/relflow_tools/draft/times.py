"""Finds when each row came to be, and what its other times mean: known ahead, or the time of a later event."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from relflow_tools.draft import names
from relflow_tools.draft.association import quantile
from relflow_tools.draft.tables import Column, Lookup, Reached, Table

DAY, YEAR = 86_400, 365.25 * 86_400
#: A row's time is missing in few rows.
_MIN_FILLED = 0.9
#: A time this long before a row's other one is an attribute, as a date of birth is.
_ATTRIBUTE_LAG = 10 * YEAR
#: A row is an event, and no entity, if what follows from it is over within this share of the data's span.
BRIEF = 0.1


@dataclass(frozen=True)
class Span:
    """The period that is asked about, in seconds, or in the data's own unit if times are `plain` numbers."""

    start: float
    end: float
    plain: bool

    @property
    def length(self) -> float:
        return self.end - self.start

    @property
    def slack(self) -> float:
        """By how much a date can seem to come before a time of its own day."""
        return 0 if self.plain else DAY


def read_written_times(table: Table, cutoffs: bool = False) -> None:
    """Derives timestamps from text that is all ISO times, as Parquet files and data frames often have.

    A bare date among timestamps is the end of its day, so that it is not seen too early. As `cutoffs`, it is the start.
    """
    derive: dict[str, str] = {}
    for column in (each for each in table.columns if each.kind == "text"):
        if pc.all(pc.match_substring_regex(table.sample[column.name], r"^\d{4}-\d\d-\d\d")).as_py():
            text = column.sql
            read, bare, zoned = table.one(
                f"SELECT count(try_cast({text} AS TIMESTAMP)), count_if(length({text}) = 10), "
                f"bool_or(try_cast({text} AS TIMESTAMP) != try_cast({text} AS TIMESTAMPTZ)::TIMESTAMP) "
                f"FROM {table.view}"
            )
            # A cast straight to TIMESTAMP would drop an offset.
            sql = f"{text}::TIMESTAMPTZ::TIMESTAMP" if zoned else f"{text}::TIMESTAMP"
            if 0 < bare < read and not cutoffs:
                sql += f" + to_seconds(CASE WHEN length({text}) = 10 THEN {DAY - 1} ELSE 0 END)"
            derive |= {column.name: sql} if read == column.filled else {}
    if derive:
        table.add_derived(derive)


def list_times(table: Table, span: Span, example: Column) -> None:
    """Fills in `times`. `example` is the time of what is asked, which says how the data writes one."""
    if span.plain:
        numbers = (each for each in table.columns if each.kind in ("integer", "number") and each.distinct > 1)
        unit = names.TIME.intersection(names.words(example.name)) or names.TIME
        table.times = [
            each
            for each in numbers
            if each.name.lower() == example.name.lower() or (names.has(each.name, unit) and _within(each, span))
        ]
        return
    if not any(each.kind == "time" for each in table.columns) and (sql := _from_numbers(table, span)):
        table.add_derived({"known_at" if "time" in map(str.lower, table.names) else "time": sql})
    table.times = [each for each in table.columns if each.kind == "time" and each.distinct > 1]


def _within(column: Column, span: Span) -> bool:
    return column.low <= span.end and column.high >= span.start and column.high - column.low >= span.length / 4


def _from_numbers(table: Table, span: Span) -> str | None:
    """SQL for a time from Unix seconds, from digits such as 20240301, or from a year, at the latest that they allow."""
    whole = [each for each in table.columns if each.kind == "integer" and each.distinct > 1]
    for each in whole:
        for scale in (1, 1000):
            near = span.start - 20 * YEAR < each.low / scale < span.end and each.high / scale < span.end + 20 * YEAR
            if near and each.low / scale > 1e8 and names.has(each.name, names.TIME):
                return f"to_timestamp({each.sql} / {scale})::TIMESTAMP"
        parsed = f"try_strptime({each.sql}::BIGINT::VARCHAR, '%Y%m%d')"
        counting = f"SELECT count({parsed}) FROM {table.view}"
        if 19e6 < each.low < each.high < 21e6 and table.one(counting)[0] == each.filled:
            return f"{parsed}::DATE"
    years = (each for each in whole if each.low > 1800 and each.high < 2200)
    year = next((each for each in years if [*names.subject(each.name), ""][0] in ("year", "season")), None)
    # A table with one row for each thing has years of manufacture or of birth.
    if year is None or any(each.unique and each.kind == "text" for each in table.columns):
        return None
    month, day = table.find("month"), table.find("day")
    if not (month and month.kind == "integer" and 1 <= month.low <= month.high <= 12):
        return f"make_date({year.sql}::INT, 12, 31)"
    if day and day.kind == "integer" and 1 <= day.low <= day.high <= 31:
        return f"make_date({year.sql}::INT, {month.sql}::INT, 1) + ({day.sql}::INT - 1)"
    return f"last_day(make_date({year.sql}::INT, {month.sql}::INT, 1))"


def mark_planned(table: Table) -> None:
    for column in table.times:
        if names.has(column.name, names.REWRITTEN):
            column.doubt = "by its name, it is rewritten whenever something happens again"
        else:
            column.planned = names.has(column.name, names.PLANNED) or any(
                _is_forecast(column, other) for other in table.times
            )


def _is_forecast(column: Column, other: Column) -> bool:
    """Whether it is always there, also where the `other` never comes, and falls on either side of that and near it."""
    lag = column.values - other.values
    if column.share_filled < 0.999 or not 0.5 < other.share_filled < 0.999 or np.isnan(lag).all():
        return False
    near = quantile(np.abs(lag), 0.9) < BRIEF * (other.high - other.low)
    # A row's own time, or one that is rewritten, never falls on both sides of a later event.
    return bool(near and 0.02 < np.mean(lag[~np.isnan(lag)] < -DAY) < 0.9 and np.mean(lag > DAY) > 0.1)


def choose_time(table: Table) -> None:
    """The earliest of a table's own times that nearly every row has, and that belongs to the row itself."""
    possible = [each for each in table.times if not (each.doubt or each.planned or names.has(each.name, names.BIRTH))]
    filled = [each for each in possible if each.share_filled >= _MIN_FILLED]
    # An entity whose only time is mostly missing has a day of closing. An event that lacks its time is still one.
    possible = filled or (sorted(possible, key=lambda each: -each.filled)[:1] if not table.children else [])
    own = [each for each in possible if not any(_is_attribute(each, other) for other in possible)] or possible
    earliest = max(own, key=lambda each: sum(np.mean(each.values <= other.values) for other in own), default=None)
    table.time = Reached(earliest) if earliest else None


def _is_attribute(column: Column, other: Column) -> bool:
    """Whether it is far earlier than the `other`, or is a copy of something's own time in each row that names that."""
    if column is other or quantile(other.values - column.values, 0.5) > _ATTRIBUTE_LAG:
        return column is not other
    table = column.table
    for link in (each for each in table.columns if each.is_linked and not each.unique):
        both = table.sample.group_by(link.name).aggregate([(each.name, "count_distinct") for each in (column, other)])
        fixed, varying = (pc.mean(pc.greater(both[f"{c.name}_count_distinct"], 1)).as_py() for c in (column, other))
        if not fixed and varying > 0.1:
            return True
    return False


def inherit_times(tables: list[Table], span: Span) -> None:
    """Gives a table that has no time of its own that of the event that its rows belong to, as lines do to an order."""
    for _ in range(2):
        for table in (each for each in tables if each.time is None):
            deadline = next((each for each in table.times if each.planned), None)
            events = [each for each in table.lookups if each.parent.time and _comes_with(each, deadline, span)]
            if events:
                lookup = max(events, key=lambda each: each.parent.rows)
                assert lookup.parent.time is not None
                table.time = Reached(lookup.parent.time.column, (lookup, *lookup.parent.time.path))
                table.note = f"its rows are taken to come with their row of {lookup.parent.name}"


def _comes_with(lookup: Lookup, deadline: Column | None, span: Span) -> bool:
    child, parent = lookup.child, lookup.parent
    assert parent.time is not None
    if any(each.parent is child for each in parent.time.path) or not is_event(parent, span):
        return False
    # What only some events have may have been added later, as a return is.
    lag = f"c.{deadline.sql}" if deadline else "NULL"
    lag = f"epoch({lag})" if deadline and not span.plain else lag
    some = f"(FROM {parent.timed} QUALIFY hash(row_number() OVER ()) % {parent.rows // 5_000 + 1} = 0) p"
    [covered] = parent.one(f"SELECT avg(EXISTS (FROM {child.view} c WHERE {lookup.condition})::INT) FROM {some}")
    [late] = parent.one(
        f"SELECT quantile_cont({lag}::DOUBLE - p._t, 0.9) FROM {child.view} c JOIN {some} ON {lookup.condition}"
    )
    # A table that the event looks up, such as its address, needs no time.
    looked_up = any(each.parent is child for each in parent.lookups)
    return (covered or 0) >= 0.8 and (late or 0) <= BRIEF / 2 * span.length and not looked_up


def is_event(table: Table, span: Span) -> bool:
    """Whether its rows are soon done with. Other rows, and questions, go on naming an entity long after it began."""
    if table.time is None:
        return False
    for lookup in table.children:
        if lookup.child.time and not lookup.child.time.path and lookup.child is not table:
            some = (
                f"(FROM {lookup.child.timed} QUALIFY hash(row_number() OVER ()) % {lookup.child.rows // 5_000 + 1} = 0)"
            )
            [lag] = table.one(
                f"SELECT quantile_cont(c._t - p._t, 0.75) FROM {some} c JOIN {table.timed} p ON {lookup.condition}"
            )
            if (lag or 0) > BRIEF * max(span.length, table.time.column.high - table.time.column.low):
                return False
    return True


def later_events(table: Table) -> list[Column]:
    """Its times of things that happen once, after the row came to be. `nest` keeps each null until it has come."""
    if (own := table.own_time) is None:
        return []
    others = (each for each in table.times if each is not own and not (each.planned or each.doubt))
    return [each for each in others if quantile(each.values - own.values, 0.5) > 0]
