"""No command replaces a file that it did not write, and none shows a password."""

import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import relflow as rf
import relflow_tools as tools
from relflow.cli.main import build
from relflow_data import output_kinds
from relflow_data.outputs import is_replaceable
from relflow_tools.fit import run as fitting
from relflow_tools.report.html import render
from tests.tools.cli.test_commands import run

ROWS = pa.table({"id": range(60), "x": [n % 7 for n in range(60)], "y": [n % 7 > 3 for n in range(60)]})
URL = "postgresql://me:hunter2@db.invalid/shop"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    pyarrow.csv.write_csv(ROWS, folder / "rows.csv")
    (folder / "spec.yaml").write_text("tables: {t: {file: rows.csv, key: id}}\nrecords: {fields: [x]}")
    tools.fit(folder / "rows.csv", folder / "m", target="y", max_epochs=1)
    return folder


@pytest.fixture(autouse=True)
def _among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("nest spec.yaml", "out.parquet"),
        ("infer rows.csv --target y", "out.yaml"),
        ("fit rows.csv --target y --epochs 1", "out.relflow"),
        ("predict m rows.csv", "out.parquet"),
        ("predict m rows.csv", "out.csv"),
        ("predict m rows.csv", "out.jsonl"),
        ("monitor m rows.csv", "out.json"),
        ("monitor m rows.csv", "out.html"),
        ("export m", "out.onnx"),
    ],
)
def test_command_replaces_its_own_output_and_not_the_users_file(tmp_path, command, name):
    out = tmp_path / name
    if out.suffix == ".parquet":
        pq.write_table(ROWS, out)
    else:
        out.write_text('{"id": 1}\n' if "json" in name else "id,y\n1,true\n")
    mine = out.read_bytes()
    assert "so it stays" in run(*command.split(), "--out", out, code=2).output
    assert out.read_bytes() == mine
    out.write_bytes(b"")
    run(*command.split(), "--out", out)
    first = out.stat().st_ino
    run(*command.split(), *["--retain", "id"] * command.startswith("predict"), "--out", out)
    assert out.stat().st_ino != first


def test_report_stays_off_a_users_page(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><title>Can I trust this model?</title>")
    assert "so it stays" in run("report", "m", "rows.csv", "--out", tmp_path / "index.html", code=2).output


@pytest.mark.parametrize(("package", "kind"), [("report", output_kinds.REPORT), ("backtest", output_kinds.BACKTEST)])
def test_page_is_known_by_its_own_beginning(tmp_path, package, kind):
    template = (Path(tools.__file__).parent / package / "page.html").read_text()
    title = template.partition("{% block title %}")[2].partition("{%")[0]
    (tmp_path / "page").write_text(render("base.html", "relflow_tools.report").replace("<title>", f"<title>{title}"))
    assert is_replaceable(tmp_path / "page", kind)
    assert not is_replaceable(tmp_path / "page", output_kinds.MONITORING)


def test_output_that_the_user_changed_stays(tmp_path):
    schema, scores, records = (tmp_path / name for name in ("schema.yaml", "scores.csv", "records.parquet"))
    commands = {schema: "infer rows.csv --target y", scores: "predict m rows.csv", records: "nest spec.yaml"}
    for out, command in commands.items():
        run(*command.split(), "--out", out)
    schema.write_text(schema.read_text() + "d_model: 8\n")
    pyarrow.csv.write_csv(pyarrow.csv.read_csv(scores).append_column("checked", ROWS["y"]), scores)
    pq.write_table(pq.read_table(records).append_column("checked", ROWS["y"]), records)
    for out, command in commands.items():
        run(*command.split(), "--out", out, code=2)


def test_predictions_that_a_step_renamed_are_replaced_by_their_like(tmp_path):
    def renamed(table):
        return pa.table({"score": table["y"].combine_chunks().field("probability")})

    for _ in range(2):
        assert tools.predict("m", "rows.csv", tmp_path / "scores.csv", postprocess=[renamed]) == len(ROWS)


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet", "scores.jsonl"])
def test_predictions_that_a_step_added_to_are_replaced_while_it_adds_the_same(tmp_path, name):
    def flagged(table):
        return table.append_column("flag", pa.repeat(True, len(table)))

    for options in ({}, {"retain": ["id"]}, {"threshold": 0.5}):
        assert tools.predict("m", "rows.csv", tmp_path / name, postprocess=[flagged], **options) == len(ROWS)
    with pytest.raises(rf.SchemaError, match="so it stays"):
        tools.predict("m", "rows.csv", tmp_path / name)


def test_fit_leaves_the_users_files_beside_its_model(tmp_path):
    for name in ("m.relflow", "m.interrupted.relflow", "new.checkpoint"):
        (tmp_path / name).write_text("mine")
    fitting._save_interrupted(rf.Model.load("m"), tmp_path / "m.relflow")
    assert rf.read_header(tmp_path / "m.interrupted-1.relflow")
    assert (tmp_path / "m.interrupted.relflow").read_text() == "mine"
    with pytest.raises(rf.SchemaError, match=r"new\.checkpoint is a file"):
        tools.fit("rows.csv", tmp_path / "new", target="y")


@pytest.mark.parametrize(
    "command",
    [
        "infer URL --target y",
        "nest URL --out r.parquet",
        "nest spec.yaml --out URL",
        "nest spec.yaml --out r.parquet --at URL",
        "fit rows.csv --schema URL",
        "fit rows.csv --epochs URL",
        "fit rows.csv URL",
        "predict URL rows.csv --out p.csv",
        "predict m rows.csv --out p.csv --preprocess URL",
        "inspect URL",
        "URL",
    ],
)
def test_command_shows_no_password(command):
    done = CliRunner().invoke(build(), command.replace("URL", URL).split(), catch_exceptions=False)
    assert done.exit_code
    assert "hunter2" not in done.output


@pytest.mark.parametrize(
    "call",
    [
        tools.read_table,
        tools.load_schema,
        tools.inspect,
        rf.Model.load_from_checkpoint,
        lambda url: tools.nest(url, "r.parquet"),
        lambda url: tools.fit(url, "new", target="y"),
        lambda url: tools.evaluate("m", url),
        lambda url: rf.Model.load("m").predict(url),
        lambda url: rf.Model.load("m").save(url),
    ],
)
def test_traceback_shows_no_password(call):
    with pytest.raises(rf.RelflowError) as caught:
        call(URL)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("mysql:/me:a@b/c@db/shop is a URL", "mysql:/me:***@db/shop is a URL"),
        ("'postgresql://me:two words@db' is", "'postgresql://me:***@db' is"),
        ("me:secret@db/shop is absent", "me:***@db/shop is absent"),
        ("host=db password='a b' is absent", "host=db password=*** is absent"),
        ("postgresql://me@db:5433/shop, row 3: 'ada@example.com'", None),
        ("http://db:6333 refused 'ada@example.com'", None),
    ],
)
def test_message_loses_its_password_and_nothing_else(message, shown):
    assert str(rf.DataError(message)) == (shown or message)
