"""The values that a record or an item could hold: its table's own, and those of the rows that it looks up."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from relflow_tools.draft import names
from relflow_tools.draft.association import explained, ranks
from relflow_tools.draft.question import Question
from relflow_tools.draft.tables import Column, Lookup, Reached, Table
from relflow_tools.draft.times import DAY, YEAR, Span, later_events

#: A label is offered if each of its values comes in so many rows, or if it has few values; never if more than the most.
_ROWS_A_LABEL, _FEW_LABELS, _MOST_LABELS = 10, 200, 5_000
_DATE_PARTS = {"year", "quarter", "month", "week", "day", "minute", "second"}


@dataclass(eq=False)
class Field:
    """`template` is SQL, with {0}, {1} and so on for the columns that it `reads`. The first of those is its subject."""

    name: str
    template: str
    reads: tuple[Reached, ...] = ()
    #: How far the trial's predictions move without it, as a share of their spread.
    effect: float = 0.0
    #: Whether it stays whatever its effect, as the labels that the target lists do.
    needed: bool = False

    @property
    def doubt(self) -> str | None:
        return next(filter(None, (each.column.doubt for each in self.reads)), None)

    @property
    def merit(self) -> float:
        """Among many looked-up columns, some have an effect by chance."""
        return self.effect / 2 if self.reads and self.reads[0].path else self.effect

    @property
    def is_number(self) -> bool:
        return self.template == "{0}" and self.reads[0].column.kind in ("integer", "number")


def reach(table: Table, depth: int, known: Collection[Column] = ()) -> list[Reached]:
    """The table's columns, and those up to `depth` lookups away, but for what its `known` columns look up."""
    found, paths = [Reached(each) for each in table.columns], list[tuple[Lookup, ...]]([()])
    for _ in range(depth):
        paths = [
            (*path, each)
            for path in paths
            for each in (path[-1].parent if path else table).lookups
            # What the very key of the last lookup leads to is a lookup of the table before it too.
            if not set(each.columns) <= ({other for _, other in path[-1].pairs} if path else set(known))
            if not any(column.doubt for column in each.columns)
        ]
        for path in paths:
            arrival = {other for _, other in path[-1].pairs}
            found += [Reached(each, path) for each in path[-1].parent.columns if each not in arrival]
    return found


def age(span: Span) -> Field:
    name = "time_ago" if span.plain else "hours_ago" if span.length < 5 * DAY else "days_ago"
    return Field(name, name)


def value_field(reached: Reached, rows: int) -> Field | None:
    """None for what no model could learn from in a table of so many `rows`."""
    column = reached.column
    if column.kind == "time" or column in column.table.times or column.share_filled < 0.001:
        return None
    if column.distinct == 1 and column.share_filled == 1:
        return None
    coded = column.kind == "integer" and (column.is_linked or names.identifies(column.name))
    if column.kind == "integer" and column.unique and column.high - column.low < 2 * column.filled:
        coded = True
    if (coded or column.kind == "text") and not (column.doubt and column.kind != "text"):
        most = max(min(rows // _ROWS_A_LABEL, _MOST_LABELS), min(_FEW_LABELS, rows // 2))
        if column.distinct > (_FEW_LABELS if coded and not column.is_linked else most):
            return None
        # A label for a period, such as a season, has no value that training meets again later.
        time = column.table.time
        if time and not time.path and explained(column.values, ranks(time.column.values), label=True) >= 0.95:
            return None
    return Field(column.name, "{0}::VARCHAR" if coded else "{0}", (reached,))


def _between(later: Reached, earlier: Reached, span: Span) -> Field:
    column = later.column
    needless = names.TIME | {"on", *names.words(column.table.name.removesuffix("s"))}
    what = "_".join(each for each in names.words(column.name) if each not in needless) or column.name
    if span.plain:
        return Field(f"time_to_{what}", "{0} - {1}", (later, earlier))
    return Field(f"days_to_{what}", "(epoch({0}) - epoch({1})) / 86400", (later, earlier))


def _repeats_time(column: Column, span: Span) -> bool:
    """Whether it is a part of its row's date, such as the week's number. An item's age says that better."""
    dated = column.table.time is not None and not span.plain
    return dated and column.kind == "integer" and column.name.lower() in _DATE_PARTS


def item_fields(table: Table, by: Collection[Column], span: Span) -> Iterator[Field]:
    """Of a list's items. `by` are the columns that the record has already."""
    for each in reach(table, 1, by):
        column, owner = each.column, each.column.table
        # A table that has nearly as many rows, under a compound key, is a history of its own.
        if each.path and len(each.path[0].pairs) > 1 and owner.time and owner.rows > table.rows / 5:
            continue
        if column not in by and not _repeats_time(column, span) and (found := value_field(each, table.rows)):
            yield found
        if column not in owner.times or table.time is None or column is table.time.column:
            continue
        # Of a looked-up row, only a deadline says something about this one, unless the two are one event.
        shared = each.path in ((), table.time.path[:1])
        if column.planned or (shared and (column.doubt or column in later_events(owner))):
            yield _between(each, table.time, span)


def record_fields(question: Question) -> Iterator[Field]:
    root, span = question.root, question.span
    for each in reach(root, 3):
        column, owner = each.column, each.column.table
        if column is question.asked:
            continue
        # What a record is about must be of few kinds, or the model would learn each by heart.
        is_subject = (column.is_linked and column.distinct > _FEW_LABELS) or root.key == [column]
        if (column.doubt or not is_subject) and (found := value_field(each, max(question.training_records, root.rows))):
            # A part of the key is no input, even under another name. A value that is computed from it is one.
            yield replace(found, template="{0}::VARCHAR") if column in root.key else found
        if column in owner.times and question.asked:
            yield _between(each, Reached(question.asked), span)
        elif column in owner.times and each == root.time:
            yield age(span)
        elif column in owner.times and column.kind == "time":
            yield Field(f"year_of_{column.name}", "year({0})", (each,))
    if question.asked and not span.plain:
        parts = {"hour": ("hour", 0), "weekday": ("dayname", 30 * DAY), "month": ("monthname", 2 * YEAR)}
        for name, (function, least) in (parts | {"year": ("year", 5 * YEAR)}).items():
            # Where questions come in batches, the day of a batch says nothing about a later one.
            if span.length >= least and (name in ("month", "year") or question.asked.distinct > span.length / DAY / 2):
                yield Field(name, f"{function}({{0}})", (Reached(question.asked),))
