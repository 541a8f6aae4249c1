"""Pairs from text and from baskets, against plain loops."""

import bz2
import gzip
import itertools
import lzma
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_embed import compile_manifest, fit, make_pairs, read_snapshot
from relflow_embed.corpus import passages


def pairs_in(folder):
    rows = pq.read_table(folder / "pairs.parquet").to_pylist()
    found = {(row["center_token_id"], row["context_token_id"]): row["count"] for row in rows}
    assert len(found) == len(rows)
    return found


def counts_in(folder):
    return dict(zip(*pq.read_table(folder / "counts.parquet").to_pydict().values(), strict=True))


def from_text(folder, data, name="text.txt", **options):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    make_pairs(folder / name, folder, **{"min_count": 1, "subsample": 0, **options})
    return pairs_in(folder)


@pytest.mark.parametrize("characters", [7, 10_000])
def test_windows_match_a_plain_loop_wherever_chunks_end(tmp_path, monkeypatch, characters):
    monkeypatch.setattr(passages, "CHARACTERS", characters)
    rng = random.Random(0)
    lines = [rng.choices(["007", "it's", "été", "');--", "a"], k=size) for size in (9, 0, 1, 2, 20, 0, 4)]
    lines[0].insert(3, "rare")
    counts, expected = Counter(itertools.chain(*lines)), Counter()
    for line in lines:
        kept = [token for token in line if counts[token] >= 2]
        for i, j in itertools.permutations(range(len(kept)), 2):
            if abs(i - j) <= 3:
                expected[kept[i], kept[j]] += (4 - abs(i - j)) / 3
    text = "\n".join(" ".join(line) for line in lines)
    assert from_text(tmp_path, text, window=3, min_count=2) == pytest.approx(dict(expected))
    assert counts_in(tmp_path) == counts


@pytest.mark.parametrize(
    ("name", "pack"), [("t", bytes), ("t.gz", gzip.compress), ("t.xz", lzma.compress), ("t.bz2", bz2.compress)]
)
def test_compression_a_byte_order_mark_and_line_endings_change_nothing(tmp_path, name, pack):
    assert from_text(tmp_path, pack("\ufeffa\tb\r\nb  a\r\n".encode()), name) == {("a", "b"): 2, ("b", "a"): 2}


def test_a_window_reaches_across_subsampled_words_and_training_does_not_subsample_again(tmp_path):
    text = "".join(f"a{line} the b{line}\n" for line in range(1000))
    found = from_text(tmp_path, text, window=1, subsample=1e-3, passes=4)
    chance = 0.003**0.5 + 0.003
    assert sum(found.get((f"a{line}", f"b{line}"), 0) for line in range(1000)) == pytest.approx(
        1000 * (1 - chance), abs=15
    )
    assert {0.25, 0.75, 1} <= set(found.values())
    assert compile_manifest(tmp_path / "manifest.drtml").compute.subsample == 0
    assert list(from_text(tmp_path, text, window=1, subsample=1e-3, passes=4).items()) == list(found.items())
    assert from_text(tmp_path, text, window=1, subsample=1e-3, passes=4, seed=1) != found


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"a b\ncaf\xe9 b", {}, "line 2: is not UTF-8"),
        ("a b".encode("utf-16-le"), {}, "line 1: is not UTF-8"),
        (gzip.compress(b"a b", mtime=0)[:-5], {"name": "cut.gz"}, "cut.gz: cannot be read"),
        (" \n", {}, "has no tokens"),
        ("a b a", {"min_count": 3}, "Lower min_count to 2"),
        ("a\nb", {}, "no pairs"),
        ("a b", {"window": 0}, "window is 0"),
        ("a b", {"name": "pairs.parquet"}, "would change the source"),
    ],
)
def test_unusable_text_is_refused_and_nothing_is_written(tmp_path, data, options, message):
    with pytest.raises(rf.DataError, match=message):
        from_text(tmp_path, data, **options)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("items", [list("abcdefg"), [5, 10**12, -3, 0, 1, 2, 3]])
def test_baskets_are_the_distinct_items_of_each_innermost_list(tmp_path, monkeypatch, items):
    monkeypatch.setattr(passages, "RECORDS", 2)
    rng = random.Random(0)
    baskets = [rng.choices([*items, None], k=size) for size in (*range(10), 40, 3)]
    invoices = [{"lines": [None, *({"sku": item} for item in basket)]} for basket in baskets]
    records = [None, invoices[:5], [], [None, {"lines": None}, *invoices[5:8]], invoices[8:]]
    pq.write_table(pa.table({"invoices": records}), tmp_path / "records.parquet")
    make_pairs(tmp_path / "records.parquet", tmp_path, column="invoices.lines.sku", min_count=1)
    distinct = [set(basket) - {None} for basket in baskets]
    assert pairs_in(tmp_path) == Counter(pair for basket in distinct for pair in itertools.permutations(basket, 2))
    assert counts_in(tmp_path) == Counter(itertools.chain(*distinct))
    assert compile_manifest(tmp_path / "manifest.drtml").compute.kinds == ("item",)


def test_an_item_of_a_huge_basket_has_a_bounded_number_of_partners(tmp_path):
    make_pairs(pa.table({"a.b": [list(range(2000))]}), tmp_path, column=("a.b",), min_count=1, max_partners=6)
    assert Counter(center for center, _ in pairs_in(tmp_path)) == dict.fromkeys(range(2000), 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "lines.sk"}, r"'sk', and finds \['price'\]"),
        ({"column": "lines.price"}, "holds double"),
        ({"column": "id"}, "no list"),
        ({"column": "lines.price", "window": 2}, "are for text"),
        ({}, "Name their items"),
    ],
)
def test_a_path_that_leads_to_no_items_is_refused(tmp_path, options, message):
    with pytest.raises(rf.DataError, match=message):
        make_pairs(pa.table({"id": [1], "lines": [[{"price": 1.5}]]}), tmp_path, **options)


def test_both_spellings_of_an_accent_are_one_token(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "CHARACTERS", 4)
    assert from_text(tmp_path, "cafe\u0301 caf\xe9") == {("caf\xe9", "caf\xe9"): 2}


def test_a_small_text_needs_no_options(tmp_path):
    random = np.random.default_rng(1)
    lines = [[f"{topic}-{word}" for word in random.integers(8, size=6)] for topic in random.integers(10, size=100)]
    tokens, vectors = read_snapshot(fit(lines, tmp_path)["snapshot"])
    topics = np.array([token[0] for token in tokens.to_pylist()])
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert np.mean(topics[(unit @ unit.T - 2 * np.eye(len(unit))).argmax(1)] == topics) > 0.95
