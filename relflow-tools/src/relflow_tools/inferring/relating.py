"""Finds fields that belong together: those with the same labels, and numbers whose kind a label names."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow_tools.inferring.columns import Column

#: Two columns share a vocabulary if this share of one's values is among the other's labels.
_OVERLAP = 0.5
#: Fewer labels than this overlap by chance, as yes and no or small codes do, unless the columns have one name.
_FEW_LABELS, _FEW_CODES = 8, 100
#: The share of the variance of a number's ranks that a label must explain, and the values that it needs for that.
_EXPLAINED, _VALUES_A_LABEL = 0.6, 20
#: The share of the records that must hold a label twice.
_RECURRING = 0.05
#: More labels than this name things, as products do, and not kinds of measurement.
_MOST_KINDS = 1000


def _labels(column: Column) -> pa.Array:
    values = column.present.flatten().drop_null() if column.listed else column.present
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values.cast(pa.int64(), safe=False)
    return values.cast(pa.large_string()) if pa.types.is_string(values.type) else values


def shared_vocabularies(labelled: list[Column], targets: Mapping[Column, object]) -> dict[Column, tuple[str, str]]:
    """For each column that should share its labels: the vocabulary's name, and why."""
    counted = {column: pc.value_counts(_labels(column)) for column in labelled}
    groups, reasons = {column: [column] for column in labelled}, {}
    # Only a list, or a target, has a use for another column's labels. That also keeps a wide table cheap.
    for pair in combinations(labelled, 2):
        if any(each.listed or len(each.owners) > 1 or each in targets for each in pair) and _comparable(pair, targets):
            for own, other in (pair, pair[::-1]):
                if share := _overlap(counted[own], counted[other], own.title == other.title):
                    reasons.setdefault(own, f"{share:.0%} of its values are labels of {other.address}")
                    reasons.setdefault(other, f"it has the labels of {own.address}")
                    joined = list(dict.fromkeys(groups[own] + groups[other]))
                    groups.update(dict.fromkeys(joined, joined))
                    break
    names: dict[int, str] = {}
    for column in filter(reasons.__contains__, labelled):
        deepest = max(groups[column], key=lambda each: (len(each.owners), each not in targets))
        name = deepest.title or "labels"
        names.setdefault(id(groups[column]), str(deepest.address) if name in names.values() else name)
    return {column: (names[id(groups[column])], reason) for column, reason in reasons.items()}


def _comparable(pair: tuple[Column, Column], targets: Mapping[Column, object]) -> bool:
    """Whether one can point at the other or be matched with it. Two inputs of one item are left apart."""
    if pair[0] is pair[1]:
        return False
    inputs = [each for each in pair if each not in targets]
    if len(inputs) < 2:
        return len(inputs) == 1
    outer, inner = sorted(pair, key=lambda each: len(each.owners))
    return outer.owners.keys() < inner.owners.keys() or (
        outer.owners.keys() == inner.owners.keys() and outer.listed != inner.listed
    )


def _overlap(own: pa.StructArray, other: pa.StructArray, same_name: bool) -> float:
    """The share of one column's values that are labels of the other, or 0 if that is small or may be chance."""
    labels, counts = own.field("values"), own.field("counts").to_numpy()
    if labels.type != other.field("values").type:
        return 0
    common = np.asarray(pc.is_in(labels, other.field("values")))
    if pa.types.is_integer(labels.type) and not same_name:
        # Codes that count up from one overlap whatever they stand for, so they must overlap both ways.
        if common.sum() < _FEW_LABELS or common.sum() < 0.7 * max(len(own), len(other)) < _FEW_CODES:
            return 0
    elif common.sum() < (2 if same_name else _FEW_LABELS):
        return 0
    share = float(counts[common].sum() / counts.sum())
    return share if share >= _OVERLAP else 0


def recurs(own: Column, other: Column, targets: Mapping[Column, object]) -> bool:
    """Whether records hold one column's label in the other too, often enough to tell something. Even an identifier
    that no other record has is then worth keeping."""
    outer, inner = sorted((own, other), key=lambda each: (each not in targets, len(each.owners), each.listed))
    if not _comparable((outer, inner), targets) or _labels(outer).type != _labels(inner).type:
        return False
    asked, held = (pa.table({"record": _records(each), "label": _labels(each)}) for each in (outer, inner))
    found, holding = (
        len(a.join(b, ["record", "label"], join_type="left semi")) / len(a) for a, b in ((asked, held), (held, asked))
    )
    # Where every item has it, it is the record's own key.
    return found >= _RECURRING and (holding < 1 - _RECURRING or outer in targets)


def _records(column: Column) -> pa.Array:
    """The record of each of `_labels`."""
    records = pa.array(column.owners["/"]).filter(column.values.is_valid())
    if not column.listed:
        return records
    return records.take(pc.list_parent_indices(column.present)).filter(column.present.flatten().is_valid())


def kind_of(number: Column, labelled: list[Column]) -> tuple[str, str] | None:
    """The name of the label beside `number` that says what it measures, if one does, and why."""
    siblings = [each for each in labelled if each.address.names[:-1] == number.address.names[:-1] and not each.nested]
    if len(number.owners) == 1 or number.nested or not siblings:
        return None
    explained, label = max(((_explained(number, each), each) for each in siblings), key=lambda found: found[0])
    if explained < _EXPLAINED:
        return None
    return label.address.names[-1], f"{label.address.names[-1]} explains {explained:.0%} of their order"


def _explained(number: Column, label: Column) -> float:
    step = len(number.values) // 100_000 + 1
    numbers, labels = (each.values.take(np.arange(0, len(each.values), step)) for each in (number, label))
    both = pc.and_(numbers.is_valid(), labels.is_valid())
    coded = labels.filter(both).dictionary_encode()
    if not 2 <= len(coded.dictionary) <= _MOST_KINDS or len(coded) < _VALUES_A_LABEL * len(coded.dictionary):
        return 0
    ranks, codes = np.asarray(pc.rank(numbers.filter(both), tiebreaker="min"), np.float64), np.asarray(coded.indices)
    within = np.square(ranks - (np.bincount(codes, ranks) / np.bincount(codes))[codes]).mean()
    # A number that its label all but fixes, as a product does its price, has no scale of its own to learn.
    return float(1 - within / ranks.var()) if within > 0.002 * ranks.var() else 0
