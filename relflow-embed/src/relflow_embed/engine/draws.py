"""The compiled loops that deal, merge, repeat, shuffle and draw rows. Each follows from its seed alone.

Callers allocate the arrays and call NumPy, since Numba takes about a second to compile each NumPy function.
"""

from typing import Any

import numba
import numpy as np

from relflow_embed.engine.jit import compiled


@numba.njit(inline="always")
def _bits(seed: Any, step: Any) -> Any:
    """32 well-mixed bits: the top half of SplitMix64's output."""
    bits = np.uint64(seed) + np.uint64(step) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return ((bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)) >> np.uint64(32)


@numba.njit(inline="always")
def _below(seed: Any, step: Any, limit: Any) -> Any:
    return np.int64((_bits(seed, step) * np.uint64(limit)) >> np.uint64(32))


@compiled(nogil=True)
def deal(
    centres: Any, contexts: Any, counts: Any, survival: Any, bands: Any, slices: int, ends: Any, records: Any
) -> None:
    """Fill `records` with the pairs that have a count, part by part, and `ends`, from zeros, with where each part ends.

    A part is one of `slices` random slices of the pairs whose contexts are in one band.
    """
    parts = np.empty(len(counts), dtype=np.int64)
    for row in range(len(counts)):
        parts[row] = bands[contexts[row]] * slices + _below(centres[row], contexts[row], slices)
        ends[parts[row]] += counts[row] > 0
    _to_starts(ends)
    for row in range(len(counts)):
        if counts[row] > 0:
            record = records[ends[parts[row]]]
            record.centre, record.context = centres[row], contexts[row]
            record.weight = counts[row] * survival[centres[row]] * survival[contexts[row]]
            ends[parts[row]] += 1


@numba.njit(inline="always")
def _to_starts(sizes: Any) -> int:
    """Replace each size by the sum of those before it, and return the sum of all."""
    total = 0
    for place in range(len(sizes)):
        sizes[place], total = total, total + sizes[place]
    return total


@compiled(nogil=True)
def merge(records: Any, spare: Any, by_centre: Any, by_context: Any) -> int:
    """Sort the records by centre and context and sum equal pairs, in place, and return how many are left.

    `by_centre` and `by_context` are zeros, one for each token.
    """
    for row in range(len(records)):
        by_centre[records[row].centre] += 1
        by_context[records[row].context] += 1
    _to_starts(by_centre)
    _to_starts(by_context)
    for row in range(len(records)):
        spare[by_context[records[row].context]] = records[row]
        by_context[records[row].context] += 1
    for row in range(len(spare)):
        records[by_centre[spare[row].centre]] = spare[row]
        by_centre[spare[row].centre] += 1
    end = min(1, len(records))
    for row in range(1, len(records)):
        if records[row].centre == records[end - 1].centre and records[row].context == records[end - 1].context:
            records[end - 1].weight += records[row].weight
        else:
            records[end] = records[row]
            end += 1
    return end


@compiled(nogil=True)
def repeat(records: Any, share: float, seed: int, times: Any, sizes: Any) -> None:
    """Set each of `times` to `share * weight`, rounded up or down at random, and add it to its centre's size."""
    for row in range(len(records)):
        times[row] = int(share * records[row].weight + _bits(seed, row) * 2.0**-32)
        sizes[records[row].centre] += times[row]


@compiled(nogil=True)
def collect(records: Any, times: Any, places: Any, contexts: Any) -> None:
    """Write each record's context `times` times at its centre's place, which moves on and has two slots to spare."""
    for row in range(len(records)):
        context, place = records[row].context, places[records[row].centre]
        # Most pairs come at most twice, and writing two regardless spares a branch that cannot be predicted.
        contexts[place] = contexts[place + 1] = context
        for more in range(2, times[row]):
            contexts[place + np.uint32(more)] = context
        places[records[row].centre] += times[row]


@compiled(nogil=True)
def shuffle_runs(contexts: Any, starts: Any, sizes: Any, runs: Any, seed: int, scratch: Any, keys: Any) -> None:
    """Deal each centre's contexts round its number of `runs`, which parts equal ones, and write the runs in any order.

    A key is a centre and a context, side by side. `scratch` has two numbers for each run.
    """
    order, places, run = scratch[0], scratch[1], 0
    for centre in range(len(sizes)):
        if runs[centre]:
            each, more = divmod(sizes[centre], runs[centre])
            for turn in range(runs[centre]):
                other = np.uint64(_below(seed, run, run + 1))
                places[run], order[run] = each + (turn < more), order[other]
                order[other] = run
                run += 1
    end = 0
    for which in order:
        places[which], end = end, end + places[which]
    run = 0
    for centre in range(len(sizes)):
        for turn in range(runs[centre]):
            place, source = np.uint64(places[run]), starts[centre] + turn
            while source < starts[centre] + sizes[centre]:
                keys[place] = np.uint64(centre) | np.uint64(contexts[np.uint64(source)]) << np.uint64(32)
                place, source = place + np.uint64(1), source + runs[centre]
            run += 1


@compiled()
def alias(table: Any, order: Any, small: int) -> None:
    """Make Walker's table for drawing rows by weight: each row's chance of staying, and the row that it yields to.

    `table` starts as weights with a mean of 1, beside each row's number. `order` lists the `small` rows below 1 first.
    """
    donor = small
    for place in range(len(order)):
        if place >= donor or donor == len(order):
            break
        table[order[place], 1] = order[donor]
        table[order[donor], 0] -= 1 - table[order[place], 0]
        donor += table[order[donor], 0] < 1


@compiled(nogil=True)
def draw(table: Any, seed: int, rows: Any) -> None:
    for place in range(len(rows)):
        row = _below(seed, 2 * place, len(table))
        rows[place] = row if _bits(seed, 2 * place + 1) * 2.0**-32 < table[row, 0] else int(table[row, 1])
