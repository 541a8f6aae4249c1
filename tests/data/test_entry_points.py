"""Every form of data gives every entry point the same result, or the same refusal."""

import gzip
import json
from datetime import date, datetime, timedelta
from types import SimpleNamespace

import duckdb
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import relflow as rf
import relflow_embed
import relflow_tools as tools

QUICK = {"max_epochs": 1, "enable_progress_bar": False}
ROWS = [
    {"shop": f"00{n % 3}", "x": n * 7 % 11 + 0.5 if n else None, "day": date(2024, 1, 1 + n % 4), "y": n * n % 7 < 2}
    for n in range(24)
]
TABLE = pa.Table.from_pylist(ROWS)


def arrow(writer):
    def write(path):
        with writer(path, TABLE.schema) as sink:
            sink.write_table(TABLE, 5)

    return write


def folder(path, log=None):
    path.mkdir()
    pq.write_table(TABLE[:7], path / "0.parquet")
    pq.write_table(TABLE[7:], path / "1.parquet", row_group_size=5)
    if log:
        (path / log).mkdir()


def workbook(path):
    book = openpyxl.Workbook()
    for row in (TABLE.column_names, *(list(row.values()) for row in ROWS)):
        book.active.append(row)
    book.save(path)


LINES = "\n".join(json.dumps(row, default=str) for row in ROWS)
FILES = {
    "a.parquet": lambda path: pq.write_table(TABLE, path),
    "folder": folder,
    "a.arrow": arrow(pa.ipc.new_file),
    "a.arrows": arrow(pa.ipc.new_stream),
    "a.csv": lambda path: pyarrow.csv.write_csv(TABLE, path),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "a.xlsx": workbook,
    "absent.parquet": lambda path: None,
    "a.doc": lambda path: path.write_text("x,y"),
    "cut.parquet": lambda path: path.write_text("x,y"),
    "delta": lambda path: folder(path, "_delta_log"),
}
IN_MEMORY = {
    "reader": lambda: TABLE.to_reader(5),
    "filtered dataset": lambda: ds.dataset(TABLE).filter(ds.field("shop") != ""),
    "pandas": TABLE.to_pandas,
    "polars": lambda: pl.from_arrow(TABLE),
    "duckdb": lambda: duckdb.from_arrow(TABLE),
    "dicts": lambda: [{name: value for name, value in row.items() if value is not None} for row in ROWS],
    "mixed dicts": lambda: [ROWS[0], ROWS[1] | {"day": datetime(2024, 1, 1, 18)}, *ROWS[2:]],
}
REFUSALS = {
    "absent.parquet": "does not exist",
    "a.doc": "no suffix that relflow reads",
    "cut.parquet": "cannot be read",
    "delta": "Delta Lake",
    "mixed dicts": "Column 'day': row 1",
}


def declared():
    return rf.Model.xs(d_model=8, shop=rf.Category, x=rf.Number, day=rf.DateParts, y=rf.Boolean(mask=True))


def predicted(model, data, out):
    tools.predict(model, data, out / "out.parquet", retain=["shop"])
    return pq.read_table(out / "out.parquet").to_pylist()


def nested(data, out):
    spec = {"tables": {"sales": {}}, "records": {"table": "sales", "fields": ["shop", "x", "day"]}}
    tools.nest(spec, out / "records.parquet", tables={"sales": data})
    return pq.read_table(out / "records.parquet").to_pylist()


def paired(data, out):
    relflow_embed.make_pairs(data, out / "pairs", column="shop", group="day", min_count=1)
    return [pq.read_table(file).to_pylist() for file in sorted((out / "pairs").rglob("*.parquet"))]


ENTRY_POINTS = {
    "Model.fit": lambda data, given: declared().fit(data, **QUICK).predict(TABLE).to_pylist(),
    "Model.evaluate": lambda data, given: given.model.evaluate(data),
    "Model.predict": lambda data, given: given.model.predict(data).to_pylist(),
    "fit": lambda data, given: tools.fit(data, given.out / "m", target="y", **QUICK).predict(TABLE).to_pylist(),
    "infer": lambda data, given: tools.infer(data, "y").reasons,
    "evaluate": lambda data, given: tools.evaluate(given.model, data, by="shop"),
    "predict": lambda data, given: predicted(given.saved, data, given.out),
    "predict exported": lambda data, given: predicted(given.exported, data, given.out),
    "read_table": lambda data, given: tools.read_table(data).to_pylist(),
    "nest": lambda data, given: nested(data, given.out),
    "embed": lambda data, given: paired(data, given.out),
}
#: Embed takes a file of any other suffix for text.
PAIRS = [
    (entry, form) for entry in ENTRY_POINTS for form in (*FILES, *IN_MEMORY) if (entry, form) != ("embed", "a.doc")
]


