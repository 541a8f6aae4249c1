"""Reads the training and validation rows as the members learn from them: features, counts of labels, and answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from relflow.address import Address
from relflow.arrow.layouts import Indices
from relflow.errors import logger
from relflow.growth.labels import Labels
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.nodes import RequestBase
from relflow.tokens import Strata
from relflow_data.tabular.aggregates import Plan, features
from relflow_data.tabular.levels import Level
from relflow_data.tabular.planning import plan_for
from relflow_data.tabular.regression import Tallies, tallies_of
from relflow_runtime.batching.batch import Encoded
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.blend.levels import BatchReading, Coder, level_of, readable
from relflow_runtime.splits.streamed import Split, sample

#: The members hold about so many bytes at most, and so many rows. Of more, they get an even spread.
MEMORY_BUDGET, MAX_ROWS = 2 * 2**30, 1_000_000
#: The matrix, the rows that are taken from it for a fit, and up to two copies of a learner's. A tally has 3 integers.
_MATRIX_COPIES, _BYTES_PER_TALLY = 4, 48
#: Features are chosen from this many records, or from those that have this many items.
_PLANNING_ROWS, _PLANNING_ITEMS = 2_048, 300_000
_ROWS_AT_ONCE = 4_096


@dataclass(frozen=True)
class Table:
    """Some rows. `matrix` is `(features, rows)`. An answer is a number or a class's code, and NaN if there is none."""

    matrix: np.ndarray
    tallies: Tallies
    answers: Mapping[str, np.ndarray]
    weights: np.ndarray | None

    def __len__(self) -> int:
        return int(self.matrix.shape[1])

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        starts, first = np.cumsum([0, *map(len, tables)]), tables[0]
        tallies = []
        for column in zip(*(each.tallies for each in tables), strict=True):
            moved = [(owners + start, *rest) for (owners, *rest), start in zip(column, starts, strict=False)]
            owners, codes, counts = map(np.concatenate, zip(*moved, strict=True))
            tallies.append((owners, codes, counts))
        return cls(
            np.concatenate([each.matrix for each in tables], axis=1),
            tallies,
            {address: np.concatenate([each.answers[address] for each in tables]) for address in first.answers},
            None if first.weights is None else np.concatenate([each.weights for each in tables]),
        )


class Codes:
    """The members' own code for each label. Those of the network's slots would not do: features go by the commonest."""

    def __init__(self) -> None:
        self._vocabularies: defaultdict[str, Vocabulary] = defaultdict(Vocabulary)

    def admit(self, address: str, labels: Labels) -> Indices:
        return self._vocabularies[address].admit(labels.some(np.arange(len(labels.objects)), labels.row))

    def find(self, address: str, labels: Labels) -> Indices:
        return self._vocabularies[address].find(labels)

    def of_slots(self, address: str, known: Vocabulary) -> np.ndarray:
        """The code for each of the network's slots, or -1."""
        labels = Labels(Address.parse(address), known.take(torch.arange(len(known))), np.arange(0), None)
        return self.find(address, labels).astype(np.int32)


