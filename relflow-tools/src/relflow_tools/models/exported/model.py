"""A scorer, with the methods of `rf.Model` that predicting and serving call."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import relflow as rf
from relflow_tools.models.exported import summaries
from relflow_tools.models.exported.outline import Outline
from relflow_tools.models.exported.pieces import pieces
from relflow_tools.models.load import as_relflow_errors, is_scorer

if TYPE_CHECKING:
    from relflow_scoring import Scorer

Steps = Sequence[Callable[..., Any]]
Retain = Sequence[str] | Mapping[str, str]

#: Data is compared with training's on an even spread of up to this many samples, each of this many rows.
_SAMPLES, _SAMPLE_ROWS = 16, 256
_MOST_WARNINGS = 10
_ROW = re.compile(r"(?<=\brow )\d[\d,]*\b")


def as_model(given: "rf.Model | Scorer") -> "rf.Model | Exported":
    return Exported(given) if is_scorer(given) else given  # type: ignore[return-value]


class Exported:
    preprocess_names: tuple[str, ...] = ()

    def __init__(self, scorer: "Scorer") -> None:
        self.scorer, self.provenance = scorer, scorer.provenance
        self.schema = Outline(scorer.manifest)
        with as_relflow_errors():
            self._inputs, self._outputs = scorer.input_schema(), scorer.output_schema()
        try:
            stored = scorer.manifest.get("summary") or {}
            self.training_summary = {address: rf.Summary.from_json(each) for address, each in stored.items()}
        except (KeyError, TypeError) as error:
            raise rf.ModelFileError(f"The model's summary is damaged ({error}). Export the model again.") from None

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
        return pa.concat_tables(self.predict_batches(data, **options), promote_options="default")

    def predict_batches(
        self, data: Any, *, retain: Retain = (), preprocess: Steps = (), postprocess: Steps = (), warn: bool = True
    ) -> Iterator[pa.Table]:
        """The arguments are checked at once, and the data as it is read."""
        if preprocess:
            raise rf.SchemaError(
                "An exported model runs no preprocess step. Leave the steps out, or give the saved model."
            )
        names = [retain] if isinstance(retain, str) else retain
        retained = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        for name in retained.keys() & set(self._outputs.names):
            problem = f"The retained column {name!r} has the name of an output. Rename it as you retain it:"
            raise rf.SchemaError(
                f'{problem} retain={{"actual": "{retained[name]}"}}.',
                option="retain",
                command_message=f"{problem} --retain actual={retained[name]}.",
            )
        return self._batches(data, retained, [_step(each) for each in postprocess], warn)

    def summarize(self, data: pa.Table, *, preprocess: Steps = ()) -> dict[str, rf.Summary]:
        return summaries.summaries(self.scorer, self.schema, data)

    def unknown_labels(self, data: Any) -> Iterator[tuple[str, int, int, bool]]:
        sample = next(pieces(data, self._inputs.names))
        return summaries.unknown_labels(self.scorer, self.schema, sample)

    def _batches(self, data: Any, retained: dict[str, str], steps: list[Any], warn: bool) -> Iterator[pa.Table]:
        declared = {name for step in steps for name in step.columns or ()} - set(self._outputs.names)
        asked = any("encoding_context" in step.asks for step in steps)
        offered = {"strata": rf.Strata.predict, "encoding_context": self._known_labels() if asked else {}}
        first, stride, samples = 0, 1, list[pa.Table]()
        for number, table in enumerate(pieces(data, {*self._inputs.names, *retained.values(), *declared})):
            output = self._output(table, first)
            sources = {name: name for name in sorted(declared.intersection(table.column_names))} | retained
            for place, (name, source) in enumerate(sources.items()):
                if source not in table.column_names:
                    raise rf.DataError.of_option(
                        "retain", f"names {source!r}, but the data has only the columns {table.column_names!r:.300}."
                    )
                output = output.add_column(place, name, table[source])
            for step in steps:
                output = step.run(output, offered)
            yield output
            first += len(table)
            if warn and len(table) and not number % stride:
                # A copy holds on to no buffer of a stream.
                samples.append(table.take(list(range(0, len(table), -(-len(table) // _SAMPLE_ROWS)))))
                if len(samples) == _SAMPLES:
                    samples, stride = samples[::2], 2 * stride
        if samples:
            self._warn(samples)

    def _output(self, table: pa.Table, first: int) -> pa.Table:
        try:
            with as_relflow_errors():
                return self.scorer.predict(table, warn=False)
        except rf.DataError as error:
            # The scorer counts from this table's first row.
            message = _ROW.sub(lambda row: f"{int(row[0].replace(',', '')) + first:,}", str(error))
            raise rf.DataError(message) from error

    def _known_labels(self) -> dict[str, tuple[Any, ...]]:
        vocabularies = self.scorer.manifest["vocabularies"]
        return {
            leaf.address: tuple(vocabularies[each["vocabulary"]]["labels"])
            for leaf in self.schema.leaves
            for each in (*leaf.inputs, *(leaf.entry.get("members") or ()))
            if each.get("vocabulary") is not None
        }

    def _warn(self, samples: list[pa.Table]) -> None:
        training, found = self.training_summary, {}
        # The comparison only advises, so rows that were predicted must not fail it.
        with contextlib.suppress(pa.ArrowException, rf.DataError):
            found = self.summarize(pa.concat_tables(samples, promote_options="permissive"))
        notes = [f"{at}: {how}" for at, each in found.items() if at in training and (how := each.unlike(training[at]))]
        if len(notes) > _MOST_WARNINGS:
            notes[_MOST_WARNINGS - 1 :] = [f"{len(notes) - _MOST_WARNINGS + 1:,} more fields are unlike training's."]
        for note in notes:
            warnings.warn(note, rf.RelflowWarning, stacklevel=2)


def _step(given: Any) -> Any:
    """A plain function counts as a step without options."""
    if getattr(given, "kind", None) == "preprocess":
        raise rf.SchemaError(f"{given.name!r} is a preprocess step. It cannot be a postprocess step.")
    return given if getattr(given, "kind", None) == "postprocess" else rf.postprocess(given)
