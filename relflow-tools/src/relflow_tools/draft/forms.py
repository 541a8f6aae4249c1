"""The two ways to ask. Each checks its arguments, works out the database, and offers everything worth a trial."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import relflow as rf
from relflow_data.misspelling import suggestion
from relflow_tools.draft import times
from relflow_tools.draft.fields import Field, age, record_fields
from relflow_tools.draft.identifiers import quoted
from relflow_tools.draft.links import break_circles
from relflow_tools.draft.lists import Listing, candidates, derived_time, entity_fields, keys_of, offer_labels
from relflow_tools.draft.question import MIN_ANSWERS, Question, choose_cutoffs, span_of, split_questions, window_of
from relflow_tools.draft.sources import Sources
from relflow_tools.draft.spec_file import Plan
from relflow_tools.draft.structure import ALWAYS, Corrections, work_out
from relflow_tools.draft.tables import Column, Reached, Table, table_named
from relflow_tools.nest.expressions import parse

_FORMS = "Give either --questions with --time and --target, or --each with --of, --predict and --window."
#: A column of the questions with more different values than this says who is asked about. Others describe the case.
_FEW_KINDS = 200


@dataclass(frozen=True)
class Asking:
    """The arguments of `draft` that say what is asked."""

    questions: str | os.PathLike[str] | None
    time: str | None
    target: str
    known: str | None
    each: str | None
    of: str | None
    predict: str | None
    window: str | int | None
    where: str | None

    def __post_init__(self) -> None:
        own = ("each", "predict", "window") if self.questions is None else ("questions", "time")
        other = ("known",) if self.questions is None else ("each", "of", "predict", "window", "where")
        if missing := [name for name in own if getattr(self, name) is None]:
            raise rf.SchemaError(f"--{missing[0]} is missing. {_FORMS}" if len(missing) < 3 else _FORMS)
        if extra := [name for name in other if getattr(self, name) is not None]:
            raise rf.SchemaError(f"--{extra[0]} belongs to the other way to ask. {_FORMS}")


def from_questions(sources: Sources, asking: Asking, corrections: Corrections) -> Plan:
    root = sources.table(asking.questions or "")
    _leave_out_answers(sources, asking.target, root)
    for table in sources.tables:
        times.read_written_times(table, cutoffs=table is root)
    asked, answer = root.column(asking.time or "", "--time"), root.find(asking.target)
    name = next((each for each in root.names if each.lower() == asking.target.lower()), None)
    if name is None:
        raise rf.SchemaError(
            f"--target: {root.name} has no column {asking.target}. {suggestion(asking.target, root.names)}"
        )
    [answered] = root.one(f"SELECT count({quoted(name)}) FROM {root.view} WHERE {asked.sql} IS NOT NULL")
    if answered < MIN_ANSWERS:
        raise rf.DataError(
            f"{root.name} has {answered:,} questions with a time and an answer, and a draft needs {MIN_ANSWERS}. "
            "Add earlier cases, or let --each make the questions."
        )
    span = span_of(asked, "--time")
    root.time, root.times = Reached(asked), [each for each in root.columns if each.kind == "time" or each is asked]
    about = [each for each in root.columns if each.kind in ("integer", "text") and each not in (asked, answer)]
    root.columns = [each for each in root.columns if each is not answer]
    work_out(sources, corrections, span, asked, about, root)
    if not any(each.is_linked for each in root.columns):
        raise rf.DataError(
            f"No column of {root.name} refers to another table, by its name or its values. Say which does, as in "
            f"--link {root.name}.{(about or root.columns)[0].name}=TABLE.COLUMN."
        )
    break_circles(root, sources.tables)
    target = {"value": quoted(name)} | ({"known": asking.known} if asking.known else {})
    question = Question(root, span, name, target, asked, answer)
    split_questions(question)
    root.key = _key_of_questions(root, asked)
    for column in _read_by(root, asking.known, "--known"):
        column.doubt = "it says when the answer was known" if column is not asked else None
    if asking.known:
        # Otherwise the data would end with the last question, before its answer was known.
        known = f"({asking.known})::DOUBLE" if span.plain else f"epoch(({asking.known})::TIMESTAMP)"
        [last] = root.one(f"SELECT max({known}) FROM {root.view} WHERE {quoted(name)} IS NOT NULL")
        root.until = question.written(max(last or 0, asked.high) + max(span.slack, 1))
    # The questions' other times are what is known of them, unless they lie ahead. Those `nest` keeps null.
    times.mark_planned(root)
    asked.doubt, asked.planned = None, False
    lists = candidates(question, sources.tables, _timeless(sources, corrections))
    return Plan(question, list(record_fields(question)), [*_earlier_answers(question, asking.known), *lists])


def _leave_out_answers(sources: Sources, target: str, questions: Table | None) -> None:
    """A folder may hold predictions, or more of the questions."""
    for table in list(sources.tables):
        own = set(map(str.lower, table.names))
        copy = questions and table is not questions and own >= set(map(str.lower, questions.names))
        if copy or any(each.startswith(f"{target.lower()}.") for each in own):
            sources.tables.remove(table)
            sources.left_out[table.name] = "it has the questions' own columns" if copy else "it holds predictions"


def _timeless(sources: Sources, corrections: Corrections) -> list[Table]:
    return [each for each in sources.tables if (corrections.time_of(each) or "").lower() == ALWAYS and not each.time]


def _read_by(table: Table, expression: str | None, flag: str, grouped: bool = False) -> list[Column]:
    if expression is None:
        return []
    parsed = parse(table.connection, expression, table.names, flag, grouped=grouped)
    if grouped and not parsed.aggregates:
        raise rf.SchemaError(f"{flag}: {expression} must sum up rows, as count(*) > 0 or sum(amount) does.")
    return [each for each in table.columns if each.name.lower() in parsed.columns]


def _key_of_questions(root: Table, asked: Column) -> list[Column]:
    """Records keep their key, by which predictions are matched to cases, and it is no input."""
    linked = [each for each in root.columns if each.is_linked and each.share_filled == 1]
    subjects = [each for each in linked if each.distinct > _FEW_KINDS]
    keys = (subjects, [*subjects, asked], linked, [*linked, asked])
    return next((key for key in keys if key and key != [asked] and root.is_unique(key)), [])


def _earlier_answers(question: Question, known: str | None) -> Iterator[Listing]:
    """The questions once more, as a table whose rows come to be when their answers are known."""
    root, answer = question.root, question.answer
    entity = question.entity
    if known and answer and not entity.unique:
        earlier = replace(root, name="answers", key=[], lookups=[], note="an answer counts from when it was known")
        earlier.time = derived_time(earlier, "answer_known", known)
        fields = [age(question.span), Field("answer", "{0}", (Reached(answer),))]
        yield Listing("earlier_answers", earlier, [(Reached(entity), Reached(entity))], fields, last=16)


def each_entity(sources: Sources, asking: Asking, corrections: Corrections) -> Plan:
    if asking.of is None and len(sources.tables) > 1:
        raise rf.SchemaError(f"--of is missing. {_FORMS}")
    _leave_out_answers(sources, asking.target, None)
    for name, reason in sources.left_out.items():
        if name.lower() in ((asking.of or "").lower(), (asking.each or "").lower()):
            raise rf.DataError(f"The table {name} cannot be used: {reason.rstrip('.')}. Mend it, or name another.")
    events = table_named(sources.tables, asking.of or sources.tables[0].name, "--of")
    for table in sources.tables:
        times.read_written_times(table)
    if asking.time:
        corrections = replace(corrections, times={events.name: asking.time, **corrections.times})
    each = asking.each or ""
    own_table = next((table for table in sources.tables if table.name.lower() == each.lower()), None)
    if own_table is None and not events.find(each):
        offered = suggestion(each, [*(table.name for table in sources.tables), *events.names])
        raise rf.SchemaError(f"--each: {each} is neither a table nor a column of {events.name}. {offered}")
    example = _example_time(events, sources, corrections)
    asked = [column for column in own_table.columns if column.unique] if own_table else [events.column(each, "--each")]
    work_out(sources, corrections, span_of(example, "--time"), example, asked, None)
    if events.time is None:
        raise _no_time(events)
    home = None if own_table else _complete_key(asked[0])
    root = own_table or (home.table if home else events)
    group = None if own_table or home else asked[0]
    break_circles(events, sources.tables)
    named = keys_of(events, 2, asked)
    key = [group] if group else root.key
    if (root is events and not group) or not key or any(column.thing[0] not in named for column in key):
        raise rf.DataError(
            f"No column of {events.name} refers to {root.name}, by its name or its values. Say which does, as in "
            f"--link {events.name}.COLUMN={root.name}.{(key or root.columns)[0].name}."
        )
    by = [(Reached(asked[0]) if home else named[column.thing[0]][0], Reached(column)) for column in key]
    span = span_of(events.time.column, "--time")
    window, seconds = window_of(asking.window or "", span)
    read = _read_by(events, asking.predict, "--predict", grouped=True) + _read_by(events, asking.where, "--where")
    target = {"window": window, **({"where": asking.where} if asking.where else {}), "value": asking.predict}
    question = Question(root, span, asking.target, target, events=events, group=group)
    [(kind,)] = events.connection.execute(
        f"SELECT typeof(({asking.predict})) FROM {events.view} WHERE false"
    ).fetchall()
    question.target_is_list = kind.endswith("]")
    choose_cutoffs(question, window, seconds, group.distinct if group else root.rows)
    lists = candidates(question, sources.tables, _timeless(sources, corrections))
    fields = entity_fields(group) if group else list(record_fields(question))
    for listing in (each for each in lists if each.table is events):
        # What is the same in all of an entity's rows is said once, in its record.
        copies = [each.reads for each in fields if group]
        listing.fields = [each for each in listing.fields if each.reads not in copies]
        if question.target_is_list and listing.is_own:
            offer_labels(listing, _read_by(events, asking.predict, "--predict", grouped=True))
    if len(by) == 1 and not (by[0][0].path or question.target_is_list or any(column.doubt for column in read)):
        answer = Field("answer", (asking.predict or "").replace("{", "{{").replace("}", "}}"))
        earlier = Listing("last_window", events, by, [answer], 1, group=by[0][0].column, window=window)
        earlier.where, earlier.note = asking.where, "the answer for the window that has just ended"
        lists.append(earlier)
    return Plan(question, fields, lists, by)


def _complete_key(column: Column) -> Column | None:
    """Another table's key that has every value of the column. Asking about its rows then leaves nobody out."""
    for key in (each for each in column.thing if each.unique and each.table.key == [each]):
        absent = f"FROM {column.table.view} c ANTI JOIN {key.table.view} p ON c.{column.sql} = p.{key.sql}"
        if not column.table.one(f"SELECT count(c.{column.sql}) {absent}")[0]:
            return key
    return None


def _example_time(events: Table, sources: Sources, corrections: Corrections) -> Column:
    """A time of the events, or else of the largest table that has one, as they may take theirs from it."""
    if name := corrections.time_of(events):
        return events.column(name, "--time")
    for table in (events, *sorted(sources.tables, key=lambda each: -each.rows)):
        if found := [each for each in table.columns if each.kind == "time" and each.distinct > 1]:
            return min(found, key=lambda each: each.high - each.low)
    raise _no_time(events)


def _no_time(events: Table) -> rf.DataError:
    return rf.DataError(
        f"Nothing says when the rows of {events.name} came to be, so none can be told to be in the future. "
        f"Name the column with --time {events.name}=COLUMN. It may hold numbers. If it is text, pass --date-format."
    )
