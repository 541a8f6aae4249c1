"""The user's own predictions, read from a column and scored as a rival's are."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data.column_names import is_text
from relflow_data.nested_paths import owners, path_to, unnest
from relflow_tools.models.load import target_named
from relflow_tools.rivals.levels import Flags, Numbers, as_numbers, as_text, is_list, is_number, plain
from relflow_tools.rivals.questions import Choice, Quantity, Question, Ranking, Wait, YesOrNo

_WORDS = {"true": "true", "yes": "true", "false": "false", "no": "false"}


def assigned(given: Sequence[str], schema: rf.Schema, columns: Sequence[str]) -> list[tuple[str, str]]:
    """Each baseline's target and column. With several targets, one is written `TARGET=COLUMN`."""
    found = []
    plausible = [leaf for leaf in schema.targets if leaf.always_hidden and None not in path_to(leaf)]
    for each in dict.fromkeys([given] if isinstance(given, str) else given):
        target, column = (None, each) if each in columns or "=" not in each else each.split("=", 1)
        if column not in columns:
            raise rf.DataError(f"--baseline: the data has no column {column!r}. It has {', '.join(columns):.300}.")
        if target is None and len(plausible) == 1:
            target = plausible[0].address
        leaf = target_named(schema, target, f"--baseline TARGET={column}")
        if any(other.source_keys == (column,) and len(other.ancestors) == 1 for other in schema.targets):
            raise rf.DataError(f"--baseline: {column!r} holds answers. Name a column of your own predictions.")
        found.append((str(leaf.address), column))
    return found


