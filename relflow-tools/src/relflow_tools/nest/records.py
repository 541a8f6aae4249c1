"""Which records there are: entities at their cutoffs, with their targets and splits."""

from dataclasses import dataclass
from datetime import datetime

import relflow as rf
from relflow_data.roles import Delay
from relflow_tools.nest.beginnings import begun_items
from relflow_tools.nest.candidates import add_candidates, plan_candidates
from relflow_tools.nest.clock import NEVER
from relflow_tools.nest.expressions import column, quote
from relflow_tools.nest.levels import CANDIDATE, Node
from relflow_tools.nest.links import distinct, plan
from relflow_tools.nest.narrowing import NewEvents
from relflow_tools.nest.spec import Cutoffs, Period, Splits, Target
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.corrections import first_rows
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import row_times
from relflow_tools.nest.tables.sources import matching, present
from relflow_tools.nest.targets.answers import measured_delay
from relflow_tools.nest.targets.values import Adder, Answered, plan_own_value, plan_window
from relflow_tools.nest.targets.waits import plan_own_wait, plan_wait
from relflow_tools.nest.timelines import timeline
from relflow_tools.nest.warnings import note_late_cutoff, warn_of_square
from relflow_tools.nest.workspace import blaming

MAX_GRID = 100_000


@dataclass(frozen=True)
class Records:
    """`table` has a row for each record, with `_rf_split`. `root.fields` ends with the `targets`."""

    root: Node
    table: str
    targets: dict[str, Answered]
    keys: list[str]

    def delays(self, database: Database, split: str) -> dict[str, Delay]:
        rows = f"{self.table} WHERE _rf_split = '{split}'"
        return {
            name: measured_delay(database, rows, self.root.fields[name]) if answered.measured else answered.delay
            for name, answered in self.targets.items()
            if answered.measured or answered.delay.unit
        }

    @property
    def columns(self) -> list[str]:
        root = self.root
        return [*(name for name in root.fields if name not in self.targets), *root.latest, *root.lists, *self.targets]


def plan_records(database: Database, at: datetime | float | None) -> Records:
    spec, level = database.spec, database.spec.records
    database.set_clock()
    root, key = _root(database)
    listed = {text.lower() for text in level.fields.values()} | {name.lower() for name in level.fields}
    root.fields = {name: root.select(database, quote(name), "records") for name in key if name.lower() not in listed}
    root.fields |= {"cutoff": "_rf_cutoff"} if spec.cutoffs else {}
    root.candidates = plan_candidates(database, root, level.candidates, key) if level.candidates else None
    offered = root.candidates.fields if root.candidates else {}
    distinct([*root.fields, *offered, *level.fields, *level.latest, *level.lists, *spec.targets], "records")
    root.fields |= {name: CANDIDATE + value for name, value in offered.items()}
    plan(database, root, level, root.line.source)
    wanted, splits = ({}, None) if at is not None else (spec.targets, spec.splits)
    targets = {name: _plan(database, root, target, f"targets.{name}") for name, target in wanted.items()}
    with blaming("records"):
        chosen = _chosen(database, root, at)
        split = _split(database, root, splits, key) if splits else "'train'"
        table = root.store(database, chosen)
    if root.line.condition and root.line.view.own and database.advises:
        _check_late_filter(database, root, chosen, table)
    if root.candidates:
        table = add_candidates(database, table, root.candidates, begun_items(database, root, root.candidates))
    if at is not None and database.advises:
        note_late_cutoff(database, root, at)
    for child in root.lists.values():
        if not (child.last or child.line.condition or child.line.regrouped) and database.advises:
            warn_of_square(database, child, f"({child.ranges(table)})", "Give it a last:, such as 64")
    answers = {}
    for number, (name, add) in enumerate(targets.items()):
        root.fields[name] = f"_rf_target{number}"
        answers[name] = add(table, root.fields[name])
        table = answers[name].records
    kept = present(root.fields[name] for name in targets if spec.unknown_targets == "drop")
    database.note("unknown_targets", "targets", f"{table} WHERE NOT ({kept})", "records left out for a null target")
    clock = database.clock
    table = database.store(
        f"SELECT *, {clock.shown('_rf_at')} AS _rf_cutoff, {split} AS _rf_split FROM {table} WHERE {kept} "
        "ORDER BY _rf_id"
    )
    return Records(root, table, answers, [_renamed(name, level.fields) for name in key])


