"""Randomness as a function of keys, so that no result depends on a generator's position."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive(*parts: object) -> int:
    """A non-negative 63-bit seed that follows from `parts`, in any process."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def scramble(keys: NDArray[np.integer], seed: int = 0) -> NDArray[np.uint64]:
    """Well-mixed 64 bits for each key: the SplitMix64 output at that step from `seed`."""
    bits = (keys.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(keys: NDArray[np.integer], seed: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each key."""
    return (scramble(keys, seed) >> np.uint64(11)).astype(np.float64) * 2.0**-53
