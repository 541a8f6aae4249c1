"""An exported file in a model's place, for the tools that need no answers."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data import open_table, predictions
from relflow_data.nested_paths import Indices
from relflow_data.predictions import Retain
from relflow_data.steps import Step, Steps, steps_of
from relflow_tools.models.load import as_relflow_errors, is_scorer
from relflow_tools.models.outline import Outline

if TYPE_CHECKING:
    from relflow_scoring import Scorer

#: The rows of a batch, and how many of them are kept to compare with training's.
_BATCH_ROWS, _SAMPLED_ROWS = 1024, 256


def as_model(given: "rf.Model | Scorer") -> "rf.Model | Exported":
    return Exported(given) if is_scorer(given) else given  # type: ignore[return-value]


def has_vocabulary(model: "rf.Model | Exported", leaf: Any) -> bool:
    """Whether a field learns its labels."""
    if isinstance(model, Exported):
        return bool(leaf.entry.get("learns_labels"))
    return isinstance(getattr(model.embedder(leaf.address), "vocabulary", None), rf.Vocabulary)


def distributions(model: "rf.Model | Exported") -> dict[str, rf.Summary]:
    """What `monitor` compares with. A saved model's are rounded as an export's are, so that both give one result."""
    if isinstance(model, Exported):
        return _summaries(model.scorer.manifest.get("distributions"))
    return {address: each.rounded() for address, each in model.training_summary.items()}


class Nesting(NamedTuple):
    """For each kept item of a branch, its parent and its place in the user's list."""

    owner: Indices
    origin: Indices


class Encoded(NamedTuple):
    nesting: dict[str, Nesting]


class Exported:
    """A scorer, with the methods of `rf.Model` that predicting, serving, explaining and monitoring call."""

    preprocess_names: tuple[str, ...] = ()

    def __init__(self, scorer: "Scorer") -> None:
        self.scorer, self.provenance = scorer, scorer.provenance
        self.schema = Outline(scorer.manifest)
        with as_relflow_errors():
            self._inputs, self._outputs = scorer.input_schema(), scorer.output_schema()
        self.training_summary = _summaries(scorer.manifest.get("summary"))

    def input_schema(self, *, targets: bool = False) -> pa.Schema:
        """The file does not know the types of the targets' columns."""
        return self._inputs

    def source_type(self, address: str) -> str | None:
        return next((leaf.entry.get("learned") for leaf in self.schema.leaves if leaf.address == address), None)

    def predict_records(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        with as_relflow_errors():
            if len(records) == 1:
                return [self.scorer.predict_one(records[0])]
            return list(self.scorer.predict(records, warn=False))

    def predict(self, data: Any, **options: Any) -> pa.Table:
        return predictions.joined(self.predict_batches(data, **options))

    def predict_batches(
        self, data: Any, *, retain: Retain = (), preprocess: Steps = (), postprocess: Steps = (), warn: bool = True
    ) -> Iterator[pa.Table]:
        """The arguments are checked at once, and the data as it is read."""
        _refuse_steps(preprocess)
        retained = predictions.retained_columns(retain, self._outputs.names)
        return self._predicted(data, retained, steps_of(postprocess, "postprocess"), warn)

    def prepare(self, data: pa.Table, strata: Any = None, *, preprocess: Steps = (), **_: Any) -> pa.Table:
        """The columns that the model reads."""
        _refuse_steps(preprocess)
        return open_table(data, set(self._inputs.names)).read()

    def encode(self, data: pa.Table, strata: Any = None, *, preprocess: Steps = ()) -> Encoded:
        """Checks the rows, and says which items the model keeps."""
        with as_relflow_errors():
            return Encoded({address: Nesting(*each) for address, each in self.scorer._kept(data).items()})

    @contextlib.contextmanager
    def ranking(self, address: str, length: int) -> Iterator[bool]:
        """Has a target rank so many labels until the block ends, and says whether its datatype can."""
        usual, longer = self.scorer, self.scorer._ranking(address, length)
        self.scorer = longer or usual
        try:
            yield longer is not None
        finally:
            self.scorer = usual

    def summarize(self, data: pa.Table, *, preprocess: Steps = ()) -> dict[str, rf.Summary]:
        """As `Model.summarize`, for the inputs of all these rows."""
        _refuse_steps(preprocess)
        lists = {address for address, branch in self.schema.branches.items() if branch.length}
        with as_relflow_errors():
            shown = self.scorer._shown(data) if data.num_columns else {}
        found = {at: rf.Summary.of(values, len(data), lengths=at in lists) for at, values in shown.items()}
        for at, training in self.scorer._model.summary.items():
            if at in shown and training.vocabulary is not None:
                found[at] = replace(found[at], unknown=rf.Summary.unknown_share(shown[at], training.vocabulary))
        return found

    def _predicted(
        self, data: Any, retained: dict[str, str], steps: tuple[Step, ...], warn: bool
    ) -> Iterator[pa.Table]:
        declared = {name for step in steps for name in step.columns or ()} - set(self._outputs.names)
        asked = any("encoding_context" in step.asks for step in steps)
        offered = {"strata": rf.Strata.predict, "encoding_context": self._known_labels() if asked else {}}
        first, sample = 0, predictions.EvenSample[pa.Table]()
        for table in _batches(data, {*self._inputs.names, *retained.values(), *declared}):
            with as_relflow_errors():
                output = self.scorer.predict(table, warn=False, first_row=first)
            copied = {name: name for name in sorted(declared.intersection(table.column_names))} | retained
            for place, (name, source) in enumerate(copied.items()):
                if source not in table.column_names:
                    raise predictions.absent_column(source, table.column_names)
                output = output.add_column(place, name, table[source])
            for step in steps:
                output = step.run(output, offered)
            yield output
            first += len(table)
            if warn and len(table):
                sample.add(table, _thinned)
        if sample.kept:
            # The comparison only advises, so rows that were predicted must not fail it.
            with contextlib.suppress(pa.ArrowException, rf.DataError):
                found = self.summarize(pa.concat_tables(sample.kept, promote_options="permissive"))
                predictions.warn_of_drift(found, self.training_summary)

    def _known_labels(self) -> dict[str, tuple[Any, ...]]:
        vocabularies = self.scorer.manifest["vocabularies"]
        return {
            leaf.address: tuple(vocabularies[each["vocabulary"]]["labels"])
            for leaf in self.schema.leaves
            for each in (*leaf.inputs, *(leaf.entry.get("members") or ()))
            if each.get("vocabulary") is not None
        }


def _summaries(stored: Any) -> dict[str, rf.Summary]:
    try:
        return {address: rf.Summary.from_json(each) for address, each in (stored or {}).items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise rf.ModelFileError(f"The model's summary is damaged ({error}). Export the model again.") from None


def _refuse_steps(preprocess: Steps) -> None:
    if preprocess:
        raise rf.SchemaError("An exported model runs no preprocess step. Leave the steps out, or give the saved model.")


def _batches(data: Any, columns: set[str]) -> Iterator[pa.Table]:
    """At least one, so that data without rows still gives the columns of the output."""
    for table in open_table(data, columns).batches():
        if not len(table):
            yield table if table.num_columns else pa.table(dict.fromkeys(columns, pa.nulls(0)))
        for start in range(0, len(table), _BATCH_ROWS):
            yield table.slice(start, _BATCH_ROWS)


def _thinned(table: pa.Table) -> pa.Table:
    return open_table(table).take(np.arange(0, len(table), math.ceil(len(table) / _SAMPLED_ROWS)))
