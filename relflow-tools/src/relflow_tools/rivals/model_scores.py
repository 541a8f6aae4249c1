"""The model's score on each judged row."""

import contextlib
import datetime
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data import nested_paths
from relflow_tools.models.outputs import chance_member, options_to_rank, ranked_member
from relflow_tools.rivals.concordance import Waits
from relflow_tools.rivals.learners import LEAST_CHANCE
from relflow_tools.rivals.levels import Numbers, as_numbers, as_text
from relflow_tools.rivals.questions import Choice, Incomparable, Quantity, Question, Ranking, Wait, YesOrNo

#: A true label that is not written is looked for in rankings this many times longer, so many entries at a time.
_GROWTH, _ENTRIES = 32, 2_000_000


@dataclass
class Contestant:
    model: rf.Model
    data: pa.Table
    preprocess: Any
    weights: Numbers | None = None

    @cached_property
    def _predictions(self) -> pa.Array:
        return self._predicted(self.data)

    @cached_property
    def network(self) -> "Contestant":
        """The model's network alone."""
        return replace(self, model=self.model.without_trees())

    def output(self, leaf: rf.RequestBase, predictions: pa.Array | None = None) -> pa.Array:
        names = (*(branch.name for branch in reversed(leaf.ancestors[:-1])), leaf.name)
        try:
            return nested_paths.values_at(self._predictions if predictions is None else predictions, names)
        except pa.ArrowInvalid:
            raise Incomparable("The model writes no prediction for it.") from None

    def scores(self, leaf: rf.RequestBase, question: Question, truth: pa.Array) -> Numbers:
        """NaN where there is no answer, or its weight is 0, or the model was shown it."""
        output = self.output(leaf)
        hidden = np.asarray(nested_paths.values_at(output, ("inferred",)).fill_null(False))
        if not hidden.any():
            raise Incomparable("It is not hidden from the model in these rows, so nothing is predicted.")
        match question:
            case Quantity():
                scores = question.scores(truth, as_numbers(pc.struct_field(output, ["value"])))
            case Wait():
                scores = question.scores(truth, -self._risks(leaf, question.waits(truth, weights=self.weights)))
            case YesOrNo():
                scores = question.scores(truth, as_numbers(pc.struct_field(output, [chance_member(output.type)])))
            case Choice():
                scores = question.scores(truth, self._chances(leaf, as_text(truth)))
            case Ranking():
                if leaf.value_for(rf.Role.ranking_filter) is not None:
                    with self._writing(leaf, question.k):
                        output = self.output(leaf, self._predicted(self.data))
                row, labels, chances = _entries(output)
                order = np.lexsort((-chances, row))
                scores = question.scores(truth, row[order], labels.take(order))
        return np.where(hidden if self.weights is None else hidden & (self.weights > 0), scores, np.nan)

    def _predicted(self, rows: pa.Table) -> pa.Array:
        return nested_paths.as_records(self.model.predict(rows, preprocess=self.preprocess, warn=False))

    def _risks(self, leaf: rf.RequestBase, waits: Waits) -> Numbers:
        """Medians tie where most records never have the event, so the chances rank them, if the datatype has any."""
        medians, times = pc.struct_field(self.output(leaf), ["median"]), waits.landmarks.tolist()
        if not times or (option := leaf.option_for(rf.Role.horizons)) is None:
            return -as_numbers(medians)
        if pa.types.is_duration(medians.type):
            times = sorted({max(datetime.timedelta(seconds=each), datetime.timedelta.resolution) for each in times})
        options: dict[str, Any] = {option: tuple(times)}
        with self.model.override(leaf.address, **options):
            output = self.output(leaf, self._predicted(self.data))
        entries, sizes = nested_paths.unnest(pc.struct_field(output, ["horizons"]))
        return np.bincount(nested_paths.owners(sizes), as_numbers(entries.field("probability")), len(output)) / len(
            times
        )

    def _chances(self, leaf: rf.RequestBase, truth: pa.Array) -> Numbers:
        """Of each true label, however far down the model ranks it. It is 0 if the model cannot name it."""
        chances, width = np.zeros(len(truth)), leaf.value_for(rf.Role.ranking_length) or 1

        def unsettled(rows: nested_paths.Indices, output: pa.Array) -> nested_paths.Indices:
            row, labels, written = _entries(output)
            hits = np.asarray(pc.equal(as_text(labels), truth.take(rows[row])).fill_null(False))
            chances[rows[row[hits]]] = written[hits]
            least = np.ones(len(rows))
            np.minimum.at(least, row, written)
            sought = (np.bincount(row, minlength=len(rows)) >= width) & (least > LEAST_CHANCE)
            sought[row[hits]] = False
            return np.asarray(rows[sought & np.asarray(truth.take(rows).is_valid())])

        left = unsettled(np.arange(len(truth)), self.output(leaf))
        while len(left):
            width *= _GROWTH
            with self._writing(leaf, width):
                parts = np.array_split(left, min(len(left), len(left) * width // _ENTRIES + 1))
                left = np.concatenate(
                    [unsettled(rows, self.output(leaf, self._predicted(self.data.take(rows)))) for rows in parts]
                )
        return chances

    @contextlib.contextmanager
    def _writing(self, leaf: rf.RequestBase, width: int) -> Iterator[None]:
        refusal = Incomparable("The model cannot be made to write enough of its labels to be scored.")
        if (options := options_to_rank(leaf, width)) is None:
            raise refusal
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.model.override(leaf.address, **options))
            except rf.SchemaError:
                raise refusal from None
            yield


def _entries(output: pa.Array) -> tuple[nested_paths.Indices, pa.Array, Numbers]:
    entries, sizes = nested_paths.unnest(pc.struct_field(output, [ranked_member(output.type)]))
    return nested_paths.owners(sizes), entries.field("value"), as_numbers(entries.field("probability"))
