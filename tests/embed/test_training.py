import json
import multiprocessing
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import logsigmoid

import relflow as rf
from relflow_embed import read_snapshot, run_embed_train
from relflow_embed.engine import blocks, draws, inputs, sgns, simd, spool
from relflow_embed.engine.vocabulary import Vocabulary
from tests.embed import other_cpu
from tests.embed.corpus import pair_table, planted, planted_spec, purity, spec_for

COUNTS = pa.table({"token_id": [5, 10**12, -3, 8, 5], "count": [60, 16, 1000, 4, 21]})


def batches(spec, folder):
    vocabulary = Vocabulary.read(spec.counts, spec.compute.min_token_count)
    spooled = spool.write(spec, "word", vocabulary, folder)
    return np.array(vocabulary.ids), [block.batch() for block in blocks.plan(spooled, vocabulary, spec.compute)]


def pairs_met(ids, made):
    rows = np.concatenate([batch.pairs for batch in made])
    times = np.bincount(rows[:, 0] * len(ids) + rows[:, 1]).tolist()
    return Counter({tuple(ids[[*divmod(at, len(ids))]].tolist()): count for at, count in enumerate(times) if count})


@pytest.fixture(scope="module", params=["this CPU", "the other kind of CPU"])
def step(request, tmp_path_factory):
    """`sgns.step`, with vectors of 8 floats and of 16."""
    if request.param == "this CPU":
        yield sgns.step
        return
    features, lanes = ("", 8) if simd.LANES == 16 else ("+avx512f", 16)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(other_cpu.become, features, str(tmp_path_factory.mktemp("numba"))).result() == lanes

        def step_there(table, batch):
            table[:], tally = process.submit(other_cpu.stepped, table, batch).result()
            return tally

        yield step_there


def test_training_imports_no_torch():
    program = "import sys; from relflow_embed import run_embed_train; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize(("dim", "tokens", "offset"), [(5, 30, 0), (48, 30, 1), (20, 900, 0.5)])
def test_a_step_follows_the_gradient_that_autograd_finds(step, dim, tokens, offset):
    random, rate = np.random.default_rng(0), 3e-5
    table = sgns.initial_table(tokens, dim, seed=0)
    table[:, :dim] = random.normal(0, 0.3, (tokens, dim))
    centres = np.repeat(random.integers(tokens, size=12), [1, 8, 3, 19, 1, 1, 2, 7, 9, 16, 5, 4])
    pairs = np.column_stack([centres, random.integers(tokens, size=76)])
    negatives = random.integers(tokens, size=(2, 8))
    weights = torch.tensor(table, dtype=torch.float64, requires_grad=True)
    loss = start = 0
    for number, (centre, context) in enumerate(pairs):
        start = number if centre != pairs[start, 0] or number == start + 8 else start
        others = [row for row in negatives[start // 64] if row not in (centre, context)]
        loss = loss - logsigmoid(weights[centre] @ weights[context] - offset)
        loss = loss - 5 / 8 * logsigmoid(offset - weights[others] @ weights[centre]).sum()
    loss.backward()
    tally = step(table, sgns.PairBatch(pairs, negatives, 5 / 8, (rate, rate), offset))
    assert (weights.detach().numpy() - table) / rate == pytest.approx(weights.grad.numpy(), abs=0.05)
    assert weights.grad.abs().max() > 5
    assert tally.pairs == 76
    assert not table[:, dim:].any()


def test_a_run_that_would_overshoot_is_shortened_in_the_same_direction():
    def moved(rate):
        table = sgns.initial_table(3, 16, seed=0)
        table[:] = np.eye(3, 16)
        sgns.step(table, sgns.PairBatch(np.array([[0, 1]] * 8), np.full((1, 8), 2), 3 / 8, (rate, rate)))
        return table[0, 1:3]

    assert moved(0.01) == pytest.approx([0.04, -0.12], abs=1e-4)
    assert moved(1) == pytest.approx([0.125, -0.375], abs=1e-4)


def test_planted_topics_are_found_and_the_result_is_json(tmp_path):
    spec, fractions = planted_spec(tmp_path), []
    result = run_embed_train(spec, progress=fractions.append)
    assert purity(spec) == 1
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert (result["backend"], result["pairs_trained"], result["distinct_pairs"]) == ("inprocess", 190_000, 3800)
    assert result["score_margin"] > 1
    assert "token_counts" not in result
    assert fractions == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])


