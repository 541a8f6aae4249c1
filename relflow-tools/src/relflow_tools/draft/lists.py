"""The lists that a record could hold: the rows that name what it names, up to two links away."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice, product

import numpy as np

from relflow_tools.draft import names
from relflow_tools.draft.fields import Field, age, item_fields, reach, value_field
from relflow_tools.draft.identifiers import quoted
from relflow_tools.draft.question import Question
from relflow_tools.draft.tables import Column, Reached, Table
from relflow_tools.draft.times import DAY, YEAR, Span, is_event, later_events

#: So many lists are tried. Those that say most about the record itself come first.
MAX_LISTS = 64
#: How many items a list keeps at first: of the record's own history, of others' like it, and inside an item.
LAST, _LAST_OF_OTHERS, _LAST_INSIDE = 64, 24, 12
#: Rows that share a label with the record are offered for so many labels, and a track record in so many lists.
_PEER_LABELS, _TRACK_RECORDS = 4, 3
#: So many lists are searched for documents, such as invoices.
_GROUPED = 6
#: Words for a number that is known only once what it measures is over.
_MEASURED_LATER = {"delay", "duration", "elapsed", "lateness", "took"}

Keys = dict[Column, list[Reached]]


@dataclass(eq=False)
class Listing:
    """`by` pairs its table's columns with those of the level above. Without a `table`, it has its group's rows.

    Attributes:
        name: What its items are and what they are found by, as `orders/customer`.
        is_own: Whether its rows are about the record itself, and not about others like it.
        time: What places its rows, if that is not its table's time.
        group: The column that merges its rows, or the SQL for a period that does.
        items: How many it keeps in the trial's average record, and `cut` the share of those lists that are full.
    """

    name: str
    table: Table | None
    by: list[tuple[Reached, Reached]]
    fields: list[Field]
    last: int | None = LAST
    time: Reached | None = None
    group: Column | Field | None = None
    where: str | None = None
    window: str | float | None = None
    lists: "list[Listing]" = field(default_factory=list)
    note: str = ""
    is_own: bool = True
    effect: float = 0.0
    items: float = 0.0
    cut: float = 0.0

    @property
    def rows_a_key(self) -> float:
        assert self.table is not None
        return self.table.rows / max(own.column.distinct for own, _ in self.by)

    def walk(self) -> "Iterator[Listing]":
        yield self
        for inner in self.lists:
            yield from inner.walk()


def keys_of(table: Table, depth: int, also: Collection[Column] = ()) -> Keys:
    """Where the table names each thing, by that thing's first column."""
    found: Keys = defaultdict(list)
    for each in reach(table, depth):
        if (each.column.is_linked or each.column in also) and not each.column.doubt:
            found[each.column.thing[0]].append(each)
    return dict(found)


def record_keys(question: Question) -> Keys:
    group = question.group
    return {group.thing[0]: [Reached(group)]} if group else keys_of(question.root, 2)


def candidates(question: Question, tables: list[Table], timeless: Collection[Table]) -> list[Listing]:
    """`timeless` are the tables whose rows the user says were always known."""
    keys, span, found = record_keys(question), question.span, list[Listing]()
    for table in tables:
        deadline = next((Reached(each) for each in table.times if each.planned), None)
        if (table.time or deadline or table in timeless) and (table is not question.root or question.group):
            own = keys_of(table, 2 if table is question.events else 1, [question.group] if question.group else [])
            for by in _joins(table, own, keys):
                found.append(_listing(table, by, span, time=None if table.time or table in timeless else deadline))
    found.sort(key=lambda each: (-max(above.column.distinct for _, above in each.by), -len(each.by), _hops(each)))
    for each in found:
        if max(above.column.distinct for _, above in each.by) < _entities(question) / 20:
            _about_others(each)
    direct = [each for each in found if each.is_own and not any(own.path for own, _ in each.by)]
    for each in [each for each in direct if len(each.by) == 1][:_GROUPED]:
        _group_documents(each, span)
    for each in direct[:_TRACK_RECORDS]:
        if each.rows_a_key <= _LAST_INSIDE and not each.group:
            each.lists += islice(_track_records(each, span), 2)
    peers = list(islice(_peers(question), 2 * _PEER_LABELS))
    found = [*found[: MAX_LISTS - len(peers)], *peers]
    if question.asked and _has_clock(question.asked, span):
        for each in (inner for listing in found for inner in listing.walk()):
            _wait_for_outcomes(each, span)
    return found


def _has_clock(time: Column, span: Span) -> bool:
    """Whether it has times of day, and not only dates."""
    return not span.plain and bool(np.nansum(time.values % DAY))


