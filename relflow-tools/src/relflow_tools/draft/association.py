"""How much one column of a sample says about another."""

import numpy as np

from relflow_tools.draft.tables import Values

#: A number is cut into so many ranges. Fewer rows than the least say nothing.
_RANGES, MIN_ROWS = 32, 20


def ranks(values: Values) -> Values:
    """From 0 to 1, with ties at their middle, and NaN kept."""
    known, ranked = ~np.isnan(values), np.full(len(values), np.nan)
    _, places, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    ranked[known] = (counts.cumsum() - counts / 2)[places] / max(known.sum(), 1)
    return ranked


def correlation(one: Values, other: Values) -> float:
    """Over the rows that have both. Give it ranks."""
    both = ~np.isnan(one + other)
    if both.sum() < MIN_ROWS:
        return 0
    one, other = one[both] - one[both].mean(), other[both] - other[both].mean()
    return float(one @ other / max(np.sqrt((one @ one) * (other @ other)), 1e-12))


def explained(clue: Values, outcome: Values, *, label: bool) -> float:
    """The share of the outcome's variance that the clue removes, with each row predicted from the other rows.

    A missing clue is a value of its own.
    """
    known = ~np.isnan(outcome)
    clue, outcome = clue[known], outcome[known]
    if len(outcome) < MIN_ROWS or not (variance := outcome.var()):
        return 0
    if not label and len(np.unique(clue)) > _RANGES:
        clue = np.floor(ranks(clue) * _RANGES)
    _, groups, counts = np.unique(clue, return_inverse=True, return_counts=True)
    others = counts[groups] - 1
    guess = np.where(others, (np.bincount(groups, outcome)[groups] - outcome) / others.clip(min=1), outcome.mean())
    return max(0.0, float(1 - np.square(outcome - guess).mean() / variance))


def separation(labels: Values, ranked: Values) -> float:
    """Like a rank correlation: 1 if the labels could be cut from the ranks at thresholds, however rare some are."""
    shares = np.unique(labels[~np.isnan(ranked)], return_counts=True)[1] / max(np.sum(~np.isnan(ranked)), 1)
    # Groups of these sizes can remove no more than this share of the variance of ranks.
    most = 1 - np.sum(shares**3)
    return float(np.sqrt(min(1, explained(labels, ranked, label=True) / max(most, 0.05))))


def quantile(values: Values, share: float) -> float:
    """Of the known values, and NaN without any."""
    known = values[~np.isnan(values)]
    return float(np.quantile(known, share)) if len(known) else np.nan