def test_vectors_follow_from_the_seed_whatever_the_rows_order_or_sources(tmp_path):
    def vectors(pairs, seed=0):
        spec = spec_for(tmp_path, pairs, counts, seed=seed)
        return run_embed_train(spec), read_snapshot(spec.output)[1]

    pairs, counts = planted()
    shares = (pair_table(pairs[0], pairs[1], [count] * 3800, source=name) for name, count in (("a", 3), ("b", 7)))
    result, mixed = vectors(pa.concat_tables(shares).take(np.random.default_rng(0).permutation(7600)))
    assert (mixed == vectors(pairs)[1]).all()
    assert (mixed != vectors(pairs, seed=1)[1]).any()
    assert (result["pair_sources"], result["distinct_pairs"]) == ({"a": 11_400, "b": 26_600}, 3800)


def test_sparse_ids_are_kept_and_filtered_or_unknown_pairs_are_counted(tmp_path):
    pairs = [pair_table([5, -3, 8, 99], [10**12, 5, 5, 5], [2, 3, 7, 7])]
    pairs += [pair_table([5], [-3], [50], **other) for other in ({"kind": "literal"}, {"kind": None}, {"policy": "v0"})]
    spec = spec_for(tmp_path, pa.concat_tables(pairs), COUNTS)
    result = run_embed_train(spec)
    assert read_snapshot(spec.output)[0].to_pylist() == [-3, 5, 10**12]
    assert (result["pair_rows_read"], result["pair_rows_selected"], result["unknown_pairs"]) == (7, 4, 2)
    assert (result["pairs_trained"], result["unknown_pair_rate"]) == (25, 0.5)
    assert result["vocabulary_coverage"] == pytest.approx(1097 / 1101)


@pytest.mark.parametrize("power", [0.75, 0])
def test_an_epoch_weighs_pairs_by_count_and_subsampling_and_negatives_by_a_power(tmp_path, power):
    pairs = pair_table([5, -3, 5], [10**12, 10**12, 5], [30_000, 30_000, 0.25])
    ids, made = batches(spec_for(tmp_path, pairs, COUNTS, epochs=40, subsample=0.1, negative_power=power), tmp_path)
    met = pairs_met(ids, made)
    ratio = 0.1 * 1097 / 1000
    assert met[5, 10**12] == 40 * 30_000
    assert met[-3, 10**12] == pytest.approx(40 * 30_000 * (ratio**0.5 + ratio), rel=1e-3)
    assert 3 <= met[5, 5] <= 18
    drawn, expected = (
        np.bincount(np.concatenate([batch.negatives.ravel() for batch in made])),
        np.array([1000, 81, 16]) ** power,
    )
    assert drawn / drawn.sum() == pytest.approx(expected / expected.sum(), abs=0.003)
    rates = [batch.rates[0] for batch in made]
    assert rates == pytest.approx(np.linspace(0.012, 0, 40, endpoint=False))


def test_sorted_pairs_are_shuffled_in_bounded_blocks_without_bursts(tmp_path, monkeypatch):
    for module, name, size in [
        (spool, "_ROWS_IN_A_PART", 500),
        (spool, "_MAX_HEAVY_PAIRS", 50),
        (inputs, "_ROWS_AT_ONCE", 700),
    ]:
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(blocks, "_PAIRS_IN_A_BLOCK", 2000)
    pairs, counts = planted()
    pairs = pa.concat_tables([pairs, pair_table([0] * 2000, [1] * 2000, [5] * 2000)])
    ids, made = batches(spec_for(tmp_path, pairs, counts, epochs=1), tmp_path)
    assert max(map(len, made)) < 2500
    assert sum(map(len, made)) == pytest.approx(48_000, rel=0.01)
    for batch in made:
        heavy = (ids[batch.pairs] == [0, 1]).all(axis=1)
        assert heavy.mean() == pytest.approx(10 / 48, abs=0.06)
        # Runs are shuffled whole, so one pair in RUN is an independent draw, and four deviations are allowed.
        drawn = batch.pairs[~heavy, 1][:: sgns.RUN]
        assert abs(np.corrcoef(drawn, np.arange(len(drawn)))[0, 1]) < 4 / np.sqrt(len(drawn))
        assert batch.pairs[~heavy].mean() == pytest.approx(100, abs=12)


