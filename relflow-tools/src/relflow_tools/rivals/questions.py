"""The kinds of target that can be compared, told from a truth's and an output's Arrow types, and their scores."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow_data.nested_paths import Indices, Path, as_records, owners, unnest, values_at
from relflow_tools.models.outputs import chance_member, ranked_member
from relflow_tools.rivals import learners
from relflow_tools.rivals.baskets import Baskets, places_within
from relflow_tools.rivals.concordance import Waits
from relflow_tools.rivals.features import Features, features
from relflow_tools.rivals.learners import LEAST_CHANCE, Lesson
from relflow_tools.rivals.levels import Flags, Labels, Level, Numbers, Place, as_numbers, as_text, is_list, plain
from relflow_tools.rivals.results import Metric

#: Each class costs a tree a round. Rarer ones are learned as one, whose chance is shared out by their counts.
_MAX_CLASSES = 40
_USUAL_K = 10

Scores = Iterator[tuple[str, Numbers]]


class Incomparable(Exception):  # noqa: N818 (It is no error, but the reason that a target is skipped.)
    """Why a target cannot be compared."""


@dataclass
class Material:
    """What rivals learn from. `records` are those of the training, validation and judged `tables`, in turn.

    `weights` has one for each record. Those of the judged rows are never used.
    """

    tables: Sequence[pa.Table]
    records: Level
    ages: Collection[Place] = ()
    seed: int = 0
    weights: Numbers | None = None

    @cached_property
    def features(self) -> Features:
        return features(self.records, self.ages)

    @cached_property
    def counts(self) -> Any:
        return learners.label_counts(self.records)

    def truths(self, path: Path) -> list[pa.Array]:
        if any(path[0] not in table.column_names for table in self.tables):
            raise Incomparable(f"The training rows have no column {path[0]!r}.")
        return [plain(values_at(as_records(table.select([path[0]])), path)) for table in self.tables]

    def lesson(self, answers: np.ndarray, classes: int | None, answered: Flags) -> Lesson:
        """Every judged row is predicted, and its answer is never looked at."""
        ends = np.cumsum([len(table) for table in self.tables])
        train, validate, judged = np.split(np.arange(ends[-1]), ends[:-1])
        train, validate = train[answered[train]], validate[answered[validate]]
        if len(train) < 2 or not len(validate):
            raise Incomparable("Too few training or validation rows have an answer to fit a rival on.")
        return Lesson(answers, classes, train, validate, judged, self.weights)

    def predictions(self, lesson: Lesson) -> Scores:
        if not self.records.all_columns():
            raise Incomparable("No column is left for a rival to read.")
        yield "boosted trees", learners.trees(self.features, lesson, self.seed)
        if self.counts is not None:
            yield "label counts", learners.linear(self.counts, lesson)


def log_loss(chances: Numbers) -> Numbers:
    return np.asarray(-np.log(chances.clip(LEAST_CHANCE, 1)))


@dataclass(frozen=True)
class Quantity:
    """A number, scored by RMSE. Every `scores` is NaN for a row without an answer."""

    metric = Metric("rmse", rooted=True)

    def scores(self, truth: pa.Array, predicted: Numbers) -> Numbers:
        return np.square(as_numbers(truth) - predicted)

    def rivals(self, material: Material, truths: Sequence[pa.Array]) -> Scores:
        answers = np.concatenate([as_numbers(each) for each in truths])
        for name, predicted in material.predictions(material.lesson(answers, None, ~np.isnan(answers))):
            yield name, self.scores(truths[-1], predicted)


@dataclass(frozen=True)
class Choice:
    """One of several labels, scored by log loss."""

    metric = Metric("log_loss")

    def scores(self, truth: pa.Array, chances: Numbers) -> Numbers:
        """`chances` are those of the true labels."""
        return np.where(as_text(truth).is_valid(), log_loss(chances), np.nan)

    def rivals(self, material: Material, truths: Sequence[pa.Array]) -> Scores:
        labels = Labels.of(pa.concat_arrays([as_text(each) for each in truths]), material.records.trained)
        if labels.known < 2:
            raise Incomparable("The training rows all have one answer, or none, so no rival can be fitted.")
        known, classes = (labels.codes >= 0) & (labels.codes < labels.known), min(labels.known, _MAX_CLASSES)
        lesson = material.lesson(labels.codes.clip(0, classes - 1), classes, known)
        counts = np.bincount(labels.codes[lesson.taught], lesson.weights_of(lesson.taught), len(labels.values)).astype(
            np.float64
        )
        shares = np.where(np.arange(len(counts)) < classes - 1, 1, counts / counts[classes - 1 :].sum())
        share = np.where(known, shares[labels.codes], 0)[lesson.judged]
        for name, chances in material.predictions(lesson):
            yield name, self.scores(truths[-1], chances[np.arange(len(share)), lesson.answers[lesson.judged]] * share)
        # With very many labels, as for the next product, what tells most is whether the record holds one already.
        if labels.known > _MAX_CLASSES:
            record = np.flatnonzero(labels.codes >= 0)
            baskets = Baskets(material.records, record, replace(labels, codes=labels.codes[record]), lesson)
            if baskets.chain:
                chances = baskets.chances(labels.codes[lesson.judged], material.ages, material.seed)
                yield "trees over own labels", self.scores(truths[-1], chances)


@dataclass(frozen=True)
class YesOrNo:
    """Scored by log loss. Yes is the `positive` label, or else true."""

    positive: str | None = None
    metric = Metric("log_loss")

    def is_yes(self, values: pa.Array) -> pa.Array:
        if self.positive is not None:
            return pc.equal(as_text(values), self.positive)
        values = plain(values)
        return pc.if_else(values.is_null(nan_is_null=True), None, values.cast(pa.bool_()))

    def scores(self, truth: pa.Array, chances: Numbers) -> Numbers:
        """`chances` are those of yes."""
        yes = as_numbers(self.is_yes(truth))
        return log_loss(yes * chances + (1 - yes) * (1 - chances))

    def rivals(self, material: Material, truths: Sequence[pa.Array]) -> Scores:
        return Choice().rivals(material, [self.is_yes(each) for each in truths])


@dataclass(frozen=True)
class Ranking:
    """A list of labels, scored by NDCG at `k` over all true ones. An empty list has nothing to rank."""

    k: int = _USUAL_K

    @property
    def metric(self) -> Metric:
        return Metric(f"ndcg_at_{self.k}", higher_is_better=True)

    def scores(self, truth: pa.Array, row: Indices, ranked: pa.Array) -> Numbers:
        """`ranked` are labels, best first, each for a `row`. One that is given twice counts once."""
        answers, sizes = unnest(truth)
        answers, ranked = as_text(answers), as_text(ranked)
        values = answers.drop_null().unique()
        width = max(1, len(values))
        right, given = (pc.index_in(each, values).fill_null(-1).to_numpy() for each in (answers, ranked))
        true = np.unique((owners(sizes) * width + right)[right >= 0])
        pairs, place = np.where(given >= 0, row * width + given, -1), places_within(row)
        first = np.unique(pairs, return_index=True)[1]
        hits = first[np.isin(pairs[first], true) & (place[first] < self.k)]
        wanted = np.bincount(true // width, minlength=len(truth)).clip(max=self.k)
        ideal = np.append(np.nan, np.cumsum(1 / np.log2(np.arange(wanted.max(initial=0)) + 2)))
        return np.asarray(np.bincount(row[hits], 1 / np.log2(place[hits] + 2), len(truth)) / ideal[wanted])

    def rivals(self, material: Material, truths: Sequence[pa.Array]) -> Scores:
        for kind in (each.type for each in truths if not is_list(each.type) and not pa.types.is_null(each.type)):
            raise pa.ArrowTypeError(f"they are {kind}, not lists")
        members, sizes = zip(*map(unnest, truths), strict=True)
        texts = pa.concat_arrays([as_text(each) for each in members])
        record = owners(np.concatenate(sizes))[np.asarray(texts.is_valid())]
        answered = np.bincount(record, minlength=len(material.records)) > 0
        lesson = material.lesson(answered, None, answered)
        labels = Labels.of(texts.drop_null(), material.records.trained[record])
        baskets = Baskets(material.records, record, labels, lesson)
        for name, rows, ranked in baskets.rankings(self.k, material.ages, material.seed):
            yield name, self.scores(truths[-1], rows - lesson.judged[0], ranked)


@dataclass(frozen=True)
class Wait:
    """A time to an event, scored by concordance. That is a matter of pairs, so `scores` are only the predictions."""

    metric = Metric("concordance", higher_is_better=True)

    @staticmethod
    def fits(truth: pa.DataType) -> bool:
        return bool(pa.types.is_struct(truth) and {"duration", "observed"} <= set(truth.names))

    def waits(self, *truths: pa.Array, weights: Numbers | None = None) -> Waits:
        """A duration is NaN for a row without an answer."""
        for kind in (each.type for each in truths if not self.fits(each.type) and not pa.types.is_null(each.type)):
            raise pa.ArrowTypeError(f"they are {kind}, not structs of duration and observed")
        durations, observed = (
            np.concatenate([as_numbers(values_at(each, (name,))) for each in truths])
            for name in ("duration", "observed")
        )
        return Waits(np.where(np.isnan(observed), np.nan, durations), observed > 0, weights)

    def scores(self, truth: pa.Array, predicted: Numbers) -> Numbers:
        """`predicted` is higher for a longer wait."""
        return np.where(np.isnan(self.waits(truth).durations), np.nan, predicted)

    def rivals(self, material: Material, truths: Sequence[pa.Array]) -> Scores:
        """Proportional hazards, as a Poisson regression of each row's event on its exposure to the common hazard."""
        waits = self.waits(*truths, weights=material.weights)
        lesson = material.lesson(waits.observed, None, ~np.isnan(waits.durations))
        if not (waits.observed[lesson.train].any() and waits.observed[lesson.validate].any()):
            raise Incomparable(
                "No wait of the training or validation rows ends in the event, so no rival can be fitted."
            )
        exposures = waits.exposures(lesson.taught)
        lesson = replace(lesson, answers=waits.observed / exposures, weights=exposures * waits.copies, rates=True)
        for name, rates in material.predictions(lesson):
            yield name, self.scores(truths[-1], -rates)


Question = Quantity | Choice | YesOrNo | Ranking | Wait


def question_of(truth: pa.DataType, outputs: pa.Array, k: int | None) -> Question:
    """`k` is how many labels the target is set to write, if it has that option."""
    output = outputs.type
    if ranked_member(output) is not None and is_list(truth):
        return Ranking(k or _USUAL_K)
    if Wait.fits(truth) and "median" in output.names:
        return Wait()
    if not pa.types.is_nested(truth):
        if chance_member(output) == "probability":
            return YesOrNo()
        # The positive label is null if training never met it.
        named = chance_member(output) and "positive_value" in output.names
        if named and len(positive := values_at(outputs, ("positive_value",)).drop_null()):
            return YesOrNo(as_text(positive)[0].as_py())
        if ranked_member(output) is not None:
            return Choice()
        value = output["value"].type if "value" in output.names else pa.null()
        if pa.types.is_floating(value) or pa.types.is_temporal(value):
            return Quantity()
    raise Incomparable(
        "Rivals predict a yes or no, a label, a number, a list of labels or a wait, and this is none of those."
    )