def _wait_for_outcomes(listing: Listing, span: Span) -> None:
    """A trip's delay is not known as it begins. If no other time says when it is, its row counts from a day later."""
    table = listing.table
    if table is None or table.time is None or table.time.path or len(table.times) > 1:
        return
    numbers = (each.name for each in table.columns if each.kind in ("integer", "number"))
    outcome = next((name for name in numbers if names.has(name, _MEASURED_LATER)), None)
    if outcome and _has_clock(table.time.column, span):
        listing.time = derived_time(table, "a_day_later", f"{quoted(table.time.column.name)} + INTERVAL 1 DAY")
        table.note = f"nothing says when {outcome} was known, so its rows count from a day later"


def derived_time(table: Table, name: str, sql: str) -> Reached:
    """A time that only the spec computes. Nothing was measured of it."""
    table.derive = table.derive | {name: sql}
    return Reached(Column(table, name, "time", 0, 0, 0, 0))


def _about_others(
    listing: Listing, last: int = _LAST_OF_OTHERS, note: str = "what others like it did lately"
) -> Listing:
    listing.is_own, listing.last, listing.note = False, last, note
    return listing


def _entities(question: Question) -> int:
    return max((each.column.distinct for same in record_keys(question).values() for each in same[:1]), default=1)


def _hops(listing: Listing) -> int:
    return sum(len(own.path) + len(above.path) for own, above in listing.by)


def _joins(table: Table, own: Keys, above: Keys) -> Iterator[list[tuple[Reached, Reached]]]:
    """Each thing that both name, in each of its roles, and then all those things at once."""
    shared = [thing for thing in own if thing in above]
    pairs = [list(islice(product(own[thing], above[thing]), 4)) for thing in shared]
    joins, together = [[pair] for same in pairs for pair in same], []
    for same in pairs:
        namesakes = [(a, b) for a, b in same if a.column.name == b.column.name and not (a.path or b.path)]
        together += namesakes or same[:1]
    if len(together) > 1:
        joins.append(together)
    direct = {mine.column.thing[0] for by in joins for mine, _ in by if not mine.path}
    for by in joins:
        is_lookup = table.key and set(table.key) <= {mine.column for mine, _ in by if not mine.path}
        # An order's rows are found by the order. Its customer's would be the same, if each has only one.
        roundabout = any(
            mine.path and mine.column.unique and mine.path[0].columns[0].thing[0] in direct for mine, _ in by
        )
        if not (is_lookup or roundabout or any(mine.column.unique and not mine.path for mine, _ in by)):
            yield by


def _listing(table: Table, by: list[tuple[Reached, Reached]], span: Span, time: Reached | None = None) -> Listing:
    known = [own.column for own, _ in by if not own.path]
    fields = [*[age(span)] * bool(table.time or time), *item_fields(table, known, span)]
    fields = [each for each in fields if not any(each.reads[:1] == (own,) for own, _ in by)]
    [(own, above), *more] = by
    words = names.subject(own.column.name) or [own.column.name]
    # A record that names two things of one kind, such as two teams, has lists for each.
    if (
        sum(each.table is above.column.table for each in above.column.thing) > 1
        and own.column.name != above.column.name
    ):
        words = [*words, "of", *names.subject(above.column.name)]
    if own.path and (owner := own.path[-1].parent.name.rpartition(".")[2].lower().removesuffix("s")) not in words:
        words = [owner, *words]
    name = f"{table.name.rpartition('.')[2]}/{'_'.join(words) if not more else 'all_keys'}"
    return Listing(name, table, by, fields, time=time)


def _peers(question: Question) -> Iterator[Listing]:
    """If a question is about an event: the earlier ones that share a label with it, such as orders to one region."""
    span = question.span
    for lookup in question.root.lookups if question.asked else ():
        table = lookup.parent
        if not is_event(table, span):
            continue
        labels = [
            each
            for each in reach(table, 1)
            if each.column.kind == "text" and 3 <= each.column.distinct <= table.rows / 20
            if not (each.column.doubt or each.column.is_linked)
        ]
        for each in sorted(labels, key=lambda each: each.column.distinct)[:_PEER_LABELS]:
            peers = _listing(table, [(each, Reached(each.column, (lookup, *each.path)))], span, _settled(table))
            yield _about_others(peers)


def _settled(table: Table) -> Reached | None:
    """The time of the later event that most rows come to. Others' latest rows say most once they have."""
    path = table.time.path if table.time else ()
    later = (each for each in later_events(path[-1].parent if path else table) if each.share_filled > 0.5)
    return next((Reached(each, path) for each in later), None)


def _track_records(listing: Listing, span: Span) -> Iterator[Listing]:
    """For each item of a short list: the earlier rows of what it names, such as a seller's other sales."""
    table, used = listing.table, [own.column for own, _ in listing.by]
    named = [each for each in table.columns if each.is_linked and each not in used] if table and table.time else []
    for column in sorted(named, key=lambda each: -each.distinct):
        if table and not column.doubt and column.share_filled > 0.9 and column.distinct * 3 <= table.rows:
            inner = _listing(table, [(Reached(column), Reached(column))], span, _settled(table))
            yield _about_others(inner, _LAST_INSIDE, f"the track record of each item's {column.name}")


