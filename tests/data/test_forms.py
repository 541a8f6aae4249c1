"""However the same records arrive, the predictions are the same."""

import gzip
import json
from datetime import date, timedelta
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_data import open_table
from tests.core.masking.models import awake


def record(city, home, *orders):
    return {"city": city, "home": home, "orders": [{"sku": sku, "prices": prices} for sku, prices in orders]}


ROWS = [
    record("Köln", {"zip": "007", "rooms": 2}, ("a", [1.5, 2.0]), ("b", [3.0, None])),
    record("Paris", None, ("c", None), (None, [4.0, 5.0])),
    {"city": None, "home": {"zip": None, "rooms": 1}, "orders": None},
    record("Paris", {"zip": "2020-01-01", "rooms": None}, ("b", [6.0, 7.0]), ("b", [8.0, 9.0])),
    {"city": "Köln", "home": {"zip": "007", "rooms": 5}, "orders": [None, {"sku": "a", "prices": [0.0, -1.0]}]},
]
TABLE = pa.Table.from_pylist(ROWS)


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(
        d_model=8,
        batch_size=2,
        embed=True,
        city=rf.Category,
        home=rf.Branch(zip=rf.Category, rooms=rf.Number),
        orders=rf.Branch(length=3, embed=True, sku=rf.Category, prices=rf.Branch(length=2, x=rf.Number(query=()))),
    )
    return awake(model, TABLE)


@pytest.fixture(scope="module")
def expected(model):
    return model.predict(TABLE)


def typed(text=None, lists=pa.list_, rows=ROWS):
    text = text or pa.string()
    schema = {
        "city": text,
        "home": pa.struct({"zip": text, "rooms": pa.int64()}),
        "orders": lists(pa.struct({"sku": text, "prices": lists(pa.float64())})),
    }
    return pa.Table.from_pylist(rows, pa.schema(schema))


def each_column(change):
    return pa.table({name: change(TABLE[name].combine_chunks()) for name in TABLE.column_names})


def runs(array):
    return pa.RunEndEncodedArray.from_arrays(list(range(1, len(array) + 1)), array)


def dictionary(array):
    backwards = list(reversed(range(len(array))))
    return pa.DictionaryArray.from_arrays(backwards, array.take(backwards))


def opaque(array):
    return pa.ExtensionArray.from_storage(pa.opaque(array.type, "thing", "vendor"), array)


def views_out_of_order():
    orders = TABLE["orders"].combine_chunks()
    values = pa.concat_arrays([orders.values[4:], orders.values[:4]])
    views = pa.ListViewArray.from_arrays([4, 6, 0, 0, 2], [2, 2, 3, 2, 2], values, mask=orders.is_null())
    return TABLE.set_column(2, "orders", views)


def inside_a_struct(change):
    home = TABLE["home"].combine_chunks()
    members = [change(pa.array(["007", "under a null", None, "2020-01-01", "007"])), home.field("rooms")]
    return TABLE.set_column(1, "home", pa.StructArray.from_arrays(members, ["zip", "rooms"], mask=home.is_null()))


def union(array):
    return pa.UnionArray.from_sparse(pa.array([0] * len(array), pa.int8()), [array])