class Reader:
    """Turns rows into a `Table`."""

    def __init__(self, encoder: Encoder, feed: Feed, targets: Sequence[RequestBase], train: Split) -> None:
        if any(each is None for each in encoder.sources.values()):
            # The network has yet to learn these fields' types, which validation's values are read by.
            met = _sample_of(train, encoder, feed, Strata.train).sources
            sources = {at: met.get(at) if own is None else own for at, own in encoder.sources.items()}
            encoder = replace(encoder, sources=sources)
        self.encoder, self.feed, self.targets = encoder, feed, targets
        self.fields, self.codes = readable(encoder.schema), Codes()
        part = _sample_of(train, encoder, feed)
        self._rank_labels(part)
        records = self._level(part, self.codes.admit)
        self.plan: Plan = plan_for(records)
        tallied = sum(len(codes) for _, codes, _ in tallies_of(records)) / max(records.count, 1)
        row_bytes = _MATRIX_COPIES * 4 * len(self.plan.labelled()) + _BYTES_PER_TALLY * tallied + 100
        #: How many rows fit the budget.
        self.room = min(int(MEMORY_BUDGET / row_bytes), MAX_ROWS)

    def read(self, split: Split, strata: Strata, most: int, stop: Callable[[], bool]) -> Table | None:
        """An even spread of at `most` so many rows, or those read before `stop`. Only training's labels get codes."""
        if most < len(split):
            logger.info(f"The trees get an even spread of {most:,} of the {len(split):,} rows to {strata} on.")
            split = even_spread(split, most)
        coder, tables = self.codes.admit if strata == Strata.train else self.codes.find, []
        for part in self._parts(split, strata):
            records = self._level(part, coder)
            answers = {str(leaf.address): _answers(leaf, part, coder) for leaf in self.targets}
            tables.append(Table(features(records, self.plan), tallies_of(records), answers, part.weights))
            if stop():
                break
        return Table.joined(tables) if tables else None

    def _parts(self, split: Split, strata: Strata) -> Iterator[Encoded]:
        """The steps run as in that stage of a fit, but the rows are encoded as for validation, with no label hidden."""
        schema = self.encoder.schema
        for rows in split.dealt(schema.batch_size if self.feed.steps else _ROWS_AT_ONCE):
            if len(prepared := self.feed.prepared(rows, strata)):
                yield from self.feed.encoded(rows, prepared, self.encoder, Strata.validate, Draw.fixed(schema)).parts

    def _rank_labels(self, part: Encoded) -> None:
        """Give the labels of these records the first codes, the commonest first."""
        met: dict[str, Labels] = {}

        def unchanged(address: str, labels: Labels) -> Indices:
            met[address] = labels
            return np.arange(len(labels.objects))

        reading = BatchReading(part, unchanged)
        for leaf in self.encoder.schema.leaves:
            if leaf.address in self.fields and leaf.extension.features != "numbers":
                ids = reading.codes(leaf) if leaf.extension.features == "label" else reading.members(leaf).labels[0]
                if (labels := met.get(leaf.address)) is not None:
                    counts = np.bincount(ids[ids >= 0], minlength=len(labels.objects))
                    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
                    self.codes.admit(leaf.address, labels.some(order, labels.row))

    def _level(self, part: Encoded, coder: Coder) -> Level:
        return level_of(self.encoder.schema.root, set(self.fields), BatchReading(part, coder))


def even_spread(split: Split, most: int) -> Split:
    chosen = np.zeros(len(split), np.bool_)
    chosen[np.linspace(0, len(split) - 1, min(most, len(split))).astype(np.int64)] = True
    return split.only(chosen)


def classes_in_sample(leaf: RequestBase, train: Split, encoder: Encoder, feed: Feed) -> int:
    """How many different answers some random rows have. All rows have at least as many."""
    answers = _answers(leaf, _sample_of(train, encoder, feed), lambda _, labels: np.arange(len(labels.objects)))
    return len(np.unique(answers[~np.isnan(answers)]))


def _sample_of(train: Split, encoder: Encoder, feed: Feed, strata: Strata = Strata.validate) -> Encoded:
    """Random rows as one microbatch."""
    rows = feed.prepared(next(sample(train).dealt(_PLANNING_ROWS, seed=0)), Strata.train)
    return encoder.first(rows.level(), strata, Draw.fixed(encoder.schema), _PLANNING_ITEMS)


def _answers(leaf: RequestBase, part: Encoded, coder: Coder) -> np.ndarray:
    field: Any = part.fields[leaf.address]
    content = field.targets["content"].numpy().ravel()
    answered = field.answered.numpy().ravel() & (True if part.weights is None else part.weights > 0)
    if (labels := getattr(field, "labels", None)) is not None:
        content = np.append(coder(leaf.address, labels), -1)[content]
        answered &= content >= 0
    return np.where(answered, content.astype(np.float64), np.nan)
