"""Sums over unordered pairs of numbers, in bounded memory: sorted runs go to disk, and are merged range by range."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.corpus.passages import Numbers

#: Two arrays of token numbers, and a small whole number that says what kind of meeting each is.
Meetings = Iterator[tuple[Numbers, Numbers, int | NDArray[np.int64]]]
Sums = NDArray[np.int64]

#: Meetings that are sorted at once, and distinct pairs that are merged at once.
RUN, RANGE = 2**22, 2**20
_SAMPLES = 256  # in a range's worth of a run, which is how evenly the ranges can be cut


def summed(meetings: Meetings, tokens: int, worths: Sums, scratch: Path) -> Iterator[tuple[Numbers, Numbers, Sums]]:
    """Each distinct pair as its lower and higher number, in order, with its sum of each row of `worths[:, mark]`."""
    spare = (worths.shape[1] - 1).bit_length()
    bits = (63 - spare) // 2
    if tokens > 2**bits:
        raise rf.DataError(f"{tokens:,} tokens reach the minimum count, and the most is {2**bits:,}. Raise min_count.")
    file, step = scratch / "runs", max(1, RANGE // _SAMPLES)
    runs, samples = [], [np.empty(0, np.int64)]
    with file.open("wb") as spilled:
        for packed in _packed(meetings, bits, spare):
            packed.sort()
            keys, sums = _added(packed >> spare, worths.take(packed & (2**spare - 1), axis=1))
            runs.append(spilled.tell())
            samples.append(keys[::step].copy())
            spilled.write(np.column_stack([keys, *sums]).data)
        runs.append(spilled.tell())
    width = 1 + len(worths)
    with file.open("rb") as spilled:
        done = runs[:-1]
        for limit in [*np.sort(np.concatenate(samples))[_SAMPLES::_SAMPLES], 2**63 - 1] if done else ():
            pieces = []
            for number, (start, stop) in enumerate(pairwise(runs)):
                # The samples say how far the range can reach in this run, to within a step.
                reach = start + int(np.searchsorted(samples[number + 1], limit)) * step * width * 8
                spilled.seek(done[number])
                piece = np.frombuffer(spilled.read(max(0, min(reach, stop) - done[number])), np.int64)
                piece = piece.reshape(-1, width)
                pieces.append(piece[: np.searchsorted(piece[:, 0], limit)])
                done[number] += pieces[-1].nbytes
            if len(merged := np.concatenate(pieces)):
                merged = merged.take(merged[:, 0].argsort(kind="stable"), axis=0)
                keys, sums = _added(merged[:, 0], merged[:, 1:].T)
                yield (keys >> bits).astype(np.int32), (keys & (2**bits - 1)).astype(np.int32), sums


def _packed(meetings: Meetings, bits: int, spare: int) -> Iterator[NDArray[np.int64]]:
    """Runs of meetings, each packed into one number, which NumPy sorts far faster than it sorts by a key."""
    waiting, size = [], 0
    for left, right, marks in meetings:
        packed = np.minimum(left, right).astype(np.int64)
        packed <<= bits
        packed |= np.maximum(left, right)
        packed <<= spare
        packed |= marks
        waiting.append(packed)
        if (size := size + len(packed)) >= RUN:
            yield np.concatenate(waiting)
            waiting, size = [], 0
    if size:
        yield np.concatenate(waiting)


def _added(keys: NDArray[np.int64], values: Sums) -> tuple[NDArray[np.int64], Sums]:
    """The distinct keys among sorted ones, and the sums of their columns of `values`."""
    last = np.flatnonzero(np.append(keys[1:] != keys[:-1], True))
    return keys.take(last), np.diff(values.cumsum(axis=1).take(last, axis=1), prepend=0)
