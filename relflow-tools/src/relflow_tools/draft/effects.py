"""What quick trees make of each field and list."""

from dataclasses import dataclass, replace

import numpy as np

from relflow_data.tabular.boosting import Examples, Settings, boost
from relflow_tools.draft.fields import Field
from relflow_tools.draft.lists import Listing
from relflow_tools.draft.tables import Values

_TREES = Settings("regression", rate=0.06, rounds=150, patience=25, leaves=12, bins=63, l2=10, threads=1)


@dataclass(frozen=True)
class Feature:
    """One number for each record. It is gone if any of its `owners` is."""

    owners: tuple[Field | Listing, ...]
    values: Values
    label: bool = False


def effects(features: list[Feature], answers: Values) -> tuple[dict[Field | Listing, float], float]:
    """Each owner's effect, and the share of the answers' variance that all explain together.

    Trees learn from the earlier records and stop by the later. Each owner's features are then shuffled in those.
    """
    matrix, early = np.array([_coded(each) for each in features], np.float32), len(answers) * 3 // 4
    answers = (answers - answers.mean()) / (answers.std() or 1)
    labelled = [at for at, each in enumerate(features) if each.label]
    settings = replace(_TREES, labelled=labelled, feature_share=min(0.5, 6 / len(features) ** 0.5))
    train, validate = (Examples(matrix[:, rows], answers[rows]) for rows in (slice(early), slice(early, None)))
    forest, later = boost(settings, train, validate), slice(early, None, len(answers) // 3_000 + 1)
    if not len(used := forest.used()):
        return {}, 0
    # Only the features that the trees use are copied for each shuffle.
    forest = forest.renumbered(np.maximum(np.cumsum(np.isin(np.arange(len(matrix)), used)) - 1, 0))
    held = matrix[used][:, later]
    scores, order, found = forest.scores(held)[0], np.random.default_rng(0).permutation(held.shape[1]), {}
    for owner in dict.fromkeys(owner for at in used for owner in features[at].owners):
        shuffled, own = held.copy(), [owner in features[at].owners for at in used]
        shuffled[own] = held[own][:, order]
        found[owner] = float(np.sqrt(np.square(forest.scores(shuffled)[0] - scores).mean() / 2) / (scores.std() or 1))
    return found, float(1 - (answers[later] - scores).var() / (answers[later].var() or 1e-9))


def _coded(feature: Feature) -> Values:
    """Trees take the codes of a few labels, the commonest first."""
    if not feature.label:
        return feature.values.clip(-1e30, 1e30)
    known = ~np.isnan(feature.values)
    codes, found = feature.values[known].astype(int), feature.values.copy()
    found[known] = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))[codes].clip(max=40)
    return found
