"""Flat tables, data frames and lists as baskets and sequences, against plain loops."""

import gzip
import itertools
import json
import lzma
import random
from collections import Counter
from datetime import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_data import Dialect
from relflow_embed import compile_manifest, make_pairs
from relflow_embed.corpus import passages, tables
from relflow_embed.corpus.sources import Source

ORDERS = 'order,sku,note\n1,007,x\n2,NA,x\n1,7,\n2,"a,\'b",x\n01,é,x\n1,007,x\n'
BASKETS = [["007", "7"], ["NA", "a,'b"], ["é"]]


def read(source, **options):
    lexicon, chunks = Source.of(source, **options).read()
    numbers = [number for chunk in chunks for number in chunk.tolist()]
    tokens, found = lexicon.tokens().to_pylist(), [[]]
    for number in numbers:
        found.append([]) if number == passages.BREAK else found[-1].append(tokens[number])
    assert found.pop() == []
    return found


def saved(folder, data, name="orders.csv"):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def pairs_in(folder):
    rows = pq.read_table(folder / "pairs.parquet").to_pylist()
    return {(row["center_token_id"], row["context_token_id"]): row["count"] for row in rows}


@pytest.mark.parametrize(
    "text",
    [
        ORDERS,
        "\ufeff" + ORDERS.replace("\n", "\r\n", 3).replace("order,sku", "ORDER,Sku"),
        ORDERS.replace(",", ";").replace("a;", "a,"),
        ORDERS.replace(",", "\t").replace("a\t", "a,").rstrip(),
        "Orders, by sku\n\n" + ORDERS.replace("\n2,NA", "\n\n,,\n  \n2,NA") + ",\n  ",
        ORDERS + "order,sku,note\n,8,x\n3,,x\n",
        ORDERS.replace(",", ", ").replace("a, ", "a,"),
    ],
)
def test_a_csv_gives_its_labels_as_typed_however_it_was_saved(tmp_path, text):
    assert read(saved(tmp_path, text), group="order", column="sku") == BASKETS


def test_a_table_that_is_named_as_text_gets_a_note(tmp_path, caplog):
    read(saved(tmp_path, "one, two\nthree four\nfive, six, seven\n", "prose.txt"))
    assert not caplog.text
    read(saved(tmp_path, ORDERS.replace(",", "\t"), "orders.txt"))
    assert "looks like a table" in caplog.text


def test_a_folder_of_csv_files_is_refused(tmp_path):
    with pytest.raises(rf.DataError, match="cannot be read"):
        read(saved(tmp_path, ORDERS).parent, group="order", column="sku")


def test_names_of_files_and_columns_are_only_text(tmp_path):
    path = saved(tmp_path, gzip.compress(ORDERS.replace("sku", "s.'); --").encode()), "[a]'*.csv.gz")
    made = make_pairs(path, tmp_path / "o'[u]t", group="order", column="s.'); --", min_count=1)
    assert made["pairs"] == 4


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ORDERS, {}, r"\['order', 'sku', 'note'\].*--group.*--column"),
        (ORDERS, {"column": "sku"}, "--group.*--column"),
        (ORDERS, {"group": "order", "column": "skus"}, r"'skus', and has \['order', 'sku', 'note'\]"),
        ("order,SKU,Sku\n1,2,3\n", None, "exactly one column 'sku'"),
        (ORDERS + "3,x\n", None, "line 8: .* has 2 cells"),
        (ORDERS + "3,a,b,c\n", None, "line 8: .* has 4 cells"),
        (ORDERS + '3,a,"b\n4,c,d\n', None, "line 8: a quote is not closed"),
        (ORDERS.encode("cp1252"), None, "Save it as UTF-8"),
        (ORDERS.encode("utf-16"), None, "Save it as UTF-8"),
        ("order,sku\n", None, "has no rows"),
        ("", None, "is empty"),
        (ORDERS, {"group": "order", "column": "sku", "order_by": "note"}, "line 4: has no 'note'"),
        (ORDERS, {"group": "order", "column": "sku", "window": 2}, "are for text and sequences"),
    ],
)
def test_an_unusable_csv_is_refused_and_nothing_is_written(tmp_path, data, options, message):
    options = {"group": "order", "column": "sku"} if options is None else options
    with pytest.raises(rf.DataError, match=message):
        make_pairs(saved(tmp_path, data), tmp_path, **options)
    assert len(list(tmp_path.iterdir())) == 1


