"""The shape of a trained table: its vectors' lengths, and whether a few are everyone's neighbours."""

import numpy as np

SAMPLE = 1500
NEIGHBOURS = 10


def geometry(vectors: np.ndarray, seed: int) -> dict[str, float]:
    """The L2 norms of all the vectors, and the hubness of a sample that the seed chooses."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors), dtype=np.float64)
    directed = np.flatnonzero(norms > 0)
    rows = np.random.default_rng(seed % 2**64).choice(directed, min(SAMPLE, len(directed)), replace=False)
    return {
        "l2_norm_mean": float(norms.mean()),
        "l2_norm_std": float(norms.std()),
        "l2_norm_max": float(norms.max()),
        "hubness": _hubness((vectors[rows] / norms[rows, None]).astype(np.float32)),
    }


def _hubness(units: np.ndarray) -> float:
    if len(units) <= NEIGHBOURS + 1:
        return 0.0
    similarity = units @ units.T
    np.fill_diagonal(similarity, -np.inf)
    nearest = np.argpartition(similarity, -NEIGHBOURS, axis=1)[:, -NEIGHBOURS:]
    excess = np.bincount(nearest.ravel(), minlength=len(units)) - float(NEIGHBOURS)
    spread = float(excess.std())
    return float(np.mean(excess**3) / spread**3) if spread else 0.0
