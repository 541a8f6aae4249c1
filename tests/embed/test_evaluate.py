"""Scores and neighbours, against plain loops and gensim."""

import csv
import itertools
import random
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gensim.models import KeyedVectors

import relflow as rf
import relflow_embed as embed
from relflow_embed.query import cosines

TOKENS = [f"w{number}" for number in range(20)]
VECTORS = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)


def snapshot_of(folder, tokens=TOKENS, vectors=VECTORS):
    lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pq.write_table(pa.table({"token_id": tokens, "vector": lists}), folder / "vectors.parquet")
    return folder / "vectors.parquet"


def gensim_of(tokens=TOKENS):
    words = KeyedVectors(4)
    words.add_vectors(tokens, VECTORS)
    return words


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(cosines, "SCORES", 21)
    monkeypatch.setattr(cosines, "QUERIES", 3)


@pytest.mark.parametrize("k", [1, 4, 50])
def test_scores_on_baskets_match_a_plain_loop(tmp_path, k):
    rng, words = random.Random(0), gensim_of()
    train = [set(rng.choices(TOKENS, k=3)) for _ in range(25)]
    held = [rng.choices([*TOKENS, "new", "newer"], k=rng.randrange(1, 9)) for _ in range(30)]
    embed.make_pairs(map(sorted, train), tmp_path, baskets=True, min_count=1)
    alone = Counter(itertools.chain(*train))
    both = Counter(pair for basket in train for pair in itertools.permutations(basket, 2))
    merits = {
        "vectors": words.similarity,
        "cooccurrence": lambda a, b: (both[a, b] ** 2 / (alone[a] * alone[b] or 1), alone[b]),
        "popularity": lambda a, b: alone[b],
    }
    rows = [{"order": number, "sku": sku} for number, basket in enumerate(held) for sku in basket]
    found = embed.evaluate(snapshot_of(tmp_path), pa.Table.from_pylist(rows), group="order", column="sku", k=k)
    known = [list(itertools.permutations(set(basket) & set(TOKENS), 2)) for basket in held]
    for name, merit in merits.items():
        lists = {a: sorted((b for b in TOKENS if b != a), key=lambda b: merit(a, b), reverse=True)[:k] for a in TOKENS}
        ranks = [np.array([1 / (lists[a].index(b) + 1) if b in lists[a] else 0 for a, b in p]) for p in known if p]
        hits, reciprocal = np.mean([((each > 0).mean(), each.mean()) for each in ranks], axis=0)
        assert found["scores"][name] == pytest.approx({"hit_rate": hits, "reciprocal_rank": reciprocal})
    assert found["pairs"] == sum(len(set(basket)) * (len(set(basket)) - 1) for basket in held)
    assert (found["unknown_items"], found["pairs"] - found["unknown_pairs"]) == (2, sum(map(len, known)))
    assert embed.evaluate(tmp_path / "manifest.drtml", pa.table({"skus": held}), column="skus", k=k) == found


def test_pairs_count_by_their_weight_and_text_finds_integer_ids(tmp_path):
    snapshot = snapshot_of(tmp_path, [1, 2, 3, 7], np.array([[1, 0], [1, 0.1], [1, 1], [-1, 0]], np.float32))
    (tmp_path / "p.csv").write_text("a,b,n\n1,2,1\n1,3,3\n1,7,4\n1,007,9\n1,1,9\n")
    found = embed.evaluate(snapshot, tmp_path / "p.csv", column="a", partner="b", weight="n", k=2)
    assert found["scores"] == {"vectors": {"hit_rate": 4 / 8, "reciprocal_rank": (1 + 3 / 2) / 8}}
    assert (found["pairs"], found["unknown_pairs"]) == (5, 1)
    embed.make_pairs([[1, 2], [1, 2], [1, 7]], tmp_path / "held", baskets=True, min_count=1)
    assert embed.evaluate(snapshot, tmp_path / "held" / "pairs.parquet", k=1)["scores"]["vectors"][
        "hit_rate"
    ] == pytest.approx(4 / 6)
    with pytest.raises(rf.DataError, match=r"look like \['x', 'y'\], and the snapshot's like \[1, 2, 3\]"):
        embed.evaluate(snapshot, [["x", "y"]])


@pytest.mark.parametrize("tokens", [TOKENS, [*TOKENS[:17], "W1", "W2", "W3"]])
def test_word_tests_score_as_gensim_does(tmp_path, tokens):
    rng, words, asked = random.Random(0), gensim_of(tokens), [*TOKENS, "W4", "unknown"]
    rated = ["\t".join([*rng.sample(asked, 2), str(rng.randrange(5))]) for _ in range(60)]
    (tmp_path / "s").write_text("\n".join(["# a note", "one\tother\tscore", *rated]))
    (tmp_path / "a").write_text("\n".join([": all", *(" ".join(rng.sample(asked, 4)) for _ in range(400))]))
    pearson, spearman, unknown = words.evaluate_word_pairs(tmp_path / "s")
    expected = {"spearman": spearman[0], "pearson": pearson[0], "pairs": 60, "unknown_pairs": unknown * 0.6}
    assert embed.evaluate_similarity((tokens, VECTORS), tmp_path / "s") == pytest.approx(expected, abs=1e-3)
    found = embed.evaluate_analogies(snapshot_of(tmp_path, tokens), tmp_path / "a")
    assert found["accuracy"] == found["sections"]["all"] == words.evaluate_word_analogies(tmp_path / "a")[0] > 0
    with pytest.raises(rf.DataError, match=r"line 1: .* is not two words and a score"):
        embed.evaluate_similarity((tokens, VECTORS), tmp_path / "a")
    with pytest.raises(rf.DataError, match=r"line 2: .* is not four words"):
        embed.evaluate_analogies((tokens, VECTORS), tmp_path / "s")


