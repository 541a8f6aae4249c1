"""Chooses the features from a sample of training's records, without looking at any answer."""

import itertools
from dataclasses import replace

import numpy as np

from relflow_data.tabular.aggregates import Blocks, Plan, Summaries, own_blocks
from relflow_data.tabular.arrays import NUMPY
from relflow_data.tabular.levels import Level

#: Bound time and memory: the features of one of the record's own lists, and of a list within a list.
_MAX_OUTER_FEATURES, _MAX_INNER_FEATURES = 1_500, 60
#: A label with at most this many values may say what kind of thing an item's few numbers measure.
_MAX_KINDS, _MAX_NUMBERS_BY_KIND = 50, 3
#: Every pair of an item's numbers is multiplied, if it has at most this many beside its age.
_MAX_FACTORS = 4
#: The shares of all items that the windows of time hold, and that are younger than the half-lives.
_WINDOW_SHARES, _HALF_LIFE_SHARES = (0.1, 0.3, 0.6), (0.15, 0.6)


def plan_for(records: Level) -> Plan:
    with np.errstate(all="ignore"):
        lists = tuple(_list_plan(items, records.count, outer=True) for items in records.lists)
    # A record's own value that is constant in the sample may still vary elsewhere, and costs little.
    rows = {name: np.arange(len(block())) for name, block in own_blocks(records, NUMPY).items()}
    return replace(_bare(records, lists), rows=rows)


def _bare(level: Level, lists: tuple[Plan, ...]) -> Plan:
    known = tuple(int(codes.max(initial=-1)) + 1 for codes in level.labels)
    return Plan(0 if level.numbers is None else len(level.numbers), known, lists)


def _list_plan(items: Level, parents: int, outer: bool) -> Plan:
    plan = _bare(items, tuple(_list_plan(each, items.count, outer=False) for each in items.lists))
    if items.after is not None:
        age = _age_of(items) if items.age is None else items.age
        ages = items.after if age is None else items.numbers[age]
        ages = np.append(ages[ages > 0], 1)
        windows, half_lives = (tuple(np.quantile(ages, each).tolist()) for each in (_WINDOW_SHARES, _HALF_LIFE_SHARES))
        plan = replace(plan, age=age, windows=windows, half_lives=half_lives)
    factors = [row for row in range(plan.width) if row != plan.age]
    if 2 <= len(factors) <= _MAX_FACTORS:
        plan = replace(plan, products=np.array(list(itertools.combinations(factors, 2))).T.copy())
    if outer and plan.width and len(factors) <= _MAX_NUMBERS_BY_KIND and items.after is not None:
        plan = replace(plan, kinds=tuple(at for at, known in enumerate(plan.known) if 1 < known <= _MAX_KINDS))
    summaries = Summaries(items, plan, parents, NUMPY)
    blocks, most = (summaries.outer(), _MAX_OUTER_FEATURES) if outer else (summaries.inner(), _MAX_INNER_FEATURES)
    return replace(plan, rows=_worth_having(blocks, most))


def _age_of(items: Level) -> int | None:
    """The first column that often falls along the lists, and never rises."""
    if items.numbers is None:
        return None
    steps = np.diff(items.numbers)[:, np.diff(items.owner) == 0]
    return next((row for row, each in enumerate(steps) if (each < 0).any() and not (each > 0).any()), None)


def _worth_having(blocks: Blocks, most: int) -> dict[str, np.ndarray]:
    """The first `most` rows that vary, and repeat no earlier one."""
    met: set[bytes] = set()
    chosen = {}
    for name, block in blocks.items():
        if len(met) >= most:
            break
        rows = []
        for number, row in enumerate(np.nan_to_num(block(), nan=np.inf, posinf=np.inf)):
            if len(met) < most and (row != row[:1]).any() and (key := row.tobytes()) not in met:
                met.add(key)
                rows.append(number)
        if rows:
            chosen[name] = np.array(rows)
    return chosen