@pytest.mark.parametrize(
    ("pairs", "compute", "message"),
    [
        (pair_table([5], [-3], [9]), {"min_token_count": 2000}, "minimum count of 2,000.* from 4 to 1000"),
        (pair_table([5], [-3], [9], kind="lemma"), {}, r"kind = 'word'.*\['lemma'\]"),
        (pair_table([5], [-3], [9], policy="v7"), {}, r"policy_version = 'v1'.*\['v7'\]"),
        (pair_table([1], [2], [9]), {}, "names a token that is not in"),
        (pair_table([5], [-3], [0]), {}, "make 0 updates"),
        (pair_table([5], [-3], [1e308]), {}, "make inf updates"),
        (pair_table(["5"], ["-3"], [9]), {}, "tokens are large_string, and the counts' are int64"),
        (pair_table([5, None], [-3, 5], [9, 9]), {}, r"pairs\.parquet: row 1 has None"),
        *(
            (pair_table([5, 5], [-3, -3], [9, bad]), {}, rf"pairs\.parquet: row 1 has {bad}")
            for bad in (None, -1.0, np.nan)
        ),
    ],
)
def test_unusable_input_is_explained_and_leaves_no_output(tmp_path, pairs, compute, message):
    with pytest.raises(rf.DataError, match=message):
        run_embed_train(spec_for(tmp_path, pairs, COUNTS, **compute))
    assert not (tmp_path / "vectors.parquet").exists()


@pytest.mark.parametrize("pattern", ["parts", "parts/*.parquet"])
def test_a_folder_or_a_glob_is_read_whole_and_a_bad_file_is_named(tmp_path, pattern):
    spec, (pairs, _) = planted_spec(tmp_path), planted()
    (tmp_path / "parts").mkdir()
    for number in range(2):
        pq.write_table(pairs[number::2], tmp_path / "parts" / f"{number}.parquet")
    spec = replace(spec, pairs=replace(spec.pairs, path=tmp_path / pattern))
    assert run_embed_train(spec)["distinct_pairs"] == 3800
    pq.write_table(pairs.set_column(2, "count", pairs[2].cast(pa.string())), tmp_path / "parts" / "2.parquet")
    with pytest.raises(rf.DataError, match=r"2\.parquet: 'count' is string"):
        run_embed_train(spec)
    (tmp_path / "parts" / "2.parquet").write_text("half a file")
    with pytest.raises(rf.DataError, match=r"2\.parquet cannot be read"):
        run_embed_train(spec)


def test_a_run_that_diverges_leaves_the_previous_snapshot(tmp_path):
    run_embed_train(planted_spec(tmp_path))
    before = (tmp_path / "vectors.parquet").read_bytes()
    with pytest.raises(rf.TrainingError, match="embed_learning_rate"):
        run_embed_train(planted_spec(tmp_path, learning_rate=1e39))
    assert (tmp_path / "vectors.parquet").read_bytes() == before


def test_subsampling_moves_updates_to_rare_tokens_and_takes_none_away(tmp_path):
    pairs = pair_table([5, -3], [10**12, 10**12], [3000, 30_000])
    result = run_embed_train(spec_for(tmp_path, pairs, COUNTS, subsample=1e-3))
    assert result["pairs_trained"] == pytest.approx(5 * 33_000, abs=10)


def test_a_small_table_trains_enough_unless_it_is_told_not_to(tmp_path, caplog):
    pairs, counts = planted()
    few = pairs.set_column(2, "count", pa.array(np.full(len(pairs), 0.5)))
    run_embed_train(spec := spec_for(tmp_path, few, counts, subsample=1e-4))
    assert purity(spec) == 1
    assert "mostly random" not in caplog.text
    run_embed_train(spec_for(tmp_path, few, counts, subsample=1e-4, min_token_updates=0))
    assert "mostly random" in caplog.text