def _plan(database: Database, root: Node, target: Target, place: str) -> Adder:
    if target.has_rows:
        return (plan_wait if target.wait else plan_window)(database, root, target, place)
    return (plan_own_value if target.duration is None else plan_own_wait)(database, root, target, place)


def _renamed(key: str, fields: dict[str, str]) -> str:
    """The field that holds a column of the key."""
    copies = (name for name, text in fields.items() if text.lower() == key.lower())
    return next(copies, next((name for name in fields if name.lower() == key.lower()), key))


def _root(database: Database) -> tuple[Node, list[str]]:
    spec, level = database.spec, database.spec.records
    if level.by or level.last:
        raise rf.SchemaError("records: by and last belong to a list. Move them under lists:.")
    if level.table is None and len(spec.tables) != 1:
        raise rf.SchemaError("records: give table:, the table that has the entities or events.")
    source = database.source(level.table or next(iter(spec.tables)), "records.table")
    link, key = (
        Period(time=level.time or source.spec.time, where=level.where, window=level.window),
        level.group or source.spec.key,
    )
    if spec.cutoffs and spec.cutoffs.each:
        if level.group or level.window or not link.time:
            raise rf.SchemaError(
                f"records: each: event needs a time: in tables.{source.name}, and no group or window here."
            )
    elif spec.cutoffs and not key:
        raise rf.SchemaError(
            f"records: give tables.{source.name} a key: if it has one row for each entity, or give group: here."
        )
    with blaming("records"):
        view = AsOf(
            database, source, link.time, own=database.delays_values and bool(spec.cutoffs and spec.cutoffs.each)
        )
        reach = None if database.since is None else NewEvents(database.since)
        root = Node.of(database, "records", timeline(database, view, link, level.group, "records", reach=reach), [])
        if reach:
            chosen = _chosen(database, root, reach.since)
            root.cutoffs = database.store(f"SELECT DISTINCT _rf_at, _rf_until FROM ({chosen})")
    return root, key


def _check_late_filter(database: Database, root: Node, chosen: str, records: str) -> None:
    """Events cannot be chosen by what happens after them. One who tries would get few records or none."""
    line, view = root.line, root.line.view
    given = [line.source.where, line.link.where and view.parse(line.link.where, "records.where")]
    passed = " AND ".join(view.sql(each, final=True) for each in given if each) or "false"
    events = f"({chosen}) JOIN {line.items} ON _rf_seq = _rf_item"
    missing = f"{events} ANTI JOIN {records} USING (_rf_item, _rf_at) WHERE {passed}"
    why = "as where: reads a time that had not come when they happened"
    if database.may_have(f"FROM {missing}") and not database.may_have(f"FROM {records}"):
        raise rf.SchemaError(
            f"records: every event is left out, {why}. To leave out those that never get an answer, remove that "
            "condition and write unknown_targets: drop. If the time is known ahead, list it under planned:."
        )
    database.note("late_filter", "records", missing, f"events left out, {why}")


def _chosen(database: Database, root: Node, at: datetime | float | None) -> str:
    """Pairs items with cutoffs. `_rf_parent` only orders them: by cutoff, and then as they first appeared."""
    cutoffs, items = database.spec.cutoffs, begun_items(database, root, root)
    if cutoffs is None:
        return (
            f"SELECT 0 _rf_parent, _rf_seq _rf_item, NULL::TIMESTAMP _rf_at, {NEVER} _rf_until, 0 _rf_own FROM {items}"
        )
    clock = database.clock
    moments, pairs = _moments(database, root, cutoffs) if at is None and not cutoffs.each else ("", {})
    lead = clock.span(cutoffs.lead, "cutoffs.lead") if cutoffs.lead else "INTERVAL 0 DAY"
    if cutoffs.each:
        return (
            f"SELECT 0 _rf_parent, _rf_seq _rf_item, _rf_time _rf_at, _rf_time - {lead} _rf_until, _rf_row _rf_own "
            f"FROM {items}" + ("" if at is None else f" WHERE _rf_time >= {clock.moment(at, '--at')}")
        )
    if at is not None:
        moments = f"(SELECT {clock.moment(at, '--at')} AS _rf_at)"
    joined = f"JOIN {items} b ON {matching(pairs)} AND b._rf_known < a._rf_at - {lead}"
    if pairs:
        message = f"cutoffs left out, as {root.line.source.name} has no such {', '.join(pairs)} before them"
        database.note("orphan_rows", "cutoffs", f"{moments} a ANTI {joined}", message, pairs)
    # Rows of a table of cutoffs may repeat, and their numbers keep their records apart.
    order = "row_number() OVER (ORDER BY a._rf_at, b._rf_seq, a._rf_row)" if pairs else "epoch_us(a._rf_at)"
    return (
        f"SELECT {order} _rf_parent, b._rf_seq _rf_item, a._rf_at, a._rf_at - {lead} _rf_until, 0 _rf_own "
        f"FROM {moments} a {joined}"
    )