def test_sums_and_differences_are_gensims(tmp_path):
    found = embed.neighbors(snapshot_of(tmp_path), ["w1", "w2"], 30, minus="w3")
    expected = dict(gensim_of().most_similar(["w1", "w2"], ["w3"], topn=30))
    assert [row["token"] for row in found] == list(expected)
    assert [row["similarity"] for row in found] == pytest.approx(list(expected.values()), abs=1e-6)
    with pytest.raises(rf.DataError, match="cancel out"):
        embed.neighbors(tmp_path / "vectors.parquet", "w1", minus="w1")


@pytest.mark.parametrize("top", [1, 3, 99])
def test_every_tokens_neighbours_are_those_of_one_at_a_time_even_among_equals(tmp_path, top):
    snapshot = snapshot_of(tmp_path, vectors=np.eye(4, dtype=np.float32)[np.arange(20) % 4])
    embed.write_neighbors(snapshot, tmp_path / "all.parquet", top)
    assert pq.read_table(tmp_path / "all.parquet").to_pylist() == [
        {"token": token, "rank": rank, "neighbor": row["token"], "similarity": row["similarity"]}
        for token in TOKENS
        for rank, row in enumerate(embed.neighbors(snapshot, token, top), 1)
    ]


def test_baselines_that_saw_less_than_the_vectors_are_left_out_unless_named(tmp_path, caplog):
    embed.make_pairs([TOKENS[:5]], tmp_path, baskets=True, min_count=1)
    assert list(embed.evaluate(snapshot_of(tmp_path), [TOKENS])["scores"]) == ["vectors"]
    assert "lack 15 of the snapshot's 20 tokens" in caplog.text
    assert "cooccurrence" in embed.evaluate(snapshot_of(tmp_path), [TOKENS], trained_on=tmp_path)["scores"]


def test_the_baselines_of_an_update_know_all_its_data_or_are_left_out(tmp_path):
    random = np.random.default_rng(0)
    may, june, later = ([random.choice(TOKENS, 4).tolist() for _ in range(size)] for size in (200, 60, 50))
    first = embed.fit(may, tmp_path / "may", baskets=True, dim=8, epochs=1)["snapshot"]
    made = embed.make_pairs(june, tmp_path / "june", baskets=True, min_count=1)["manifest"]
    settings = [f"embed_train.start_from={first}", "compute.embed_dim=8", "compute.embed_epochs=1"]
    second = embed.run_embed_train(embed.compile_manifest(made, settings))["snapshot"]
    embed.make_pairs(may + june, tmp_path / "all", baskets=True, min_count=1)
    assert embed.evaluate(second, later, k=3) == embed.evaluate(second, later, k=3, trained_on=tmp_path / "all")
    embed.fit(june, tmp_path / "may", baskets=True, min_count=1, epochs=1, start_from=first)
    assert list(embed.evaluate(first, later)["scores"]) == ["vectors"]


def test_descriptions_come_from_mappings_and_frames_and_a_missing_one_is_none(tmp_path):
    snapshot = snapshot_of(tmp_path, [1, 2, 3], np.array([[1, 0], [1, 1], [0, 1]], np.float32))
    given = {2: "mug", 3: None}
    frame = pd.DataFrame({"what": given.values(), "id": given.keys()}, index=["x", "y"])
    for names in (given, pd.Series(given), frame, frame[["id", "what"]]):
        assert [row["name"] for row in embed.neighbors(snapshot, 1, names=names)] == ["mug", None]


def test_descriptions_are_the_commonest_and_stay_text_in_a_spreadsheet(tmp_path):
    snapshot = snapshot_of(tmp_path, [-1, 2, 3], np.array([[1, 0], [1, 1], [0, 1]], np.float32))
    (tmp_path / "wide.csv").write_text("x;id;what\n0;2;damaged\n0;2;=mug\n0;2;=mug\n0;2;\n0;-1;cup\n")
    options = {"names": tmp_path / "wide.csv", "name_columns": ("id", "what")}
    assert [row["name"] for row in embed.neighbors(snapshot, -1, **options)] == ["=mug", None]
    embed.write_neighbors(snapshot, tmp_path / "all.csv", 1, **options)
    row = next(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))
    assert (row["token"], row["name"], row["neighbor_name"]) == ("-1", "cup", "'=mug")
    (tmp_path / "bare.csv").write_text("2,mug\n3,jug\n")
    assert [row["name"] for row in embed.neighbors(snapshot, -1, names=tmp_path / "bare.csv")] == ["mug", "jug"]
    with pytest.raises(rf.DataError, match="--name-columns"):
        embed.neighbors(snapshot, 2, names=tmp_path / "wide.csv")
    with pytest.raises(rf.RelflowError, match="would overwrite"):
        embed.write_neighbors(snapshot, tmp_path / "wide.csv", **options)