@pytest.mark.parametrize("ids", [pa.array([2**64 - 1, 7, None], pa.uint64()), pa.array(["007", "7", None])])
def test_ids_come_back_as_given_and_an_excluded_row_needs_none(tmp_path, ids):
    pairs = pa.concat_tables([pair_table(ids[:1], ids[1:2], [9]), pair_table(ids[2:], ids[:1], [9], kind="literal")])
    spec = spec_for(tmp_path, pairs, pa.table({"token_id": ids[:2], "count": [9, 8]}))
    assert run_embed_train(spec)["pairs_trained"] == 45
    assert read_snapshot(spec.output)[0].to_pylist() == ids[:2].to_pylist()


def test_an_input_without_rows_is_named(tmp_path):
    with pytest.raises(rf.DataError, match=r"pairs\.parquet has no rows"):
        run_embed_train(spec_for(tmp_path, pair_table([5], [-3], [9])[:0], COUNTS))


def test_merging_sums_equal_pairs_and_sorts_them():
    random, records, expected = np.random.default_rng(0), np.empty(5000, spool.RECORD), Counter()
    records["centre"], records["context"], records["weight"] = random.integers(40, size=(3, 5000))
    for centre, context, weight in records.tolist():
        expected[centre, context] += weight
    merged = records[: draws.merge(records, np.empty_like(records), *np.zeros((2, 40), np.uint32))]
    assert merged.tolist() == [(*pair, weight) for pair, weight in sorted(expected.items())]


def test_a_block_takes_its_contexts_from_one_band_and_comes_in_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_ROWS_IN_A_PART", 500)
    monkeypatch.setattr(spool, "_TOKENS_IN_A_BAND", 50)
    pairs, counts = planted()
    ids, made = batches(spec_for(tmp_path, pairs, counts, epochs=1), tmp_path)
    assert [len(set(batch.pairs[:, 1] % 3)) for batch in made] == [1] * 9
    met = pairs_met(ids, made)
    assert set(met) == set(zip(pairs[0].to_pylist(), pairs[1].to_pylist(), strict=True))
    assert met.total() == pytest.approx(38_000, rel=0.01)
    assert all(np.mean(np.diff(batch.pairs[:, 0]) == 0) > 0.8 for batch in made)


@pytest.mark.parametrize("score", [-900, -17, -3, -0.2, 0, 1, 5, 17, 900])
def test_a_step_and_its_loss_are_right_at_any_score(step, score):
    table = sgns.initial_table(3, 16, seed=0)
    table[:] = 0
    table[:, 0], table[1, 1], table[2, 2] = (1, score, score), 1, 1
    tally = step(table, sgns.PairBatch(np.array([[0, 1]]), np.array([[2] * 6 + [0, 1]]), 0.5, (0.1, 0.1)))
    chance = np.exp(-np.logaddexp(0, -score))
    assert (table[0, 1] * 10, table[0, 2] * 10 / 3) == pytest.approx((1 - chance, -chance), abs=1e-4)
    assert tally.loss == pytest.approx(np.logaddexp(0, -score) + 3 * np.logaddexp(0, score), rel=1e-6)


def test_a_batch_with_too_few_negatives_is_refused():
    batch = sgns.PairBatch(np.zeros((65, 2), np.int32), np.zeros((1, 8), np.int32), 1, (1, 1))
    with pytest.raises(ValueError, match="8 negatives for every 64 pairs"):
        sgns.step(sgns.initial_table(3, 16, seed=0), batch)


def test_text_ids_find_the_rows_that_arrow_finds():
    texts = pa.array(["cut", "", "\0", "é", "x" * 999, *map(str, range(6000)), "x" * 998, "\0\0"], pa.large_string())
    vocabulary = Vocabulary(texts[1:4000], np.ones(3999), 3999, 1.0)
    for asked in (texts, texts[::-1], texts[3:], texts[:0], pa.array(["", ""], texts.type), pa.nulls(2, texts.type)):
        assert vocabulary.rows(asked).tolist() == pc.index_in(asked, vocabulary.ids).fill_null(-1).to_pylist()
