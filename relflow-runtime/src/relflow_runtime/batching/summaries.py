"""Summarises the inputs of a sample of records, and warns when they are unlike those of training."""

import itertools
import typing
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from relflow.arrow.layouts import is_list
from relflow.arrow.summary import FEWEST_RECORDS, Summary
from relflow.datatype.labels import LabelField
from relflow.growth.vocabulary import Vocabulary
from relflow.masking.selection import select
from relflow.schema.nodes import RequestBase
from relflow.tokens import Strata
from relflow_data.predictions import EvenSample, warn_of_drift
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.network.network import Network
from relflow_runtime.preprocessing.last_fit import TrainedWith
from relflow_runtime.splits.in_memory import Rows
from relflow_runtime.splits.streamed import Split

#: A share is then known to within 1%. Large records end the sample at the bytes instead.
_SAMPLE_ROWS, _SAMPLE_BYTES = 4_096, 2**25
_ROWS_AT_ONCE = 256


class Trained(Protocol):
    """The parts of a model that its summaries need."""

    @property
    def network(self) -> Network: ...

    @property
    def trained_with(self) -> TrainedWith: ...


def of_training(model: Trained) -> dict[str, Summary]:
    """What later data is compared with."""
    return _expected_of_fresh_data(model.trained_with.summary, model.network, len(getattr(model, "history", ())))


def with_held_out_labels(model: Trained, split: Split, feed: Feed) -> dict[str, Summary]:
    """The stored summary, with each field's share of new labels in rows that the model did not learn from."""
    stored = model.trained_with.summary
    if all(model.network.leaves[leaf.address].vocabulary is None for leaf in model.network.schema.leaves):
        return stored
    held = of_split(split, feed, Strata.predict, model.network)
    return {at: replace(each, unknown=held[at].unknown) if at in held else each for at, each in stored.items()}


def of_split(split: Split, feed: Feed, strata: Strata, network: Network) -> dict[str, Summary]:
    """By address, from rows drawn at random."""
    parts, rows, size = [], 0, 0
    for dealt in split.dealt(feed.schema.batch_size if feed.steps else _ROWS_AT_ONCE, seed=0):
        parts.append(feed.prepared(dealt, strata).compact())
        rows, size = rows + len(dealt), size + parts[-1].records.nbytes
        if rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES:
            break
    return _summaries(parts, network, strata)


class Watch:
    """Compares a sample of the batches that pass with training."""

    def __init__(self, model: Trained, warn: bool) -> None:
        self._model, self._watching = model, warn and bool(model.trained_with.summary)
        self._sample: EvenSample[Rows] = EvenSample()

    def add(self, prepared: Rows) -> None:
        if self._watching:
            # The first batch is often the only one, and may be too small to compare, so it is not copied yet.
            self._sample.add(prepared, Rows.compact if self._sample.kept else lambda rows: rows)

    def warn(self, strata: Strata) -> None:
        if sum(map(len, self._sample.kept)) >= FEWEST_RECORDS:
            found = _summaries([part.compact() for part in self._sample.kept], self._model.network, strata)
            warn_of_drift(found, of_training(self._model))


def _summaries(parts: Sequence[Rows], network: Network, strata: Strata) -> dict[str, Summary]:
    """`parts` are compact. Hidden values are left out, since data to predict need not have them."""
    schema = network.schema
    columns: dict[str, list[pa.Array]] = defaultdict(list)
    for _, alike in itertools.groupby((part for part in parts if len(part)), lambda part: part.records.type):
        same = list(alike)
        numbers = np.concatenate([part.numbers for part in same])
        rows = Rows(pa.concat_arrays([part.records for part in same]), np.arange(len(numbers)), numbers)
        for branch, level, selection in select(schema.root, rows.level(), strata, seed=0):
            if branch.length is not None and not any(mask.always for mask in branch.reaching_masks):
                columns[branch.address].append(pa.array(level.sizes, mask=level.sizes < 0))
            for leaf in branch.leaves:
                if not leaf.always_hidden and (shown := ~selection.masked(leaf, level, strata, seed=0).hidden).any():
                    columns[leaf.address].append(level.column(leaf.source_keys, leaf.address).filter(shown))
    records, leaves = sum(map(len, parts)), {str(leaf.address): leaf for leaf in schema.leaves}
    # Before training, the model does not know its labels yet.
    leaves, found = {} if strata == Strata.train else leaves, {}
    for address, arrays in columns.items():
        summary = Summary.of(values := _joined(arrays), records, lengths=address in schema.branches)
        found[str(address)] = (
            _with_new_label_share(summary, values, leaves[address], network) if address in leaves else summary
        )
    return found


def _joined(arrays: Sequence[pa.Array]) -> pa.Array:
    """Steps may give a column another type in each batch. Those that do not agree with the first are left out."""
    kind = next((array.type for array in arrays if array.null_count < len(array)), arrays[0].type)
    empty = [pa.nulls(len(array), kind) for array in arrays if array.type != kind and array.null_count == len(array)]
    return pa.concat_arrays([*(array for array in arrays if array.type == kind), *empty])


def _with_new_label_share(summary: Summary, values: pa.Array, leaf: RequestBase, network: Network) -> Summary:
    vocabulary = network.leaves[leaf.address].vocabulary
    # Another kind of field may make its labels out of the values, as words are made out of a text.
    plain_labels = is_list(values.type) or issubclass(leaf.extension.components["TensorField"], LabelField)
    if vocabulary is not None and len(vocabulary) and plain_labels:
        summary = replace(summary, unknown=Summary.unknown_share(values, vocabulary))
    return replace(summary, bounds=()) if _holds_codes(leaf) else summary


def _expected_of_fresh_data(training: Mapping[str, Summary], network: Network, epochs: int) -> dict[str, Summary]:
    """A stored training summary, with the share of new labels that fresh data of the same kind would have."""
    found = dict(training)
    for leaf in (leaf for leaf in network.schema.leaves if leaf.address in training):
        summary, vocabulary = training[leaf.address], network.leaves[leaf.address].vocabulary
        if vocabulary is not None and vocabulary.total:
            summary = replace(summary, unknown=max(summary.unknown or 0.0, _share_met_once(vocabulary, epochs)))
        found[leaf.address] = replace(summary, bounds=()) if _holds_codes(leaf) else summary
    return found


def _share_met_once(vocabulary: Vocabulary, epochs: int) -> float:
    """The share of training's labels that came up only once, which by Good and Turing is the chance of a new one."""
    counts = vocabulary.exposures.numpy()
    # Every epoch counts a label again, and the model may have gone back to an earlier epoch.
    least = int(counts[counts > 0].min())
    once = min(least, epochs or least)
    return float(counts[counts < 2 * once].sum() / counts.sum())


def _holds_codes(leaf: RequestBase) -> bool:
    """A field that takes text reads a number as a name too, and not as a quantity."""
    return any(str in (family, *typing.get_args(family)) for family in leaf.extension.types)
