"""When answers are known. One is used only in a split that lasts until then."""

import itertools
from datetime import UTC, datetime, timedelta

import relflow as rf
from relflow_data.roles import Delay
from relflow_tools.nest.clock import ALWAYS, NEVER, TICK
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import row_times
from relflow_tools.nest.tables.sources import Source
from relflow_tools.nest.workspace import Note

#: Answers are left out of a split's last stretch, which is as long as this share of them takes.
NEARLY_ALL = 0.99
#: The most answers that a file's roles list as slower than usual.
_MAX_SLOW = 1_000
#: Rows after a long silence are strays if they are at most this share of their table.
_STRAY_SHARE = 0.05
#: A silence is long if it is a quarter of all the time before it, or a twentieth and ten times any earlier pause.
_LONG = "pause > span / 4 OR (pause > span / 20 AND pause > 10 * longest)"


def periods(database: Database) -> list[tuple[str, str]]:
    """SQL for where each split by time begins and ends. Without such splits there is one period."""
    splits = database.spec.splits
    parts = splits.parts if splits and splits.timed and database.spec.cutoffs else {}
    edges = [database.clock.moment(edge, f"splits.{name}") for name, edge in parts.items()]
    return list(itertools.pairwise([ALWAYS, *edges, NEVER]))


def split_end(database: Database) -> str:
    """SQL for when a record's split ends. What happens from then on is the next split's to be judged by."""
    cases = "".join(f"WHEN _rf_at < {end} THEN {end} " for _, end in periods(database)[:-1])
    return f"(CASE {cases}ELSE {NEVER} END)" if cases else NEVER


def given_end(database: Database, source: Source) -> str:
    until = source.spec.until
    return NEVER if until is None else database.clock.moment(until, f"tables.{source.name}.until")


def end_of(database: Database, source: Source, time: str, window: str, place: str) -> str:
    """SQL for the first moment that a table does not cover."""
    if source.spec.until is not None:
        return given_end(database, source)
    # Filters are left aside: a month with no row that passes them has still been observed.
    moments = f"(SELECT {row_times(database, source, time, place).known} AS t FROM {source.unfiltered})"
    clock, remedy = database.clock, f"Give tables.{source.name} an until:, the time at which its data ends"
    if (shown := database.value(f"SELECT {clock.text('max(t)')} FROM {moments}")) is None:
        return "NULL::TIMESTAMP"
    # The margin is for local times, and for today's bare date.
    soon = datetime.now(UTC).replace(tzinfo=None) + timedelta(days=2)
    if not clock.plain and database.value(f"SELECT max(t) > TIMESTAMP '{soon}' FROM {moments}"):
        raise rf.DataError(f"{place}: the last time of {source.name}, {shown}, is in the future. {remedy}.")
    last, strays = _last(database, moments, window)
    if strays:
        ending = database.value(f"SELECT {clock.text(last)}")
        message = (
            f"{source.name} is taken to end at {ending}, as its few later rows, up to {shown}, lie far after the rest"
        )
    else:
        message = f"{source.name} is taken to end at its last time, {shown}"
    note = Note("outlying_end" if strays else "assumed_end", place, strays or 1, f"{message}. {remedy}, if not")
    database.notes += [note] if all(note.message != each.message for each in database.notes) else []
    return f"{last} + {TICK}"


def _last(database: Database, moments: str, window: str) -> tuple[str, int]:
    """SQL for the last of the `moments`, and the count of strays after it, which would make a silence look observed."""
    [(count, first, tail, last)] = database.connection.execute(
        f"SELECT count(t), quantile_disc(epoch_us(t), 0.01), quantile_disc(epoch_us(t), {1 - _STRAY_SHARE}), "
        f"max(epoch_us(t)) FROM {moments}"
    ).fetchall()
    pauses = (
        f"SELECT t, t - {first} AS span, lead(t) OVER (ORDER BY t) - t AS pause "
        f"FROM (SELECT DISTINCT epoch_us(t) AS t FROM {moments})"
    )
    earlier = "max(pause) OVER (ORDER BY t ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    before = (
        database.value(
            f"SELECT min(t) FROM (SELECT *, {earlier} AS longest FROM ({pauses})) "
            f"WHERE t >= {tail} AND pause > greatest(epoch({window}) * 1e6, longest) AND longest > 0 AND ({_LONG})"
        )
        if count
        else None
    )
    if before is None:
        return f"make_timestamp({'NULL' if last is None else last}::BIGINT)", 0
    return f"make_timestamp({before}::BIGINT)", database.value(
        f"SELECT count(*) FROM {moments} WHERE epoch_us(t) > {before}"
    )


