"""Number(by=): values of many kinds in one column, each on the scale of the label beside it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin.labels import options as labels

#: A label's centre and spread come from this many values, a few from each batch so that many records take part.
_SAMPLE, _FROM_A_BATCH = 96, 12
#: The mean size of a standard normal value.
_MEAN_ABSOLUTE_NORMAL = 0.8


@dataclass(frozen=True, eq=False)
class Kinds:
    """The label beside each position of a field, as an id into `labels`; -1 without a label or a value."""

    labels: rf.Labels
    ids: NDArray[np.int64]

    @classmethod
    def of(cls, field: rf.RaggedField, beside: rf.RaggedField, training: bool) -> Self:
        beside = labels.as_labels(beside)
        found = rf.Labels.collect(beside, exposed=beside if training else None)
        ids = beside.place(found.ids(beside.values), fill=-1)
        return cls(replace(found, address=field.address), np.where(field.dense == rf.Tokens.valued.value, ids, -1))


class Measurements(nn.Module):
    """For each label: a robust centre and spread of its values' asinh, and vectors for the standardised value."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.vocabulary = rf.Vocabulary()
        self.slopes = self.vocabulary.table(2 * d_model, std=0.1)
        #: The centre, the spread, the size of the sample, and the sample until it is full.
        self.scales = self.vocabulary.table(3 + _SAMPLE, std=0.0, learned=False)

    def bind(self, field: Any, strata: rf.Strata) -> Any:
        """The field with the slot and features of each different input in `members`, and its place there as content."""
        kinds, shape = field.kinds, field.state.shape
        slots, ids = self.vocabulary.bind(kinds.labels, strata).numpy(), kinds.ids.ravel()
        numbers = field.content.cpu().numpy().ravel()
        if strata == rf.Strata.train:
            filling = ((self._scales_of(slots)[:, 2] < _SAMPLE) & (slots >= 0))[ids]
            self._learn(slots[ids[filling]], numbers[filling])
        values = pa.array(numbers).dictionary_encode()
        count = max(len(values.dictionary), 1)
        pairs = pa.array((ids + 1) * count + values.indices.to_numpy()).dictionary_encode()
        own, places = np.divmod(pairs.dictionary.to_numpy(), count)
        features = _features(values.dictionary.to_numpy()[places], self._scales_of(slots)[own - 1])
        members, index = np.column_stack([slots[own - 1], features]), pairs.indices.to_numpy().astype(np.int64)
        return field.replace(
            content=torch.from_numpy(index).view(shape).to(field.state.device),
            members=torch.from_numpy(members).to(field.state.device),
            measures=(slots[ids], features.take(index, axis=0)),
        )

    def _scales_of(self, slots: NDArray[np.int64]) -> NDArray[np.float64]:
        """Each label's centre, its spread and the size of its sample. Zeros for an unknown one."""
        rows: Tensor = self.scales(torch.from_numpy(slots).to(self.scales.weight.device))
        return rows[:, :3].double().cpu().numpy()

    def forward(self, members: Tensor) -> Tensor:
        """From rows of the bound field's `members`."""
        slopes = self.slopes(members[:, 0].long()).unflatten(1, (2, -1))
        vectors: Tensor = (slopes * members[:, 1:, None].to(slopes.dtype)).sum(1)
        return vectors

    def exported(self, source: rf.Source, numbers: rf.Symbol, beside: rf.Source) -> rf.Symbol:
        """`bind` and `forward`, as a graph."""
        graph = source.graph
        slots = source.valued.where(beside.labels(self.vocabulary), -1)
        scales = graph.constant(nn.functional.pad(self.scales.rows()[:, :2], (0, 0, 0, 1)), np.float64)[slots]
        centre, spread = scales.column(0), scales.column(1)
        scaled = spread > 0
        standard = (((numbers.asinh() - centre) / scaled.where(spread, 1) / 2).asinh() * 2).clamp(-5, 5)
        features = [
            scaled.where(each, 0).cast(np.float32) for each in (standard, standard.abs() - _MEAN_ABSOLUTE_NORMAL)
        ]
        source.measures = slots, features
        slopes = rf.through(self.slopes, slots).reshape(source.count, 2, self.slopes.weight.shape[1] // 2)
        vectors: rf.Symbol = (slopes * graph.stack(features).unsqueeze()).sum(1)
        return vectors

    def _learn(self, slots: NDArray[np.int64], numbers: NDArray[np.float64]) -> None:
        """Take in some values of the labels whose samples are not full."""
        rows = self.scales.weight.data
        met = rf.gather((slots, np.arcsinh(numbers)))
        slots, values = (np.concatenate(each) for each in zip(*met, strict=True))
        order = slots.argsort(kind="stable")
        distinct, starts, counts = np.unique(slots[order], return_index=True, return_counts=True)
        if not len(distinct):
            return
        state = rows[torch.from_numpy(distinct)].double().cpu().numpy()
        sizes, sample = state[:, 2].astype(np.int64), state[:, 3:]
        added = np.minimum(np.minimum(counts, _FROM_A_BATCH), _SAMPLE - sizes)
        each, nth = (np.arange(_FROM_A_BATCH) < added[:, None]).nonzero()
        sample[each, sizes[each] + nth] = values[order[starts[each] + nth * counts[each] // added[each]]]
        sizes += added
        state[:, 0], state[:, 1], state[:, 2] = *_robust(sample, sizes), sizes
        sample[sizes == _SAMPLE] = 0  # So that a saved model does not give these values away.
        rows[torch.from_numpy(distinct)] = torch.from_numpy(state).to(rows)


def _features(numbers: NDArray[np.float64], scales: NDArray[np.float64]) -> NDArray[np.float64]:
    """The standardised value, with its outliers drawn in, and its size. Zeros for a label without a scale."""
    centre, spread, _ = scales.T
    standard = 2 * np.arcsinh((np.arcsinh(numbers) - centre) / np.where(spread, spread, np.inf) / 2).clip(-2.5, 2.5)
    return np.where(spread[:, None] > 0, np.stack([standard, np.abs(standard) - _MEAN_ABSOLUTE_NORMAL], axis=1), 0)


def _robust(sample: NDArray[np.float64], sizes: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The median of each row's first values, and the deviation that their middle four fifths suggest."""
    ordered = np.sort(np.where(np.arange(_SAMPLE) < sizes[:, None], sample, np.inf), axis=1)
    least, low, middle, high, greatest = (
        ordered[np.arange(len(sizes)), np.rint(share * (sizes - 1)).astype(np.int64)] for share in (0, 0.1, 0.5, 0.9, 1)
    )
    # Where nearly all values are equal, the others set the scale.
    spread = np.where(high > low, (high - low) / 2.56, np.where(greatest > least, (greatest - least) / 4, 1.0))
    return middle, spread
