"""Files and Python records are read as written, or refused with the place and a remedy."""

import datetime
import json

import pytest

import relflow as rf
from relflow_data import open_table
from relflow_data.provenance import training_data_for


def read(data, columns):
    return open_table(data, columns).read()


def lines(tmp_path, rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_json_text_and_long_integers_keep_their_type(tmp_path):
    rows = [{"code": "007", "day": "2020-01-01", "id": 2**62 + 1, "long": "x" * 2**21}]
    model = rf.Model.xs(code=rf.Category, day=rf.Category, id=rf.Category)
    assert training_data_for(model, lines(tmp_path, rows), rows[0], preprocessed=False).read().to_pylist() == rows


def test_json_keys_and_items_that_appear_late_are_kept(tmp_path):
    early, late = {"items": [], "n": 1}, {"items": [{"a": 1}, {"b": "x"}], "n": 0.5, "new": True}
    table = read(lines(tmp_path, [early] * 5000 + [late]), late).to_pylist()
    assert table[0] == {**early, "new": None}
    assert table[-1] == {**late, "items": [{"a": 1, "b": None}, {"a": None, "b": "x"}]}


@pytest.mark.parametrize("good", [50, 5000])
@pytest.mark.parametrize(("first", "then"), [(3, "x"), (0.5, 2**60 + 1), ([{"a": 1}], [{"a": "x"}])])
def test_a_json_column_that_changes_type_is_refused_with_its_row(tmp_path, good, first, then):
    with pytest.raises(rf.DataError, match=rf"rows\.jsonl, line {good + 1:,}, column 'x"):
        read(lines(tmp_path, [{"x": first}] * good + [{"x": then}]), {"x"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jsonl", b'{"x": 1}\n\n{"x": ', "not JSON.*line 3"),
        ("array.json", b"[[1]]", "record 1 is not a record"),
        ("twice.jsonl", b'{"x": 1}\n{"x": 1, "x": 2}', "line 2 has a key twice"),
        ("latin.jsonl", '{"x": "ö"}'.encode("latin-1"), "UTF-8"),
        ("wide.jsonl", '{"x": 1}'.encode("utf-16"), "UTF-8"),
        ("cut.jsonl.gz", b"\x1f\x8b\x08", "cannot be read"),
        ("text.parquet", b"x,y", "cannot be read"),
        ("text.arrow", b"x,y", "cannot be read"),
        ("table.doc", b"x,y", "no suffix that relflow reads"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(rf.DataError, match=f"{name}.*{message}"):
        read(tmp_path / name, {"x"})


def test_a_missing_path_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(rf.DataError, match="does not exist"):
        read(tmp_path / "absent.parquet", {"x"})
    with pytest.raises(rf.DataError, match="holds no files"):
        read(tmp_path, {"x"})


def test_a_placeholder_that_sets_a_columns_type_is_shown():
    with pytest.raises(rf.DataError, match=r"row 2 has 3, .* beside 'N/A' in row 1"):
        read([{"x": None}, {"x": "N/A"}, {"x": 3}], {"x"})


def test_a_key_that_the_first_record_lacks_is_kept():
    assert read([{"a": 1}, {"a": 2, "b": 3}], {"b"})["b"].to_pylist() == [None, 3]


@pytest.mark.parametrize("values", [[1, "1"], [1, 2**64], [["a"], "abc"], [{"a": 1}, 2], [datetime.date.min, "x"]])
def test_records_that_mix_types_are_refused_with_the_row(values):
    with pytest.raises(rf.DataError, match="'x': row 1 has"):
        read([{"x": value} for value in values], {"x"})