@pytest.fixture(scope="module")
def enter(tmp_path_factory):
    home, model = tmp_path_factory.mktemp("data"), declared().fit(TABLE, **QUICK)
    for name, write in FILES.items():
        write(home / name)
    model.save(home / "m.relflow")
    (home / "m.onnx").write_bytes(model.to_onnx())
    expected = {}

    def run(entry, data):
        out = tmp_path_factory.mktemp("out")
        given = SimpleNamespace(model=model, saved=home / "m.relflow", exported=home / "m.onnx", out=out)
        return ENTRY_POINTS[entry](data, given)

    def enter(entry, form):
        found = run(entry, home / form if form in FILES else IN_MEMORY[form]())
        if entry not in expected:
            expected[entry] = run(entry, TABLE)
        return found, expected[entry]

    return enter


@pytest.mark.filterwarnings("ignore::relflow.RelflowWarning")
@pytest.mark.parametrize(("entry", "form"), PAIRS)
def test_every_form_of_data_gives_the_result_that_a_table_gives_or_the_one_refusal(enter, entry, form):
    if form in REFUSALS:
        with pytest.raises(rf.DataError, match=REFUSALS[form]):
            enter(entry, form)
    else:
        found, expected = enter(entry, form)
        assert found
        assert found == expected


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """A folder with three splits and two targets."""
    out = tmp_path_factory.mktemp("nest") / "records"
    times = [datetime(2024, 1, 1) + timedelta(hours=n * 37) for n in range(200)]
    sales = pa.table(
        {"who": [n * n % 23 for n in range(200)], "at": times, "amount": [n % 9 + 0.5 for n in range(200)]}
    )
    spec = {
        "tables": {"sales": {"time": "at"}},
        "cutoffs": {"from": "2024-02-01", "to": "2024-10-01", "every": "1 month"},
        "records": {"group": "who", "lists": {"sales": {"last": 3, "fields": ["amount"]}}},
        "targets": {
            "buys": {"window": "9 days", "value": "count(*) > 0"},
            "spend": {"window": "20 days", "value": "sum(amount)", "default": 0},
        },
        "splits": {"validate": "2024-09-01", "test": "2024-10-01"},
    }
    tools.nest(spec, out, tables={"sales": sales})
    return out


def buying(**more):
    return rf.Model.xs(d_model=8, sales=rf.Branch(length=3, amount=rf.Number), buys=rf.Boolean(mask=True), **more)


@pytest.mark.filterwarnings("ignore::relflow.RelflowWarning")
def test_a_model_reads_each_split_of_a_folder_for_its_purpose(records, tmp_path):
    rows = {name: pq.read_table(records / f"{name}.parquet") for name in ("train", "validate", "test")}
    model = buying().fit(records, **QUICK)
    assert [model.history[0][name]["/buys"]["count"] for name in ("train", "validate")] == [
        len(rows["train"]),
        len(rows["validate"]),
    ]
    assert model.evaluate(records) == model.evaluate(rows["test"])
    by_command = tools.fit(records, tmp_path / "m", schema=buying().schema, **QUICK)
    assert model.predict(records) == by_command.predict(rows["test"])
    assert model.provenance["roles"]["spec"]["targets"].keys() == {"buys", "spend"}


def saved_by_pandas(path):
    pd.read_parquet(path).to_parquet(copy := path.parents[1] / "copy.parquet")
    return copy


@pytest.mark.parametrize("form", [str, pq.read_table, pd.read_parquet, ds.dataset, saved_by_pandas])
def test_roles_travel_with_the_records(records, form):
    data = form(records / "train.parquet")
    assert "another target" in tools.infer(data, "buys").left_out["/spend"]
    with pytest.raises(rf.SchemaError, match="/spend is an input"):
        buying(spend=rf.Number).fit(data, **QUICK)
    with pytest.raises(rf.DataError, match="also training rows"):
        buying().fit(data, pq.read_table(records / "train.parquet")[:2], **QUICK)
    train, held = buying().split(data)
    assert max(train["cutoff"].to_pylist()) < min(held["cutoff"].to_pylist())
