from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_embed import compile_manifest, make_pairs
from relflow_embed.corpus import pair_sums


@pytest.mark.parametrize(("run", "merged"), [(2**22, 2**20), (300, 512), (50, 1024), (1, 1)])
def test_sums_are_those_of_a_counter_however_they_are_spilled(tmp_path, monkeypatch, run, merged):
    monkeypatch.setattr(pair_sums, "RUN", run)
    monkeypatch.setattr(pair_sums, "RANGE", merged)
    random, worths = np.random.default_rng(0), np.array([[1, 1, 1], [7, 0, 2**40]])
    meetings = [
        (*random.zipf(1.2, (2, size)).astype(np.int32) % 99, random.integers(3, size=size)) for size in range(90)
    ]
    expected = [Counter(), Counter()]
    for left, right, mark in np.concatenate([np.column_stack(each) for each in meetings]).tolist():
        for counter, worth in zip(expected, worths.tolist(), strict=True):
            counter[min(left, right), max(left, right)] += worth[mark]
    found = [
        np.column_stack([low, high, *sums]) for low, high, sums in pair_sums.summed(meetings, 99, worths, tmp_path)
    ]
    assert np.concatenate(found).tolist() == [[*pair, n, expected[1][pair]] for pair, n in sorted(expected[0].items())]
    assert (len(found) > 1) == (merged < 2**20)


def test_more_tokens_than_a_packed_number_holds_are_refused(tmp_path):
    with pytest.raises(rf.DataError, match="Raise min_count"):
        next(pair_sums.summed(iter(()), 2**30 + 1, np.ones((1, 6), int), tmp_path))


def test_every_purchase_has_the_same_weight_whatever_its_baskets_size(tmp_path):
    make_pairs(pa.table({"items": [[0, 1], [2, 3, 4, 5], list(range(10, 500))]}), tmp_path, column="items", min_count=1)
    pairs = pq.read_table(tmp_path / "pairs.parquet")
    assert pairs.schema.field("center_token_id").type == pa.int64()
    totals = pairs.group_by("center_token_id").aggregate([("weight", "sum")])["weight_sum"].to_pylist()
    assert totals == pytest.approx([30] * 496, rel=1e-5)
    assert compile_manifest(tmp_path / "manifest.drtml").pairs.count_column == "weight"
