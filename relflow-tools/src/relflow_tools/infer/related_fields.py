"""Finds fields that belong together: those with the same labels, and numbers whose kind a label names."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow_tools.infer.columns import Column

#: Two columns share a vocabulary if this share of one's values is among the other's labels.
_OVERLAP = 0.5
#: Fewer labels than this overlap by chance, as yes and no do, unless the columns have one name.
_FEW_LABELS = 8
#: Integers that fill this share of their range overlap by chance too, unless there are many and nearly all are in both.
_DENSE, _MANY_CODES, _NEARLY_ALL = 0.25, 100, 0.7
#: The share of a column's values that their record must hold again, and how many times what another record does.
_RECURRING, _ABOVE_CHANCE = 0.05, 1.5
#: The share of the variance of a number's ranks that a label must explain, and the values that it needs for that.
_EXPLAINED, _VALUES_A_LABEL = 0.6, 20
#: A number that its label all but fixes, as a product does its price, has no scale of its own to learn.
_FIXED = 0.998
#: Kinds of measurement differ in unit, so some vary by under this share of their column's spread. A label that only
#: goes with high or low values, as a race's outcome does with the place, leaves each of its groups wider than that.
_NARROW_SPREAD = 0.1
#: The share of the values that such kinds must hold. It is 16% in an ICU's readings, and 0.2% in Formula 1's results.
_MIN_NARROW_SHARE = 0.03
#: More labels than this name things, as products do, and not kinds of measurement.
_MOST_KINDS = 1000
_MOST_VALUES = 100_000

Pair: TypeAlias = tuple[Column, Column]


def _flat(column: Column) -> Column:
    return column.children[0] if column.listed else column


def _labels(column: Column) -> pa.Array:
    values = _flat(column).present
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values.cast(pa.int64(), safe=False)
    return values.cast(pa.large_string()) if pa.types.is_string(values.type) else values


def comparable(labelled: list[Column], targets: Container[Column]) -> Iterator[Pair]:
    """Each target with each input, and each input with those in the lists beneath it. Two of one item stay apart."""
    inputs = [each for each in labelled if each not in targets]
    yield from ((target, each) for target in labelled if target in targets for each in inputs)
    # Only what lies in a list can be the inner one, which keeps a wide table cheap.
    for inner in (each for each in inputs if each.listed or len(each.owners) > 1):
        for outer in inputs:
            beside = outer.owners.keys() == inner.owners.keys() and inner.listed and not outer.listed
            if beside or outer.owners.keys() < inner.owners.keys():
                yield outer, inner


def shared_vocabularies(
    labelled: list[Column], targets: Container[Column], matched: list[Pair]
) -> dict[Column, tuple[str, str]]:
    """For each column that should share its labels: the vocabulary's name, and why. Those `matched` always do."""
    pairs = list(comparable(labelled, targets))
    counted = {column: pc.value_counts(_labels(column)) for column in {each for pair in pairs for each in pair}}
    groups, reasons = {column: [column] for column in labelled}, dict[Column, str]()
    for pair in pairs:
        overlaps = ((each, share) for each in (pair, pair[::-1]) if (share := _overlap(each, counted, pair)))
        (own, other), share = next(overlaps, (pair, 0.0))
        if share:
            reasons.setdefault(own, f"{share:.0%} of its values are labels of {other.address}")
        elif pair in matched:
            reasons.setdefault(own, f"records hold its label again in {other.address}")
        else:
            continue
        reasons.setdefault(other, f"it has the labels of {own.address}")
        joined = list(dict.fromkeys(groups[own] + groups[other]))
        groups.update(dict.fromkeys(joined, joined))
    names: dict[int, str] = {}
    for column in filter(reasons.__contains__, labelled):
        deepest = max(groups[column], key=lambda each: (len(each.owners), each not in targets))
        name = deepest.title or "labels"
        names.setdefault(id(groups[column]), str(deepest.address) if name in names.values() else name)
    return {column: (names[id(groups[column])], reason) for column, reason in reasons.items()}


def _overlap(ordered: Pair, counted: dict[Column, pa.StructArray], pair: Pair) -> float:
    """The share of the first column's values that are labels of the second, or 0 if that is small or may be chance."""
    own, other = (counted[each].field("values") for each in ordered)
    if own.type != other.type:
        return 0
    counts, common = np.asarray(counted[ordered[0]].field("counts")), np.asarray(pc.is_in(own, other))
    same_name = pair[0].title == pair[1].title
    if common.sum() < (2 if same_name else _FEW_LABELS) or (share := counts[common].sum() / counts.sum()) < _OVERLAP:
        return 0
    if pa.types.is_integer(own.type) and not same_name:
        # Codes that count up from one overlap whatever they stand for, so the records must bear it out.
        low, high = np.quantile(np.asarray(own)[common], [0.1, 0.9])
        dense = ((low <= np.asarray(other)) & (np.asarray(other) <= high)).sum() >= _DENSE * (high - low)
        alike = common.sum() >= max(_MANY_CODES, _NEARLY_ALL * max(len(own), len(other)))
        if dense and not alike and not _held_again(*pair):
            return 0
    return float(share)