@dataclass(frozen=True)
class Baseline:
    """Only the rows that are `judged` need a prediction."""

    column: str
    values: pa.Array
    judged: Flags

    def scores(self, question: Question, truth: pa.Array) -> tuple[Numbers, str | None]:
        """Each row's score, and a note on how the column was read, if that needs saying."""
        values = plain(self.values)
        if is_text(values.type):
            values = pc.utf8_trim_whitespace(as_text(values))
            values = pc.if_else(pc.equal(values, ""), None, values)
        values = values.take(pa.array(np.arange(len(values)), mask=~self.judged))
        self._refuse(np.asarray(values.is_null(nan_is_null=True)), "has no prediction. Fill it in, or drop such rows")
        if isinstance(question, Ranking):
            return question.scores(truth, *self._ranked(values, truth)), None
        if isinstance(question, Choice) and is_list(values.type):
            return question.scores(truth, self._listed_chances(values, truth)), None
        if pa.types.is_nested(values.type):
            self._fail(f"is of type {values.type}. Give one prediction for each row")
        if isinstance(question, Quantity):
            if pa.types.is_temporal(values.type) != pa.types.is_temporal(truth.type):
                self._fail(f"is of type {values.type}, and the answers are {truth.type}. Give it their type")
            return question.scores(truth, self._numbers(values)), None
        if isinstance(question, Wait):
            return self._waits(question, values, truth)
        labels = as_text(values)
        if isinstance(question, YesOrNo):
            said = self._decisions(question, values, truth)
            if said is None:
                return question.scores(truth, self._chances(self._numbers(values), self.judged)), None
            labels, truth = as_text(said), question.is_yes(truth)
        note = (
            f"{self.column!r} holds labels, not chances. For its log loss, each label was given the chance that it "
            "is right in the other judged rows."
        )
        return Choice().scores(truth, self._calibrated(labels, as_text(truth))), note

    def _waits(self, question: Wait, values: pa.Array, truth: pa.Array) -> tuple[Numbers, str | None]:
        predicted = question.scores(truth, self._numbers(values))
        backward = question.waits(truth)[self.judged].scores(predicted[self.judged]).mean() < 1 / 2
        note = (
            f"{self.column!r} orders the waits worse than chance. It is read as a predicted wait, so if it is a risk, "
            "which is higher for an earlier event, give its negative."
        )
        return predicted, note if backward else None

    def _decisions(self, question: YesOrNo, values: pa.Array, truth: pa.Array) -> pa.Array | None:
        """Whether each value says yes, or None if they are not all a plain yes or no."""
        texts = as_text(values)
        given = texts.drop_null()
        if question.positive is not None and pc.all(pc.is_in(given, as_text(truth))).as_py():
            return question.is_yes(values)
        words = {**_WORDS, "1": "true", "0": "false", "1.0": "true", "0.0": "false"}
        places = pc.index_in(pc.utf8_lower(texts), pa.array(list(words), texts.type))
        if places.null_count > texts.null_count:
            return None
        return pa.array(list(words.values())).take(places).cast(pa.bool_())

    def _numbers(self, values: pa.Array) -> Numbers:
        if is_text(values.type):
            written = pc.match_substring_regex(values, r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$").fill_null(True)
            self._refuse(~np.asarray(written), "has {}, which is not a number. Write numbers as 0.25")
        elif not is_number(values.type) and not pa.types.is_temporal(values.type):
            self._fail(f"is of type {values.type}. Give numbers")
        numbers = as_numbers(values)
        self._refuse(np.isnan(numbers), "has {}, which is not finite. Mend it, or drop such rows")
        return numbers

    def _chances(self, numbers: Numbers, rows: Flags) -> Numbers:
        self._refuse(rows & ((numbers < 0) | (numbers > 1)), "has {}, but a chance is from 0 to 1. Rescale the column")
        return numbers

    def _calibrated(self, labels: pa.Array, truth: pa.Array) -> Numbers:
        """The chance of the truth. Where a label is wrong, the other labels share the rest by how common they are."""
        values = truth.filter(self.judged).unique()
        said, right = (
            pc.index_in(each.filter(self.judged), values).fill_null(len(values)).to_numpy() for each in (labels, truth)
        )
        if (said == len(values)).all():
            self._fail(f"has none of the target's labels, such as {values[0].as_py()!r}. Give labels, spelled alike")
        hit, counts = said == right, np.bincount(right, minlength=len(values) + 1)
        # A row's own outcome is replaced by the overall rate, or a label that is given once would know its answer.
        usual = (hit.sum() + 0.5) / (len(hit) + 1)
        precision = (np.bincount(said, hit)[said] - hit + usual) / np.bincount(said)[said]
        chances = np.zeros(len(truth))
        chances[self.judged] = np.where(
            hit, precision, (1 - precision) * counts[right] / (len(right) - counts[said]).clip(1)
        )
        return chances

    def _listed_chances(self, values: pa.Array, truth: pa.Array) -> Numbers:
        entries, sizes = unnest(values)
        if not pa.types.is_struct(entries.type) or not {"value", "probability"} <= set(entries.type.names):
            self._fail("holds lists. Give one label for each row, or lists of {value, probability}")
        row, chances = owners(sizes), as_numbers(pc.struct_field(entries, ["probability"]))
        totals = np.bincount(row, np.where(chances >= 0, chances, np.inf), len(values))
        self._refuse(totals > 1.01, "has chances that are missing, negative or more than 1 in all. Rescale them")
        hits = pc.equal(as_text(pc.struct_field(entries, ["value"])), as_text(truth).take(row)).fill_null(False)
        return np.bincount(row, chances * np.asarray(hits), len(values)).astype(np.float64)

    def _ranked(self, values: pa.Array, truth: pa.Array) -> tuple[np.ndarray, pa.Array]:
        if is_text(values.type):
            values = self._parsed(values)
        if not is_list(values.type):
            self._fail(f"is of type {values.type}. Give each row a list of labels, the best first")
        labels, sizes = unnest(values)
        row = owners(sizes)
        if pa.types.is_struct(labels.type) and {"value", "probability"} <= set(labels.type.names):
            order = np.lexsort((-as_numbers(pc.struct_field(labels, ["probability"])), row))
            labels = pc.struct_field(labels, ["value"]).take(order)
        if pa.types.is_nested(labels.type):
            self._fail(f"is of type {values.type}. Give each row a list of labels, the best first")
        answers = as_text(unnest(truth)[0]).drop_null()
        if not pc.is_in(as_text(labels), answers).true_count:
            self._fail(f"has none of the target's labels, such as {answers[0].as_py()!r}. Give labels, spelled alike")
        return row, labels

    def _parsed(self, texts: pa.Array) -> pa.Array:
        """A CSV file holds a list as JSON."""
        advice = 'Write each row\'s labels as JSON, such as ["a", "b"]'
        self._refuse(~np.asarray(pc.starts_with(texts, "[").fill_null(True)), "has {}, which is no list. " + advice)
        try:
            lists = pa.array(json.loads(f"[{','.join(texts.fill_null('null').to_pylist())}]"))
        except (ValueError, RecursionError, OverflowError, pa.ArrowException):
            lists = pa.nulls(0)
        if len(lists) != len(texts):
            self._fail(f"has text that is not a list of labels. {advice}")
        return lists

    def _refuse(self, wrong: Flags, problem: str) -> None:
        if len(rows := np.flatnonzero(wrong & self.judged)):
            problem = problem.replace("{}", f"{self.values[int(rows[0])].as_py()!r:.60}")
            raise rf.DataError(f"--baseline {self.column}: row {rows[0]:,} of those judged {problem}.")

    def _fail(self, problem: str) -> NoReturn:
        raise rf.DataError(f"--baseline {self.column}: the column {problem}.")
