"""What is asked, in either form: a table of questions, or something about each entity's coming rows."""

import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import relflow as rf
from relflow_tools.draft.association import quantile
from relflow_tools.draft.tables import Column, Table
from relflow_tools.draft.times import DAY, YEAR, Span

#: With fewer answers, no model can be trained, validated and tested.
MIN_ANSWERS = 30
#: The shares of the questions, or of the cutoffs, after which validation and the test begin.
_SPLITS = {"validate": 0.7, "test": 0.85}
#: There are at most so many cutoffs, and no more than give about so many records.
_MOST_CUTOFFS, _MOST_RECORDS = 24, 500_000
#: The share of the data's span that passes before the first cutoff, so that records have a history.
_HISTORY = 0.2
_SECONDS = {"second": 1, "minute": 60, "hour": 3_600, "day": DAY, "week": 7 * DAY, "month": YEAR / 12, "year": YEAR}


@dataclass
class Question:
    """A record is a row of `root`, or with `group` all the rows that share that column.

    Attributes:
        asked: The time of a question. None if `cutoffs` is a grid.
        answer: The column of the answers, in a table of questions.
        events: The table whose coming rows are asked about.
        target: The target's entry in the spec, and `name` its name.
        training_ends: In seconds: the first question of validation, or the last cutoff of training.
    """

    root: Table
    span: Span
    name: str
    target: dict[str, Any]
    asked: Column | None = None
    answer: Column | None = None
    events: Table | None = None
    group: Column | None = None
    cutoffs: dict[str, Any] = field(default_factory=lambda: {"each": "event"})
    splits: dict[str, Any] = field(default_factory=dict)
    training_ends: float = math.inf
    training_records: int = 0
    target_is_list: bool = False

    @property
    def entity(self) -> Column:
        """The column of `root` that best says who is asked about."""
        named = [each for each in self.root.columns if each.is_linked] if self.asked else self.root.key
        return self.group or max(named, key=lambda each: each.distinct)

    def written(self, seconds: float) -> Any:
        """A time as a spec has it."""
        if self.span.plain:
            return math.floor(seconds)
        time = datetime.fromtimestamp(math.floor(seconds), UTC).replace(tzinfo=None)
        return time.date() if not math.floor(seconds) % DAY else time


def span_of(time: Column, flag: str) -> Span:
    """Without a few strays at either end."""
    if time.kind not in ("time", "integer", "number"):
        raise rf.DataError(f"{flag}: {time} holds neither times nor numbers. Pass --date-format, or name another.")
    low, high = (quantile(time.values, share) for share in (0.001, 0.999))
    margin = (high - low) / 20
    return Span(
        time.low if time.low >= low - margin else low,
        time.high if time.high <= high + margin else high,
        plain=time.kind != "time",
    )


def split_questions(question: Question) -> None:
    """By time if the questions were asked at three times or more, and otherwise by what they are about."""
    table, asked = question.root, question.asked
    assert asked is not None
    shares = list(_SPLITS.values())
    [times, count] = table.one(
        f"SELECT quantile_disc({asked.as_number}, {shares}), count(DISTINCT {asked.sql}) FROM {table.view}"
    )
    if count < 3:
        question.splits = {"by": question.entity.name, "validate": 0.15, "test": 0.15}
        question.training_records = table.rows
        return
    if not question.span.plain and question.span.length > 60 * DAY:
        times = [each // DAY * DAY for each in times]
    if not asked.low < times[0] < times[1]:  # Many questions share a time.
        latest = f"SELECT DISTINCT {asked.as_number} t FROM {table.view} WHERE t IS NOT NULL ORDER BY t DESC LIMIT 2"
        times = table.one(f"SELECT min(t), max(t) FROM ({latest})")
    question.splits = dict(zip(_SPLITS, map(question.written, times), strict=True))
    question.training_ends = math.floor(times[0])
    question.training_records = table.one(f"SELECT count(*) FROM {table.view} WHERE {asked.as_number} < {times[0]}")[0]


def window_of(given: str | float, span: Span) -> tuple[str | float, float]:
    """As a spec has it, and in seconds."""
    if span.plain:
        if not re.fullmatch(r"[1-9]\d{0,11}", str(given)):
            raise rf.SchemaError(f"--window {given}: the times are plain numbers, so give a whole number of them.")
        return int(given), int(given)
    if not (found := re.fullmatch(rf"([1-9]\d{{0,5}}) ?({'|'.join(_SECONDS)})s?", str(given).strip().lower())):
        raise rf.SchemaError(f"--window {given} is not a length of time. Write it as '30 days' or '1 month'.")
    return f"{found[1]} {found[2]}{'s' * (found[1] != '1')}", int(found[1]) * _SECONDS[found[2]]


def choose_cutoffs(question: Question, window: str | float, seconds: float, entities: int) -> None:
    """One window apart, so that no two answers of an entity overlap, and as late as answers are known."""
    span, months = question.span, round(seconds / _SECONDS["month"]) if re.search("month|year", str(window)) else 0
    unit = 1 if span.plain else DAY if seconds >= DAY else seconds
    end = datetime.fromtimestamp(0 if span.plain else span.end, UTC)

    def before_end(windows: int) -> float:
        if not months:
            return span.end // unit * unit - windows * seconds
        year, month = divmod(12 * end.year + end.month - 1 - windows * months, 12)
        return datetime(max(year, 1), month + 1, 1, tzinfo=UTC).timestamp()

    most = min(_MOST_CUTOFFS, max(_MOST_RECORDS // max(entities, 1), 5))
    times = [time for count in range(most, 0, -1) if (time := before_end(count)) > span.start]
    times = max([each for each in times if each >= span.start + _HISTORY * span.length], times[-3:], key=len)
    if len(times) < 3:
        assert question.events is not None
        raise rf.DataError(
            f"{question.events.name} runs from {question.written(span.start)} to {question.written(span.end)}, which "
            f"leaves no room to train, validate and test on windows of {window}. Pass a shorter --window."
        )
    held = max(1, round(len(times) * (1 - _SPLITS["test"])))
    question.cutoffs = {"from": question.written(times[0]), "to": question.written(times[-1]), "every": window}
    question.splits = {"validate": question.written(times[-2 * held]), "test": question.written(times[-held])}
    question.training_ends, question.training_records = times[-2 * held - 1], entities * (len(times) - 2 * held)