def test_scattered_rows_give_the_pairs_of_their_baskets_and_sequences(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "ROWS", 7)
    rng = random.Random(0)
    rows = [
        {"who": rng.randrange(3), "day": rng.choice("xy"), "sku": rng.randrange(9), "at": rng.randrange(12)}
        for _ in range(60)
    ]
    groups = {}
    for row in sorted(rows, key=lambda row: row["at"]):
        groups.setdefault((row["who"], row["day"]), []).append(row["sku"])
    (tmp_path / "rows").mkdir()
    for name, part in (("a", rows[:25]), ("b", rows[25:])):
        pq.write_table(pa.Table.from_pylist(part), tmp_path / "rows" / f"{name}.parquet")
    options = {"group": ["who", "day"], "column": "sku", "min_count": 1}
    make_pairs(tmp_path / "rows", tmp_path, **options)
    assert pairs_in(tmp_path) == Counter(p for each in groups.values() for p in itertools.permutations(set(each), 2))
    make_pairs(tmp_path / "rows", tmp_path, order_by="at", window=1, **options)
    steps = [pair for each in groups.values() for pair in itertools.pairwise(each)]
    assert pairs_in(tmp_path) == Counter(steps + [pair[::-1] for pair in steps])


def ordered(values, **dialect):
    table = pa.table({"g": [1] * len(values), "sku": range(len(values)), "at": values}).take([2, 0, 1])
    return read(table, group="g", column="sku", order_by="at", dialect=Dialect(**dialect))


@pytest.mark.parametrize(
    "rising",
    [
        ["-2", "9", " 10"],
        ["1700000000000000001", "1700000000000000002", "1700000000000000003"],
        ["9.5", "10.25", "1,000.5"],
        ["9,5", "10,25", "1.000,5"],
        ["5e-3", "0.01", "1E2"],
        ["2010-12-01", "2010-12-01 08:26:00", "2010-12-01T09:00:00.5"],
        ["2010/9/30 9:05", "2010/9/30 10:00", "2010/10/1"],
        ["12/31/2010 9:05 AM", "12/31/2010 1:00 pm", "1/2/2011 12:00 AM"],
        ["31.12.99", "02.01.00", "01.02.00"],
        ["30-Sep-10", "Oct 1, 2010", "2 April 2011 8:00"],
        ["2010-12-01T10:00:00+05:30", "2010-12-01T05:00:00Z", "2010-12-01 01:00:00-0500"],
        ["2010-9", "2010-10", "2011-01"],
        ["9:00", "10:00", "1:00 PM"],
        ["1/1/2011", "1/2/2011", "1/10/2011"],
        [-0.5, 9, 10],
        [datetime(2010, 12, 1), datetime(2011, 1, 2), datetime(2011, 1, 2, 0, 0, 1)],
    ],
    ids=lambda rising: str(rising[-1]),
)
def test_a_sequence_is_ordered_by_what_its_values_mean(rising):
    assert ordered(rising) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1/2/2011", "2/1/2011", "3/1/2011"], "day or the month first.*--date-format"),
        (["999", "1.234", "2"], "decimal point and numbers with a decimal comma"),
        (["step 1", "step 2", "step 10"], "row 1, column 'at': 'step 10' is neither a number nor a date"),
        (["31/1/2011", "1/31/2011", "30/1/2011"], "row 3, column 'at': '1/31/2011' has the month first"),
        (["2011-02-30", "2011-02-01", "2011-02-02"], "row 2, column 'at': '2011-02-30'"),
        (["2011-02-03", "NA", "2011-02-02"], "row 3, column 'at': 'NA' is not a date"),
        (["2011-02-03 08:00Z", "2011-02-01 08:00", "2011-02-02 08:00Z"], "has no time zone"),
        ([1.0, float("nan"), 2.0], "row 3: has no 'at'"),
    ],
)
def test_an_order_that_is_in_doubt_is_refused(values, message):
    with pytest.raises(rf.DataError, match=message):
        ordered(values)


