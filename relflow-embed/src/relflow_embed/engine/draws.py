"""The compiled loops that deal, merge, repeat, shuffle and draw rows. Each follows from its seed alone."""

from typing import Any

import numba
import numpy as np

_DIGIT = 11  # bits


@numba.njit(inline="always")
def _bits(seed: Any, step: Any) -> Any:
    """32 well-mixed bits: the top half of SplitMix64's output."""
    bits = np.uint64(seed) + np.uint64(step) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return ((bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)) >> np.uint64(32)


@numba.njit(inline="always")
def _below(seed: Any, step: Any, limit: Any) -> Any:
    return np.int64((_bits(seed, step) * np.uint64(limit)) >> np.uint64(32))


@numba.njit(inline="always")
def _key(centre: Any, context: Any) -> Any:
    return np.uint64(centre) | (np.uint64(context) << np.uint64(32))


@numba.njit(cache=True, nogil=True)
def deal(centres: Any, contexts: Any, counts: Any, survival: Any, parts: int, keys: Any, weights: Any) -> Any:
    """Fill `keys` and `weights` with the pairs that have a count, part by part, and return where each part ends."""
    places = np.zeros(parts + 1, dtype=np.int64)
    for row in range(len(counts)):
        if counts[row] > 0:
            places[_below(0, _key(centres[row], contexts[row]), parts) + 1] += 1
    places = np.cumsum(places)[:-1]
    for row in range(len(counts)):
        if counts[row] > 0:
            key = _key(centres[row], contexts[row])
            part = _below(0, key, parts)
            keys[places[part]] = key
            weights[places[part]] = counts[row] * survival[centres[row]] * survival[contexts[row]]
            places[part] += 1
    return places


@numba.njit(inline="always")
def _bucket(key: Any) -> Any:
    return (key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - 2 * _DIGIT)


@numba.njit(cache=True, nogil=True)
def merge(records: Any, spare: Any) -> int:
    """Sum the records that share a key, in place, and return how many are left. Their order follows from the keys.

    A radix sort on a hash leaves few keys in a bucket, which an insertion sort then puts in order.
    """
    places, mask = np.zeros((2, 2**_DIGIT + 1), dtype=np.uint64), np.uint64(2**_DIGIT - 1)
    one = np.uint64(1)
    for record in records:
        places[0, (_bucket(record.key) & mask) + one] += one
        places[1, (_bucket(record.key) >> np.uint64(_DIGIT)) + one] += one
    for turn, (source, target) in enumerate(((records, spare), (spare, records))):
        starts = np.cumsum(places[turn])
        for record in source:
            digit = (_bucket(record.key) >> np.uint64(turn * _DIGIT)) & mask
            target[starts[digit]] = record
            starts[digit] += one
    end = 0
    for row in range(len(records)):
        key, weight, place = records[row].key, records[row].weight, end
        while place and _bucket(records[place - 1].key) == _bucket(key) and records[place - 1].key > key:
            place -= 1
        if place and records[place - 1].key == key:
            records[place - 1].weight += weight
            continue
        for later in range(end, place, -1):
            records[later] = records[later - 1]
        records[place].key, records[place].weight = key, weight
        end += 1
    return end


@numba.njit(cache=True, nogil=True)
def repeat(keys: Any, weights: Any, share: float, seed: int) -> Any:
    """Each key `share * weight` times, rounded up or down at random so that this is its expectation."""
    times = np.empty(len(keys), dtype=np.int64)
    for row in range(len(keys)):
        times[row] = int(share * weights[row] + _bits(seed, row) * 2.0**-32)
    repeated, end = np.empty(times.sum() + 2, dtype=np.uint64), 0
    for row in range(len(keys)):
        # Most keys come at most twice, and writing two regardless spares a branch that cannot be predicted.
        repeated[end] = repeated[end + 1] = keys[row]
        for more in range(2, times[row]):
            repeated[end + more] = keys[row]
        end += times[row]
    return repeated[:end]


@numba.njit(cache=True, nogil=True)
def shuffle(keys: Any, seed: int) -> None:
    for last in range(len(keys) - 1, 0, -1):
        other = _below(seed, last, last + 1)
        keys[last], keys[other] = keys[other], keys[last]


@numba.njit(cache=True)
def alias_table(weights: Any) -> Any:
    """Walker's table for drawing rows by weight: for each row, its chance of staying, and the row that it yields to."""
    table = np.empty((len(weights), 2))
    table[:, 0], table[:, 1] = weights * (len(weights) / weights.sum()), np.arange(len(weights))
    small, large = list(np.flatnonzero(table[:, 0] < 1)), list(np.flatnonzero(table[:, 0] >= 1))
    while small and large:
        row, donor = small.pop(), large[-1]
        table[row, 1] = donor
        table[donor, 0] -= 1 - table[row, 0]
        if table[donor, 0] < 1:
            small.append(large.pop())
    return table


@numba.njit(cache=True, nogil=True)
def draw(table: Any, count: int, seed: int) -> Any:
    rows = np.empty(count, dtype=np.int32)
    for place in range(count):
        row = _below(seed, 2 * place, len(table))
        rows[place] = row if _bits(seed, 2 * place + 1) * 2.0**-32 < table[row, 0] else int(table[row, 1])
    return rows