def _moments(database: Database, root: Node, cutoffs: Cutoffs) -> tuple[str, dict[str, str]]:
    """The cutoffs as `_rf_at`, and the keys that tie them to entities."""
    if cutoffs.start is not None and cutoffs.to is not None and cutoffs.every:
        clock = database.clock
        start, to = clock.moment(cutoffs.start, "cutoffs.from"), clock.moment(cutoffs.to, "cutoffs.to")
        every = clock.span(cutoffs.every, "cutoffs.every")
        steps = database.value(f"SELECT epoch({to} - {start}) / epoch({every})")
        if steps > MAX_GRID:
            raise rf.SchemaError(f"cutoffs: the grid has more than {MAX_GRID:,} times. Lengthen every:.")
        # Multiples of the step, as repeated steps from the 31st would stay on the 28th after February.
        step = f"{start} + {every} * range::INTEGER"
        return f"(SELECT {step} AS _rf_at FROM range({int(steps) + 2}) WHERE _rf_at <= {to})", {}
    source = database.source(cutoffs.table or "", "cutoffs.table")
    if source.spec.time is None:
        raise rf.SchemaError(f"cutoffs: give tables.{source.name} a time:, the column that has the cutoffs.")
    entity = root.line.group or root.line.source.spec.key
    shared = {name: name for name in entity if name.lower() in map(str.lower, source.columns)}
    pairs = database.keys(source, root.line.source, cutoffs.by or shared, "cutoffs.by")
    if not pairs and len(source.columns) > 1:
        raise rf.SchemaError(
            f"cutoffs: give by:, the column of {source.name} that has the {', '.join(entity)}. "
            "Only a table of nothing but times applies to every entity."
        )
    time = row_times(database, source, source.spec.time, "cutoffs").time
    needed = [*pairs, column(source.spec.time, source.columns, "cutoffs")]
    source = database.with_key(source, needed, "cutoffs")
    rows = source.sql if pairs else first_rows(database, source, needed, time, "_rf_row", "cutoffs")
    # Which questions are asked is the user's to say, so their filter sees all that came later.
    asked = source.where.sql if source.where else "true"
    return f"(SELECT *, {time} AS _rf_at FROM {rows} WHERE {asked})", pairs


def _split(database: Database, root: Node, splits: Splits, key: list[str]) -> str:
    if splits.timed:
        if not database.spec.cutoffs:
            raise rf.SchemaError("splits: a split by time needs cutoffs. Add them, or give shares such as 0.1.")
        cases = [
            f"WHEN _rf_at >= {database.clock.moment(edge, f'splits.{name}')} THEN '{name}'"
            for name, edge in reversed(splits.parts.items())
        ]
    else:
        if not (splits.by or key):
            raise rf.SchemaError("splits: give by:, the column whose values must each stay in one split.")
        entity = ", ".join(root.select(database, name, "splits.by") for name in splits.by or key)
        named = {name.lower() for name in splits.by}
        database.check_exact(root.line.source, [c for c in root.line.source.columns if c.lower() in named], "splits.by")
        # MD5, unlike DuckDB's own hash, is the same in every version.
        draw = f"('0x' || md5(concat_ws('/', {splits.seed}, {entity}))[:8])::BIGINT / {2**32}"
        cases, total = [], "0"
        for name, share in reversed(splits.parts.items()):
            total += f" + {share}"
            cases.append(f"WHEN {draw} < {total} THEN '{name}'")
    return f"CASE {' '.join(cases)} ELSE 'train' END"