def _group_documents(listing: Listing, span: Span) -> None:
    """Where rows that share a number came together, as an invoice's lines do, each number becomes one item."""
    table, entity = listing.table, listing.by[0][0].column
    if table is None or table.time is None or table.time.path or len(listing.by) > 1:
        return
    numbers = [
        each
        for each in table.columns
        if each.kind in ("integer", "text") and each is not entity and each not in table.times
        if entity.distinct <= each.distinct <= table.rows / 2
    ]
    for column in sorted(numbers, key=lambda each: -each.distinct)[:4]:
        together = f"max(_t) - min(_t) <= {span.slack / 24} AND count(DISTINCT {entity.sql}) <= 1"
        groups = (
            f"FROM {table.timed} WHERE hash({column.sql}) % {column.distinct // 2_000 + 1} = 0 GROUP BY {column.sql}"
        )
        [share] = table.one(f"SELECT avg(one::INT) FROM (SELECT {together} AS one {groups} HAVING count(*) > 1)")
        if (share or 0) >= 0.98 and column.share_filled == 1:
            fixed = set(fixed_by(column))
            lines = [each for each in listing.fields[1:] if each.reads[0].column is not column]
            common = [each for each in lines if each.reads[0].column in fixed or _is_looked_up_by(each, fixed)]
            lines = [each for each in lines if each not in common]
            listing.group, listing.note = column, f"the rows of one {column.name} came together, and are one item"
            if names.identifies(column.name) and (noun := "_".join(names.subject(column.name))):
                listing.name = f"{noun.removesuffix('s')}s/{listing.name.partition('/')[2]}"
            listing.fields = [age(span), *common, *totals(lines)]
            listing.lists += [Listing("lines", None, [], lines, last=32)] * any(not each.doubt for each in lines)
            return


def _is_looked_up_by(field: Field, columns: set[Column]) -> bool:
    return bool(field.reads[0].path) and set(field.reads[0].path[0].columns) <= columns


def fixed_by(column: Column) -> list[Column]:
    """The other columns of its table that have one value for nearly each of its values."""
    table = column.table
    others = [each for each in table.columns if each is not column and each.distinct <= 2 * column.distinct]
    if not others:
        return []
    same = ", ".join(f"(min({each.sql}) = max({each.sql}))::INT" for each in others)
    some = f"WHERE hash({column.sql}) % {column.distinct // 2_000 + 1} = 0 AND {column.sql} IS NOT NULL"
    groups = f"SELECT {same} FROM {table.view} {some} GROUP BY {column.sql} HAVING count(*) > 1"
    shares = table.one(f"SELECT avg(COLUMNS(*)) FROM ({groups})")
    return [each for each, share in zip(others, shares, strict=True) if (share or 0) >= 0.95]


def totals(fields: list[Field]) -> list[Field]:
    """For a group of rows: their count, some sums, and where there are few numbers, quantities times prices."""
    numbers = sorted((each for each in fields if each.is_number and not each.doubt), key=lambda each: -each.merit)
    found = [Field("rows", "count(*)"), *(Field(f"sum_of_{each.name}", "sum({0})", each.reads) for each in numbers[:4])]
    for one, other in product(numbers if len(numbers) <= 3 else (), repeat=2):
        if (one.reads[0].column.kind, other.reads[0].column.kind) == ("integer", "number"):
            found.append(Field(f"sum_of_{one.name}_times_{other.name}", "sum({0} * {1})", one.reads + other.reads))
    return found


def by_period(listing: Listing, span: Span) -> Listing | None:
    """For a history that is too long to keep: its totals in each of the last periods."""
    table = listing.table
    if table is None or table.time is None or span.plain or listing.time or listing.group:
        return None
    lengths = {"year": 15 * YEAR, "month": YEAR / 2, "week": 45 * DAY, "day": 5 * DAY, "hour": 0}
    unit = next(name for name, least in lengths.items() if span.length >= least)
    group = Field(unit, f"date_trunc('{unit}', {{0}})", (table.time,))
    name, note = f"{listing.name.partition('/')[0]}/{unit}", "long histories are cut, so here are their totals"
    return Listing(name, table, listing.by, [age(span), *totals(listing.fields)], last=12, group=group, note=note)


def entity_fields(group: Column) -> list[Field]:
    """Of an entity that no table lists in full: what all its rows agree in, and what a table of some of them has."""
    looked_up = (each for each in reach(group.table, 1) if each.path and each.path[0].columns == [group])
    found = (value_field(each, group.distinct) for each in (*map(Reached, fixed_by(group)), *looked_up))
    return [each for each in found if each]


def offer_labels(listing: Listing, columns: list[Column]) -> None:
    """What a target lists, such as products, belongs in the history too, however many kinds there are."""
    lines = next((each for each in listing.lists if each.table is None), listing)
    for column in columns:
        lines.fields = [each for each in lines.fields if each.reads != (Reached(column),)]
        lines.fields.append(Field(column.name, "{0}", (Reached(column),), needed=True))
