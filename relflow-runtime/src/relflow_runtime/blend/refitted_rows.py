"""Tells whether some rows are the validation rows that the members were fitted again with, without keeping any."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from relflow.arrow.layouts import Indices
from relflow.growth.labels import Labels
from relflow_data.tabular.levels import Level
from relflow_runtime.batching.batch import Encoded
from relflow_runtime.blend.levels import BatchReading, level_of
from relflow_runtime.network.network import Network

Hashes = NDArray[np.uint64]

#: Of the rows that chance does not explain, the share that must match. Other data may well repeat some records.
_MIN_SHARE = 0.9
_STANDARD_ERRORS = 4


@dataclass(frozen=True, eq=False)
class RefittedRows:
    """A Bloom filter that is nearly two fifths full. As many of all possible records match, so it gives none away.

    Attributes:
        bits: Two for each distinct row, packed. A row sets the one that its hash names.
        count: How many rows there were.
        repeated: The share of them that equal another. About as many fresh rows would equal one of them.
    """

    bits: np.ndarray
    count: int
    repeated: float

    @classmethod
    def of(cls, hashes: Hashes) -> Self:
        distinct, counts = np.unique(hashes, return_counts=True)
        flags = np.zeros(8 * (len(distinct) // 4 + 1), np.bool_)
        flags[distinct % np.uint64(len(flags))] = True
        return cls(np.packbits(flags), len(hashes), float(counts[counts > 1].sum() / max(len(hashes), 1)))

    def hold(self, hashes: Hashes) -> bool:
        """Whether these rows are all or some of them. Fewer than about 15 are too few to tell."""
        flags, distinct = np.unpackbits(self.bits), np.unique(hashes)
        if not len(distinct):
            return False
        chance = self.repeated + (1 - self.repeated) * flags.mean()
        variance = chance * (1 - chance) / len(distinct) + 2 * self.repeated * (1 - self.repeated) / max(self.count, 1)
        excess = flags[distinct % np.uint64(len(flags))].mean() - chance
        return bool(excess > max(_MIN_SHARE * (1 - chance), _STANDARD_ERRORS * np.sqrt(variance)))


def hashes_of(network: Network, fields: tuple[str, ...], targets: list[str], part: Encoded) -> Hashes:
    """Of each record's inputs and answers as they are encoded, so a file's format and column types do not matter."""

    def slots(address: str, labels: Labels) -> Indices:
        vocabulary = network.leaves[address].vocabulary
        assert vocabulary is not None
        return vocabulary.find(labels)

    hashes = _of_level(level_of(network.schema.root, set(fields), BatchReading(part, slots)))
    for address in targets:
        field: Any = part.fields[address]
        answers, answered = field.targets["content"].numpy().ravel(), field.answered.numpy().ravel()
        if (labels := getattr(field, "labels", None)) is not None:
            answers = np.append(slots(address, labels), -1)[answers]
        hashes = _mixed(hashes, np.where(answered, answers, np.nan))
    return hashes


def _of_level(level: Level) -> Hashes:
    hashes = np.ones(level.count, np.uint64)
    places = () if level.after is None else (level.after,)
    for column in (*places, *(() if level.numbers is None else level.numbers), *level.labels):
        hashes = _mixed(hashes, column)
    for items in level.lists:
        np.add.at(hashes, items.owner, _of_level(items))
        hashes = _mixed(hashes, items.sizes)
    return hashes


def _mixed(hashes: Hashes, column: np.ndarray) -> Hashes:
    """Multiplying by a large odd number carries each bit upward, and the shift brings those down again."""
    # Adding zero turns -0.0 into 0.0.
    hashes = (hashes ^ (column.astype(np.float32) + np.float32(0)).view(np.uint32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(hashes ^ hashes >> np.uint64(32))
