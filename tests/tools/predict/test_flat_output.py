"""`predict` to a CSV file or a database gives the answers, and the rest on request."""

import csv
import json
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import relflow as rf
import relflow_tools as tools
from relflow.cli.main import build
from tests.postgresql import PASSWORD

ROWS = pa.Table.from_pylist([{"id": n, "x": n % 5, "size": n / 2, "guess": n % 2 == 0} for n in range(20)])


@pytest.fixture(scope="module")
def model():
    size = rf.Number(mask=rf.Mask(query="guess", reconstruct=True))
    return rf.Model.xs(x=rf.Number(mask=True), size=size, id=rf.Number).fit(ROWS, None, max_epochs=1)


def header(path):
    return next(csv.reader(path.read_text().splitlines()))


def test_inferred_stays_only_where_it_can_be_false(model, tmp_path):
    out, short = tmp_path / "p.csv", ["x.value", "size.value", "size.inferred"]
    tools.predict(model, ROWS, out, details=True)
    assert header(out) == model.predict(ROWS).flatten().flatten().column_names
    tools.predict(model, ROWS, out)
    assert header(out) == short
    tools.export(model, tmp_path / "m.onnx")
    tools.predict(tmp_path / "m.onnx", ROWS, out, retain=["id"])
    assert header(out) == ["id", *short]


@pytest.mark.parametrize("columns", ["id,price.value", "id,x,x.1", "x.value,checked"])
def test_a_users_file_with_dotted_names_stays(model, tmp_path, columns):
    (tmp_path / "mine.csv").write_text(columns + "\n")
    with pytest.raises(rf.SchemaError, match="so it stays"):
        tools.predict(model, ROWS, tmp_path / "mine.csv")


def test_the_command_writes_a_table_and_shows_no_password(model, tmp_path, server, monkeypatch):
    def run(*arguments, code=0):
        done = CliRunner().invoke(build(), ["predict", "m", "d.parquet", "--retain", "id", "--out", *arguments])
        assert done.exit_code == code, done.output
        assert PASSWORD not in done.output
        return done

    monkeypatch.chdir(tmp_path)
    model.save("m")
    pq.write_table(ROWS, "d.parquet")
    expected = model.predict(ROWS).flatten()["x.value"].to_pylist()
    url = f"postgresql://relflow:{PASSWORD}@/postgres?host={server.folder}"
    assert "--table is needed" in run(url, code=2).output
    assert json.loads(run(url, "--table", "scores", "--json").stdout)["rows"] == 20
    assert "--if-exists replace" in run(server.dsn, "--table", "scores", code=2).output
    run(server.dsn, "--table", "scores", "--if-exists", "replace")
    assert [row["x.value"] for row in server.query("SELECT * FROM scores ORDER BY id")] == pytest.approx(expected)
    assert "would overwrite" in run("d.parquet", "--table", "scores", code=2).output
    run("sqlite:///new.db", "--table", "scores")
    with closing(sqlite3.connect("new.db")) as connection:
        assert [value for (value,) in connection.execute('SELECT "x.value" FROM scores')] == pytest.approx(expected)
