"""Doubts the fields of a record that say too much about its answer, alone or together."""

import numpy as np

from relflow_tools.draft import names
from relflow_tools.draft.association import explained, ranks
from relflow_tools.draft.effects import Feature, effects
from relflow_tools.draft.fields import Field
from relflow_tools.draft.lists import Listing
from relflow_tools.draft.spec_file import Plan
from relflow_tools.draft.tables import Column, Table, Values

#: Shares of the answers' variance: at which one value gives them away, and at which it is doubted if it also tells so
#: many times as much as anything in the past does.
GIVES_AWAY, _FORETELLS, _TIMES_THE_PAST = 0.95, 0.6, 1.5
#: The same for a value that is named as an outcome, for all of one row's values, and for one beside a proven leak.
_AS_OUTCOME, _TOGETHER, _BESIDE_A_LEAK = 0.3, 0.85, 0.02
_FEWEST_FOR_TREES = 100


def doubt_foretellers(plan: Plan, features: list[Feature], answers: list[Values]) -> None:
    def told(feature: Feature) -> float:
        return max(explained(feature.values, ranks(each), label=feature.label) for each in answers)

    # A time stays null until it comes.
    own = {
        field.reads[0].column: each
        for each in features
        if isinstance(field := each.owners[0], Field) and field.reads
        if field.reads[0].column not in field.reads[0].column.table.times
    }
    shares, root = {column: told(each) for column, each in own.items()}, plan.question.root
    if max(shares.values(), default=0) < _BESIDE_A_LEAK:
        return
    past = max((told(each) for each in features if isinstance(each.owners[0], Listing)), default=0)
    is_quantity = len(np.unique(answers[0])) > 2
    for column, share in shares.items():
        # A question is said to hold only what was known, and one honest number often tells most of a quantity.
        trusted = column.table is root and plan.question.asked is not None and is_quantity
        least = _AS_OUTCOME if names.has(column.name, names.STATE | names.OUTCOME) and not trusted else _FORETELLS
        if share >= GIVES_AWAY and 1 - share < (1 - past) / 2:
            column.doubt = f"it gives the answer away: alone it explains {share:.0%} of it"
        elif share >= max(least, _TIMES_THE_PAST * past) and not trusted:
            column.doubt = f"it foretells the answer better than the past can: {share:.0%} of it, against {past:.0%}"
    for table in dict.fromkeys(column.table for column in own if column.table is not root and column.table.time):
        _doubt_outcomes(
            table, {column: each for column, each in own.items() if column.table is table}, shares, answers, past
        )


def _doubt_outcomes(
    table: Table, own: dict[Column, Feature], shares: dict[Column, float], answers: list[Values], past: float
) -> None:
    """An event's row may hold how it ended, as a match has its goals. All that goes with the answer is then suspect."""
    telling = [column for column in own if shares[column] >= _BESIDE_A_LEAK]
    if len(telling) < 2 or len(answers[0]) < _FEWEST_FOR_TREES:
        return
    together = max(effects(list(own.values()), ranks(each))[1] for each in answers)
    if together >= max(_TOGETHER, _TIMES_THE_PAST * past):
        for column in telling:
            column.doubt = (
                column.doubt or f"with other values of {table.name}, it gives {together:.0%} of the answer away"
            )
