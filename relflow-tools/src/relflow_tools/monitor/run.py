"""Compares a file with what a model was trained on, and writes the result."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.locations import location
from relflow_data.opener import training_file
from relflow_data.output_kinds import MONITORING
from relflow_data.outputs import check_writable, replacing
from relflow_data.predictions import summaries_of
from relflow_data.provenance import data_for
from relflow_data.source import Source
from relflow_tools.explain.samples import drawn
from relflow_tools.models.exported import Exported, as_model, distributions
from relflow_tools.models.load import AnyModel, predicting_model
from relflow_tools.monitor.page import page
from relflow_tools.monitor.shifts import Sample, Shift, shift

logger = logging.getLogger("relflow")

_FEWEST_RECORDS = 20
#: The rows that are summarised, and that are predicted, as in a training summary. Large records end it at the bytes.
_SAMPLE_ROWS, _PREDICTED_ROWS, _SAMPLE_BYTES = 4_096, 1_024, 2**23


@dataclass(frozen=True)
class Monitoring:
    """`shifts` begin with what has moved, furthest first. They come from samples of so many records."""

    moved: bool
    headline: str
    records: int
    training_records: int
    shifts: tuple[Shift, ...]


def monitor(
    model: AnyModel,
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    train: Any = None,
    preprocess: Any = None,
    dialect: Dialect | None = None,
    accelerator: str | None = None,
) -> Monitoring:
    """Compare each field, each list's length and the predictions with training's, and rank what has moved.

    Args:
        model: A model, or the path of a saved or exported one.
        data: A file or any data that the model takes. It needs no answers.
        out: An `.html` or `.json` file to write.
        train: Data to compare with, in place of the summary that the model keeps.
        preprocess: The steps that the model was trained with.
        dialect: How a text file is written.
        accelerator: Where to run the model: "auto", "cpu" or "cuda".
    """
    path = None if out is None else location(out)
    if path is not None:
        check_writable(path, MONITORING, model, data, train)
        if path.suffix.lower() not in (".html", ".json"):
            raise rf.SchemaError(f"{path} does not say which format to write. End it in .html or .json.")
    names = [location(each).name if isinstance(each, str | os.PathLike) else None for each in (model, data)]
    loaded = cast("rf.Model", as_model(predicting_model(model, accelerator)))

    def summarized(given: Any) -> dict[str, rf.Summary]:
        found = _summarized(loaded, data_for(loaded, given, targets=False, dialect=dialect), preprocess)
        if _records(found) < _FEWEST_RECORDS:
            raise rf.DataError(f"{_records(found)} records are too few to compare. Bring {_FEWEST_RECORDS} or more.")
        return found

    before = distributions(loaded) if train is None else summarized(training_file(train))
    # The model knows every label of the rows that it learned from, and so they understate how many are new as a rule.
    for address, stored in loaded.training_summary.items():
        if address in before and (share := before[address].unknown) is not None:
            before[address] = dataclasses.replace(before[address], unknown=max(share, stored.unknown or 0.0))
    if not before and isinstance(loaded, Exported) and "distributions" not in loaded.scorer.manifest:
        raise rf.SchemaError(
            "This model was exported by an earlier release, without a full summary of its training data. Name that "
            "data with --train, or export the saved model again."
        )
    if not before:
        raise rf.SchemaError("This model keeps no summary of its training data. Name that data with --train.")
    now = summarized(data)
    if lacking := [address for address in now if address not in before]:
        logger.warning(f"The model keeps no summary of {', '.join(lacking[:5])}. To compare those too, give --train.")
    found = _compared(loaded.schema, before, now)
    if path is not None:
        is_page = path.suffix.lower() == ".html"
        text = page(found, before, now, *names) if is_page else json.dumps(dataclasses.asdict(found), indent=2)
        with replacing(path, MONITORING) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")
    return found


def _summarized(model: "rf.Model", rows: Source, preprocess: Any) -> dict[str, rf.Summary]:
    """The sample is drawn here, so that a saved model and its export see the same one."""
    rows = rows if preprocess or model.preprocess_names else rows.select(set(model.input_schema().names))
    if not len(rows):
        return {}
    sample = rows.take(drawn(len(rows), len(rows.sample(_SAMPLE_ROWS, _SAMPLE_BYTES)), seed=0))
    found = model.summarize(sample, preprocess=preprocess)
    if targets := [leaf for leaf in model.schema.targets if leaf.always_hidden]:
        few = sample.take(drawn(len(sample), _PREDICTED_ROWS, seed=0))
        found |= summaries_of(model.predict(few, preprocess=preprocess, warn=False), targets)
    return found


def _records(summaries: Mapping[str, rf.Summary]) -> int:
    return max((each.records for each in summaries.values()), default=0)


def _compared(schema: rf.Schema, before: Mapping[str, rf.Summary], now: Mapping[str, rf.Summary]) -> Monitoring:
    addresses = [address for address in before if address in now]
    comparisons = sum(2 + (now[address].unknown is not None) for address in addresses)
    shifts = []
    for address in addresses:
        kind: Literal["field", "list", "prediction"] = (
            "list" if address in schema.branches else "field" if address in schema.requests else "prediction"
        )
        samples = (Sample(each[address], _independent(schema, each, address)) for each in (before, now))
        shifts.append(shift(address, kind, next(samples), next(samples), comparisons))
    shifts.sort(key=lambda each: (not each.moved, -each.distance))
    moved = [each.address for each in shifts if each.moved]
    headline = "Nothing has moved from training by more than chance allows."
    if moved:
        more = f" and {len(moved) - 3:,} more" if len(moved) > 3 else ""
        headline = f"{', '.join(moved[:3])}{more} {'has' if len(moved) == 1 else 'have'} moved from training."
    return Monitoring(bool(moved), headline, _records(now), _records(before), tuple(shifts))


def _independent(schema: rf.Schema, summaries: Mapping[str, rf.Summary], address: str) -> float:
    """Kish's effective size: a record counts once, and less than that if a few long lists hold most of the items."""
    count = float(summaries[address].records)
    for around, branch in schema.branches.items():
        if address.startswith(f"{around}/") and around in summaries and summaries[around].percentiles:
            lengths = np.minimum(summaries[around].percentiles, branch.length or 1)
            count *= (1 - summaries[around].missing) * lengths.mean() ** 2 / (np.square(lengths).mean() or 1)
    return min(count, summaries[address].values)