LAYOUTS = {
    "string": {},
    "large": {"text": pa.large_string(), "lists": pa.large_list},
    "view": {"text": pa.string_view(), "lists": pa.list_view},
    "large view": {"text": pa.string_view(), "lists": pa.large_list_view},
    "dictionary": {"text": pa.dictionary(pa.int8(), pa.string())},
    "fixed size": {"lists": lambda item: pa.list_(item, 2)},
}
FORMS = {
    "dicts": lambda: ROWS,
    "dicts without their nulls": lambda: [{k: v for k, v in row.items() if v is not None} for row in ROWS],
    "batch": lambda: TABLE.to_batches()[0],
    "reader": lambda: TABLE.to_reader(max_chunksize=2),
    "dataset": lambda: ds.dataset(TABLE),
    "pandas": lambda: pd.DataFrame(ROWS),
    "pandas from Arrow": TABLE.to_pandas,
    "pandas categorical": lambda: pd.DataFrame(ROWS).astype({"city": "category"}),
    "pandas with a mixed index": lambda: pd.DataFrame(ROWS, index=[9, "x", 3.5, 2, 1]),
    "pandas with a mixed extra column": lambda: pd.DataFrame(ROWS).assign(extra=[1, "x", [], {}, None]),
    "dicts with a mixed extra column": lambda: [{**row, "extra": [1, "x"][n % 2]} for n, row in enumerate(ROWS)],
    "duckdb": lambda: duckdb.from_arrow(TABLE),
    "polars": lambda: pl.from_arrow(TABLE),
    "polars categorical": lambda: pl.from_arrow(TABLE).cast({"city": pl.Categorical}),
    "run-end columns": lambda: each_column(runs),
    "run-end slices": lambda: each_column(lambda array: runs(pa.concat_arrays([array, array]))[5:]),
    "run-end views": lambda: TABLE.set_column(0, "city", runs(typed(pa.string_view())["city"].chunk(0))),
    "dictionary columns": lambda: each_column(dictionary),
    "extension columns": lambda: each_column(opaque),
    "views out of order": views_out_of_order,
    "run-end in a struct": lambda: inside_a_struct(runs),
    "union in a struct": lambda: inside_a_struct(union),
    "values under a null struct": lambda: inside_a_struct(lambda array: array),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_predictions(model, expected, form):
    assert model.predict(FORMS[form]()).equals(expected)


def test_rows_that_differ_get_predictions_that_differ(expected):
    assert len({tuple(vector) for vector in expected["embedding"].to_pylist()}) == len(ROWS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_predictions_whole_sliced_or_chunked(model, expected, layout):
    whole, tripled = typed(**LAYOUTS[layout]), typed(**LAYOUTS[layout], rows=ROWS[::-1] + ROWS + ROWS)
    chunked = pa.concat_tables([tripled[5:7], whole[:0], typed(**LAYOUTS[layout], rows=ROWS[2:])])
    for table in (whole, tripled[5:10], chunked):
        assert model.predict(table).equals(expected)


def write_folder(path):
    path.mkdir()
    pq.write_table(TABLE[:2], path / "0.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS[2:3]), path / "1.parquet")
    pq.write_table(TABLE[3:], path / "2.parquet")


def write_with(writer):
    def write(path):
        with writer(path, TABLE.schema) as sink:
            sink.write_table(TABLE, 2)

    return write


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "a.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=2),
    "A.PARQUET": lambda path: pq.write_table(TABLE, path),
    "folder": write_folder,
    "file.arrow": write_with(pa.ipc.new_file),
    "stream.arrows": write_with(pa.ipc.new_stream),
    "a.jsonl": lambda path: path.write_bytes(LINES.encode()),
    "windows.jsonl": lambda path: path.write_bytes(LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_predictions(model, expected, tmp_path, name):
    FILES[name](tmp_path / name)
    assert model.predict(tmp_path / name).equals(expected)
    assert model.predict(str(tmp_path / name)).equals(expected)


def test_folders_above_a_file_are_not_columns(tmp_path):
    (tmp_path / "city=7").mkdir()
    pq.write_table(TABLE, tmp_path / "city=7" / "a.parquet")
    assert open_table(tmp_path / "city=7" / "a.parquet").read().to_pylist() == ROWS


@pytest.mark.parametrize("keys", [["a/b", "ö c"], ["007", "123"], [2020, None]])
def test_partition_folders_are_columns_with_the_values_written(tmp_path, keys):
    table = pa.table({"key": keys, "n": [1, 2]})
    pq.write_to_dataset(table, tmp_path / "in folders", partition_cols=["key"])
    pl.from_arrow(table).write_parquet(tmp_path / "in files too", partition_by="key")
    for folder in tmp_path.iterdir():
        assert open_table(folder).read().sort_by("n").to_pylist() == table.to_pylist()


EMPTY = {
    "list": list,
    "slice": lambda: TABLE[:0],
    "no chunks": lambda: pa.Table.from_batches([], typed(**LAYOUTS["view"]).schema),
    "pandas": lambda: pd.DataFrame(ROWS)[:0],
    "polars": lambda: pl.from_arrow(TABLE).clear(),
}


@pytest.mark.parametrize("form", EMPTY)
def test_no_rows_give_no_predictions_of_the_usual_type(model, expected, form):
    assert model.predict(EMPTY[form]()).equals(expected[:0])


@pytest.mark.parametrize(("data", "remedy"), [({"city": ["a"]}, "Wrap one record"), (7, "Pass a"), ([7], "Row 0")])
def test_what_is_not_records_is_refused_with_a_remedy(model, data, remedy):
    with pytest.raises(rf.DataError, match=remedy):
        model.predict(data)


def test_two_columns_of_one_name_are_refused(model):
    with pytest.raises(rf.DataError, match="2 columns called 'city'"):
        model.predict(TABLE.append_column("city", TABLE["city"]))


MAPS = [[("a", 1.0), ("b", 2.0)], None, [], [("b", None), ("c", 4.0), ("a", 5.0)]]


@pytest.mark.parametrize("text", [pa.string(), pa.large_string(), pa.string_view()])
def test_a_map_is_a_branch_of_key_and_value(text):
    pairs = [{"tags": row and [{"key": key, "value": value} for key, value in row]} for row in MAPS]
    model = awake(rf.Model.xs(embed=True, tags=rf.Branch(length=2, key=rf.Category, value=rf.Number)), pairs)
    maps = pa.table({"tags": pa.array(MAPS[::-1] + MAPS, pa.map_(text, pa.float64()))})[4:]
    assert model.predict(maps).equals(model.predict(pairs))


def test_a_query_reaches_through_structs_and_maps():
    model = rf.Model.xs(b=rf.Number(query=("outer", "tags", "b")), two=rf.Number(query=("by id", 2)))
    tags = pa.array(MAPS, pa.map_(pa.string(), pa.float64()))
    by_id = pa.array([[(2, 7)], [(1, 8)], None, [(2, 9)]], pa.map_(pa.int16(), pa.int64()))
    batch = model.encode(pa.table({"outer": pa.StructArray.from_arrays([tags], ["tags"]), "by id": by_id}))
    assert batch["/b"].state.tolist() == [rf.Tokens.valued] + [rf.Tokens.null] * 3
    assert batch["/b"].content.tolist() == [2, 0, 0, 0]
    assert batch["/two"].content.tolist() == [7, 0, 0, 9]


def test_a_query_of_the_wrong_type_for_a_map_is_refused():
    data = pa.table({"tags": pa.array(MAPS, pa.map_(pa.string(), pa.float64()))})
    with pytest.raises(rf.DataError, match="/x: the map's keys are string"):
        rf.Model.xs(x=rf.Number(query=("tags", 3))).encode(data)


@pytest.mark.parametrize("time", [timedelta(1), date(2024, 3, 9)])
@pytest.mark.parametrize("number", [2, 2.5, Decimal(2)])
@pytest.mark.parametrize("nest", [lambda value: value, lambda value: [None, {"k": value}]], ids=["flat", "nested"])
def test_a_number_among_times_is_refused_and_a_missing_value_is_not(time, number, nest):
    with pytest.raises(rf.DataError, match="Column 'x': row 1"):
        open_table([{"x": nest(time)}, {"x": nest(number)}]).read()
    table = open_table([{"x": nest(each)} for each in (time, None, float("nan"), pd.NA, pd.NaT)]).read()
    assert table["x"].to_pylist() == [nest(time)] + [nest(None)] * 4