def recurs(outer: Column, inner: Column, targets: Container[Column]) -> bool:
    """Whether records hold one column's label in the other too, often enough to tell something.

    Even an identifier that no other record has is then worth keeping.
    """
    if _labels(outer).type != _labels(inner).type or not _held_again(outer, inner):
        return False
    # Where every item has it, it is the record's own key.
    return outer in targets or _found(inner, outer) < 1 - _RECURRING


def _held_again(outer: Column, inner: Column) -> bool:
    found = _found(outer, inner)
    return found >= _RECURRING and found >= _ABOVE_CHANCE * _found(outer, inner, elsewhere=True)


def _found(asked: Column, held: Column, elsewhere: bool = False) -> float:
    """The share of one column's labels that the other has in the same record, or in one drawn at random."""
    own, other = (_flat(each).owners["/"][np.asarray(_flat(each).values.is_valid())] for each in (asked, held))
    if elsewhere:
        records = int(max(own.max(initial=0), other.max(initial=0))) + 1
        own = np.random.default_rng(0).permutation(records)[own]
    left, right = (
        pa.table({"record": own, "label": _labels(asked)}),
        pa.table({"record": other, "label": _labels(held)}),
    )
    return len(left.join(right, ["record", "label"], join_type="left semi")) / max(len(left), 1)


def kinds(numbers: list[Column], labelled: list[Column]) -> dict[Column, tuple[str, str]]:
    """For each number in a list whose sibling says what it measures: that sibling's name, and why."""
    siblings = defaultdict[tuple[str, ...], dict[Column, NDArray[np.int64]]](dict)
    for label in (each for each in labelled if _several_to_a_record(each) and not each.nested):
        coded = _spread(label).dictionary_encode()
        if 2 <= len(coded.dictionary) <= _MOST_KINDS:
            siblings[label.address.names[:-1]][label] = np.asarray(coded.indices.fill_null(-1))
    found = {}
    for number in numbers:
        if (beside := siblings.get(number.address.names[:-1])) and not number.nested:
            values = _spread(number)
            ranks, valid = np.asarray(pc.rank(values, tiebreaker="min"), np.float64), np.asarray(values.is_valid())
            shares = {label: _explained(ranks[valid], codes[valid]) for label, codes in beside.items()}
            label = max(shares, key=shares.__getitem__)
            if shares[label] >= _EXPLAINED and _narrow_share(values, beside[label]) >= _MIN_NARROW_SHARE:
                name = label.address.names[-1]
                given = str(label.address) if name.startswith("/") else name
                found[number] = given, f"{name} explains {shares[label]:.0%} of their order"
    return found


def _several_to_a_record(column: Column) -> bool:
    """A list that never has a second item, such as a row that was looked up, holds no series of measurements."""
    return len(column.owners) > 1 and bool((np.diff(column.owners["/"]) == 0).any())


def _narrow_share(values: pa.Array, codes: NDArray[np.int64]) -> float:
    """The share of the values whose label's values do vary, but too little to show on the scale of them all."""
    known = np.asarray(values.is_valid()) & (codes >= 0)
    plain = values.cast(pa.int64()) if pa.types.is_duration(values.type) else values
    numbers, codes = np.asarray(plain.filter(known).cast(pa.float64(), safe=False)), codes[known]
    groups = np.split(numbers[codes.argsort()], np.bincount(codes).cumsum()[:-1])
    narrow = _NARROW_SPREAD * _middle_range(numbers)
    return sum(len(each) for each in groups if len(each) and 0 < _middle_range(each) < narrow) / len(numbers)


def _middle_range(numbers: NDArray[np.float64]) -> float:
    """From the 10th percentile to the 90th."""
    return float(np.ptp(np.quantile(numbers, [0.1, 0.9], method="nearest")))


def _spread(column: Column) -> pa.Array:
    """The same items for every column of one list. They are drawn, since labels often take turns."""
    count = len(column.values)
    if count <= _MOST_VALUES:
        return column.values
    return column.values.take(np.random.default_rng(0).integers(count, size=_MOST_VALUES))


def _explained(ranks: NDArray[np.float64], codes: NDArray[np.int64]) -> float:
    ranks, codes = ranks[codes >= 0], codes[codes >= 0]
    counts = np.bincount(codes)
    if len(codes) < _VALUES_A_LABEL * max(int(np.count_nonzero(counts)), 1) or not (variance := ranks.var()):
        return 0
    within = np.square(ranks - (np.bincount(codes, ranks) / counts.clip(min=1))[codes]).mean()
    return share if (share := float(1 - within / variance)) < _FIXED else 0