def test_a_date_format_settles_the_order():
    assert ordered(["1/3/2011", "2/1/2011", "3/2/2011"], date_format="%d/%m/%Y") == [[1, 2, 0]]
    with pytest.raises(rf.DataError, match="is no date format"):
        ordered(["1/3/2011", "2/1/2011", "3/2/2011"], date_format="%Q")


def test_years_of_two_digits_that_may_lie_in_the_future_need_a_first_year():
    births = ["13/01/39", "13/01/41", "13/01/99"]
    with pytest.raises(rf.DataError, match="--first-year"):
        ordered(births, date_format="%d/%m/%y")
    assert ordered(births, date_format="%d/%m/%y", first_year=1930) == [[0, 1, 2]]


def test_every_form_of_file_gives_the_same_baskets(tmp_path):
    rows = [{"order": order, "sku": sku} for order, skus in zip(["1", "2", "01"], BASKETS, strict=True) for sku in skus]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "part-0")
    saved(tmp_path, "\n".join(map(json.dumps, rows)), "orders.jsonl")
    saved(tmp_path, lzma.compress(ORDERS.encode()), "orders.csv.xz")
    saved(tmp_path, ORDERS, "orders.export")
    for path in tmp_path.iterdir():
        assert read(path, group="order", column="sku") == BASKETS, path
    records = "\n".join(json.dumps({"lines": [{"sku": sku} for sku in skus]}) for skus in (["007", "7"], ["12"]))
    assert read(saved(tmp_path, records, "records.jsonl"), column="lines.sku") == [["007", "7"], ["12"]]
    latin = saved(tmp_path, ORDERS.replace(",", ":").replace("a:", "a,").encode("cp1252"))
    assert read(latin, group="order", column="sku", dialect=Dialect(":", encoding="cp1252")) == BASKETS


def test_data_frames_are_read_whatever_their_other_columns_hold():
    columns = {"order": [1.0, None, 2.0, 1.0], "sku": ["a", "b", "c", "d"]}
    frames = pd.DataFrame(columns | {"mixed": [1, "x", {}, None]}).astype({"sku": "category"}), pl.DataFrame(columns)
    for frame in frames:
        assert read(frame, group="order", column="sku") == [["a", "d"], ["c"]]
    assert read(pd.DataFrame({"skus": [["a", "b"], ["c"]]}), column="skus") == [["a", "b"], ["c"]]
    with pytest.raises(rf.DataError, match="not exact ids"):
        read(pd.DataFrame({"order": [2.0**60], "sku": ["a"]}), group="order", column="sku")


def test_lists_give_what_the_same_text_does(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "LISTED", 5)
    monkeypatch.setattr(passages, "CHARACTERS", 5)
    lines = [["a", "b", "a", "c"], [], ["c", None, "d"], ["b"], ["d", "a"]]
    text = saved(tmp_path, "\n".join(" ".join(filter(None, line)) for line in lines), "text")
    for options in ({"subsample": 0}, {"baskets": True}):
        make_pairs(text, tmp_path / "t", min_count=1, **options)
        for source in (iter(lines), pd.Series(lines), pa.array(lines)):
            make_pairs(source, tmp_path / "l", min_count=1, **options)
            assert pairs_in(tmp_path / "l") == pairs_in(tmp_path / "t")
    assert pairs_in(tmp_path / "t") == dict.fromkeys(
        map(tuple, ["ab", "ba", "ac", "ca", "bc", "cb", "cd", "dc", "ad", "da"]), 1
    )
    assert compile_manifest(tmp_path / "l" / "manifest.drtml").compute.kinds == ("item",)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["a b", "c d"], "Entry 0 .* Split each sentence"),
        ([["a", 1]], "only strings or only integers"),
        ([], "no tokens"),
    ],
)
def test_what_is_not_lists_of_tokens_is_refused(tmp_path, source, message):
    with pytest.raises(rf.DataError, match=message):
        make_pairs(source, tmp_path)


@pytest.mark.parametrize("marks", [" \t\x0b\x0c", " \x1c\x1f", " \x85\xa0\u2003\u2028\u3000\u200b"])
def test_text_is_split_as_python_splits_it(tmp_path, monkeypatch, marks):
    monkeypatch.setattr(passages, "CHARACTERS", 11)
    text = "".join(random.Random(0).choices("aaabbb\n" + marks, k=600))
    assert read(saved(tmp_path, text, "text")) == [line.split() for line in text.split("\n")]