def last_news(database: Database, source: Source, time: str | None, texts: list[str], place: str) -> str:
    """SQL for the end of a table, counting the later times that the expressions `texts` read in its rows."""
    if source.spec.until is not None:
        return given_end(database, source)
    view = AsOf(database, source, time, NEVER)
    for text in texts:
        view.sql(view.parse(text, place, grouped=True))
    known = [*view.moments, *([row_times(database, source, time, place).known] if time else [])]
    if not known:
        return NEVER
    moments = f"(SELECT greatest({', '.join(known)}) AS t FROM {view.joined(source.sql)})"
    return f"coalesce({_last(database, moments, 'INTERVAL 0 DAY')[0]} + {TICK}, {NEVER})"


def timing(view: AsOf, known: str | None, *, corrected: bool = False, grouped: bool = False) -> str:
    """SQL for a struct that says, of the answer that was read through `view`, as far as the view can see:

    `due`, when it is known, which is the SQL `known` if the spec gives that; `read`, when all that it reads was known;
    and `pending`, whether something that it reads has not happened.
    """
    moments = list(view.moments)
    read = f"greatest({', '.join(moments)})" if moments else "NULL::TIMESTAMP"
    pending = " OR ".join(f"({each}) IS NULL" for each in ([known] if known else moments)) or "false"
    due, pending = known or read, "true" if corrected and not known else pending
    if grouped:
        due, read, pending = f"max({due})", f"max({read})", f"bool_or({pending})"
    return f"struct_pack(due := {due}, read := {read}, pending := {pending})"


def settle(database: Database, records: str, name: str, start: str, data_end: str, place: str, *, given: bool) -> str:
    """`records`, with the answer `name` null unless its split lasts until it is known.

    They have its `timing` as `{name}_timing`, and get `{name}_delay`, the seconds that it took from `start`.
    If the spec has `given` the time, an answer is not known without one.
    """
    due, pending = f"{name}_timing.due", f"coalesce({name}_timing.pending, false)"
    delay, stretch, cases = f"epoch_us({due}) - epoch_us({start})", 0, []
    for begins, ends in periods(database):
        end, here = f"least({ends}, {data_end})", f"{records} WHERE _rf_at >= {begins} AND _rf_at < {ends}"
        taken = database.value(f"SELECT quantile_disc({delay}, {NEARLY_ALL}) FROM {here} AND {due} < {end}")
        # A short split shows only short delays, so the earlier ones count too.
        stretch = max(stretch, taken or 0)
        closing = f"epoch_us({start}) + {stretch} >= epoch_us({end})"
        # Just before the end only the quick answers are in, so slow outcomes would look rare there.
        biased = stretch and database.value(f"SELECT bool_or({pending} OR {due} >= {end}) FROM {here} AND {closing}")
        lost = [f"coalesce({due} >= {end}, false)", *[closing] * bool(biased), *[pending] * given]
        cases.append(f"WHEN _rf_at < {ends} THEN {' OR '.join(lost)}")
    lost_sql = f"CASE {' '.join(cases)} END"
    message = f"records whose {place} is null, as it may not be known before their split or the data ends"
    database.note("late_answers", place, f"{records} WHERE {lost_sql}", message)
    taken_sql = f"(epoch_us(greatest({due}, {name}_timing.read, {start})) - epoch_us({start})) / 1e6"
    return database.store(
        f"SELECT * REPLACE (CASE WHEN NOT {lost_sql} THEN {name} END AS {name}), {taken_sql} AS {name}_delay, "
        f"{start} AS {name}_start FROM {records}"
    )


def measured_delay(database: Database, records: str, name: str) -> Delay:
    """How long the answers of `records` took, which `settle` has seen. A holdout or a backtest cuts them by it."""
    answered, delay = f"(FROM {records}) WHERE {name} IS NOT NULL", f"{name}_delay"
    usual = database.value(
        f"SELECT greatest(0, quantile_disc({delay}, {NEARLY_ALL}) FILTER ({delay} > 0), "
        f"(SELECT {delay} FROM {answered} ORDER BY 1 DESC LIMIT 1 OFFSET {_MAX_SLOW})) FROM {answered}"
    )
    slow = database.connection.execute(
        f"SELECT epoch(_rf_at), epoch({name}_start) + {delay} FROM {answered} AND {delay} > {usual} ORDER BY ALL"
    ).fetchall()
    return Delay(usual=usual, slow=tuple(slow))
