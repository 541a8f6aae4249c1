"""Files in an object store, against moto's S3 server. Google's and Azure's clients are never started."""

import contextlib
import gzip
import io
import json
import multiprocessing
import pickle
import re
import runpy
import shlex
import signal
import socket
import sqlite3
import subprocess
import sys
import traceback
import zipfile
from pathlib import Path

import deltalake
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import relflow as rf
import relflow_embed
import relflow_tools as tools
from relflow.cli.main import build
from relflow_data import locations, open_table, read_table
from tests.s3 import SECRET

ROOT = Path(__file__).parents[2]
TABLE = pa.table({"id": range(40), "x": np.linspace(0, 1, 40), "y": [False, True] * 20})
QUICK = {"max_steps": 2, "trees": False, "accelerator": "cpu"}
SPEC = {"tables": {"rows": {"key": "id"}}, "records": {"table": "rows", "fields": ["x"]}, "targets": {"y": "y"}}
SPLITS = SPEC | {"splits": {"validate": 0.2, "test": 0.2}}


@pytest.fixture
def bucket(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield store.bucket()
    store.mend()


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(d_model=8, x=rf.Number, y=rf.Boolean(mask=True))
    model.fit(TABLE, **QUICK)
    return model


def parquet(table, **options):
    pq.write_table(table, content := io.BytesIO(), **options)
    return content.getvalue()


def contents(store, bucket):
    return {key: store.get(f"{bucket}/{key}") for key in store.keys(bucket) if "/." not in f"/{key}"}


def run(command):
    done = CliRunner().invoke(build(), shlex.split(command), catch_exceptions=False)
    assert not done.exit_code, done.output
    return done.stdout


def test_tutorial_gives_the_same_from_a_bucket_as_from_a_folder(store, bucket):
    (folder := Path("shop").absolute()).mkdir()
    with contextlib.chdir(folder):
        runpy.run_path(ROOT / "examples/shop.py")["main"](80)
    for file in folder.iterdir():
        store.put(f"{bucket}/shop/{file.name}", file.read_bytes())
    tutorial = (ROOT / "docs/tools/tutorial.md").read_text().replace("--epochs 5", "--epochs 1")
    commands = re.findall(r"(?m)^relflow ((?!serve).*)", tutorial)

    def printed(home):
        files = r"(?<= )(\.|records\S*|\w+\.[a-z]+)(?= |$)"
        return [run(re.sub(files, rf"{home}/\1", each)).replace(home, "") for each in commands]

    assert printed(f"{bucket}/shop") == printed(str(folder))
    here = {f"shop/{file.relative_to(folder)}": file.read_bytes() for file in folder.rglob("*.*")}
    there = contents(store, bucket)
    assert there.keys() == here.keys() >= {"shop/scores.csv", "shop/records/test.parquet", "shop/report.html"}
    # A model and its report say how long the fit took.
    assert {key for key in here if here[key] != there[key]} <= {"shop/shop.relflow", "shop/report.html"}
    assert [each.name for each in Path().iterdir()] == ["shop"]

    saved = there["shop/shop.relflow"]
    assert not re.search(f"{SECRET}|{bucket}", zipfile.ZipFile(io.BytesIO(saved)).read("model.json").decode())
    store.requests()
    rf.Model(tools.load_schema(f"{bucket}/shop/schema.yaml")).fit(f"{bucket}/shop/records", **QUICK)
    assert len(store.requests()) < 50


def test_the_nightly_job_leads_from_a_bucket_to_a_table(store, bucket, monkeypatch):
    runpy.run_path(ROOT / "examples/shop.py")["main"](60)
    for name in ("customers.csv", "orders.csv"):
        store.put(f"{bucket}/{name}", Path(name).read_bytes())
    monkeypatch.setenv("WAREHOUSE", "warehouse.sqlite")
    guide = (ROOT / "docs/production.md").read_text().replace("s3://shop", bucket)
    *commands, monitor = re.findall(r"(?m)^relflow (.*)", guide)
    for command in commands:
        run(command + " --epochs 1" * command.startswith("fit"))
    assert CliRunner().invoke(build(), shlex.split(monitor)).exit_code == 7
    with contextlib.closing(sqlite3.connect("warehouse.sqlite")) as database:
        best = database.execute(re.search(r"```sql\n(.*)\n", guide)[1]).fetchall()
    expected = rf.Model.load(f"{bucket}/shop.relflow").predict("today.parquet", warn=False).flatten()
    chances = sorted(expected["buys_again.probability"].to_pylist(), reverse=True)[:10]
    assert [chance for _, chance, _ in best] == pytest.approx(chances, abs=1e-4)
    assert all(reason.startswith(("/orders", "/country")) for *_, reason in best)


def test_25_megabytes_take_under_50_requests_and_unwanted_columns_stay(store, bucket, model):
    """Between the wanted bytes of many small row groups, the others come too. Those of a few large ones stay."""
    # A fit reads its own columns, and then the others to look for an id. `predict` reads its first 1,000 rows again.
    most_bytes = {"fit": (51e6, 26e6), "predict": (38e6, 13e6), "nest": (26e6, 1e5)}
    random = np.random.default_rng(0)
    rows = {"id": np.arange(2000), "x": random.random(2000), "y": random.random(2000) < 0.5}
    table = pa.table(rows | {name: [random.bytes(6250) for _ in range(2000)] for name in ("blob", "other")})
    for name, size in {"many": 10, "few": 500}.items():
        store.put(url := f"{bucket}/{name}.parquet", content := parquet(table, row_group_size=size))
        assert len(content) > 25e6
        for job, call in {
            "fit": lambda: tools.fit(url, "m", schema=model.schema, **QUICK),
            "predict": lambda: tools.predict(model, url, f"{name}.parquet", retain=["blob"]),  # noqa: B023
            "nest": lambda: tools.nest(SPEC, "records.parquet", tables={"rows": url}),
        }.items():
            store.requests()
            call()
            sizes = [size for _, size in store.requests()]
            assert len(sizes) < 50, job
            assert sum(sizes) < most_bytes[job][name == "few"], job
        assert pq.read_table(f"{name}.parquet")["blob"].equals(table["blob"])
        assert pq.read_table("records.parquet")["x"].equals(table["x"])


def test_every_kind_of_file_reads_as_it_does_on_disk(store, bucket, monkeypatch):
    monkeypatch.setattr("relflow_data.stored_files.REQUEST_BYTES", 500)
    monkeypatch.setattr(locations, "REQUEST_BYTES", 2000)
    pq.write_to_dataset(TABLE.append_column("shop", [["a b", "007"] * 20]), "parts", ["shop"], row_group_size=3)
    Path("parts/_SUCCESS").touch()
    pyarrow.feather.write_feather(TABLE, "a.arrow")
    with pa.ipc.new_stream("a.arrows", TABLE.schema) as writer:
        writer.write_table(TABLE)
    Path("a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, TABLE.to_pylist())).encode()))
    book = openpyxl.Workbook()
    for row in (["id"], [1], [2]):
        book.active.append(row)
    book.save("a.xlsx")
    for file in filter(Path.is_file, Path().rglob("*")):
        store.put(f"{bucket}/{file}".replace("%", "%25"), file.read_bytes())
    for name in Path().iterdir():
        assert read_table(f"{bucket}/{name}").equals(read_table(name)), name
    there, numbers = open_table(Path(f"{bucket}/parts/"), {"x"}), np.array([39, 0, 17, 17])
    assert there.take(numbers).equals(open_table("parts", {"x"}).take(numbers))
    assert pa.concat_tables(pickle.loads(pickle.dumps(there.scan))).equals(there.read())
    assert there.dataset().to_table().equals(read_table("parts"))


def test_forked_worker_reads_through_a_client_of_its_own(store, bucket):
    store.put(f"{bucket}/a.parquet", parquet(TABLE))
    source, url = open_table(f"{bucket}/a.parquet"), locations.location(bucket)
    parents = source.scan and url.filesystem
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(url.filesystem is parents or not source.read().equals(TABLE))
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def test_model_is_saved_loaded_and_writes_predictions(store, bucket, model):
    model.save(f"{bucket}/m")
    assert rf.read_header(f"{bucket}/m").targets == ("/y",)
    store.put(data := f"{bucket}/a.parquet", parquet(TABLE))
    rf.Model.load(f"{bucket}/m").write_predictions(data, f"{bucket}/p.parquet")
    assert pq.read_table(io.BytesIO(store.get(f"{bucket}/p.parquet"))).equals(model.predict(TABLE))
    run(f"export {bucket}/m --out {bucket}/m.onnx")
    run(f"predict {bucket}/m.onnx {data} --out {bucket}/p.parquet")
    found = read_table(f"{bucket}/p.parquet").flatten()["y.probability"]
    assert np.allclose(found, model.predict(TABLE).flatten()["y.probability"], atol=1e-4)
    with pytest.raises(rf.DataError, match="would be lost"):
        model.write_predictions(data, data)
    with pytest.raises(rf.SchemaError, match="checkpoint must be on this machine"):
        model.fit(TABLE, checkpoint=bucket)


def test_spec_has_paths_from_its_own_folder_and_its_model_contacts_nothing(store, bucket):
    store.put(f"{bucket}/raw/a.parquet", parquet(TABLE))
    with contextlib.closing(sqlite3.connect("a.db")) as database:
        TABLE.to_pandas().to_sql("rows", database)
    store.put(f"{bucket}/specs/a.db", Path("a.db").read_bytes())
    tables = {"file": "../raw/a.parquet"}, {"database": "a.db", "table": "rows"}, {"file": f"{bucket}/raw/a.parquet"}
    for table in tables:
        store.put(f"{bucket}/specs/s.yaml", json.dumps(SPEC | {"tables": {"rows": table | {"key": "id"}}}).encode())
        tools.nest(f"{bucket}/specs/s.yaml", "records.parquet")
        assert pq.read_table("records.parquet")["x"].equals(TABLE["x"])
    tools.fit("records.parquet", "m", **QUICK)
    store.requests()
    assert rf.Model.load("m").provenance["roles"]["spec"]["tables"]["rows"]["file"] == "a.parquet"
    assert not store.requests()


def test_output_replaces_only_an_earlier_one_of_its_kind(store, bucket, model):
    store.put(data := f"{bucket}/mine/test.parquet", parquet(TABLE))
    before = contents(store, bucket)
    for call in (
        lambda: tools.predict(model, TABLE, data),
        lambda: tools.predict(model, f"{bucket}/mine", f"{bucket}/mine/p.parquet"),
        lambda: tools.fit(TABLE, data, target="y"),
        lambda: tools.nest(SPLITS, f"{bucket}/mine", tables={"rows": TABLE}),
        lambda: tools.nest(SPEC | {"splits": {"validate": 0.2}}, f"{bucket}/mine", tables={"rows": TABLE}),
    ):
        with pytest.raises(rf.SchemaError, match=r"so it stays|join the input"):
            call()
    assert contents(store, bucket) == before
    for rows, spec in ((40, SPLITS), (30, SPEC | {"splits": {"validate": 0.2}})):
        tools.predict(model, TABLE[:rows], f"{bucket}/p.csv")
        tools.nest(spec, f"{bucket}/records", tables={"rows": TABLE[:rows]})
    assert store.keys(bucket) == ["mine/test.parquet", "p.csv", "records/train.parquet", "records/validate.parquet"]
    assert len(read_table(f"{bucket}/p.csv")) == len(read_table(f"{bucket}/records")) == 30


WRITE = """
import sys
from relflow_data.locations import location
from relflow_data.uploads import together, whole
folder, names = location(sys.argv[1]), sys.argv[2:]
def write():
    for name in names:
        with whole(folder / name) as file:
            file.write_bytes(bytes(11 * 2**20 if name == "big" else 9))
together(folder, names, ())(write)() if names[1:] else write()
"""


def killed_at(store, words, *arguments):
    store.fail("stall", *words)
    with subprocess.Popen([sys.executable, "-c", WRITE, *arguments]) as process:
        store.wait_for_fault(process)
        process.send_signal(signal.SIGKILL)
    store.mend()


def test_killed_write_leaves_the_earlier_contents_whole(store, bucket):
    store.put(f"{bucket}/big", b"earlier")
    tools.nest(SPLITS, folder := f"{bucket}/records", tables={"rows": TABLE})
    before, splits = contents(store, bucket), ["train.parquet", "validate.parquet", "test.parquet"]
    killed_at(store, ["PUT", "partNumber=2"], bucket, "big")
    killed_at(store, ["PUT", "test.parquet"], folder, *splits)
    assert contents(store, bucket) == before
    assert len(read_table(folder)) == 40

    killed_at(store, ["PUT", "/test.parquet"], folder, *splits)
    with pytest.raises(rf.DataError, match="cut short"):
        tools.fit(folder, "m")
    for name in splits:
        store.put(f"{folder}/{name}", before[f"records/{name}"])
    tools.nest(SPLITS, folder, tables={"rows": TABLE})
    assert store.keys(bucket) == list(before)


def test_refused_upload_leaves_the_earlier_contents_and_the_fit_resumes(store, bucket, model):
    model.save(out := f"{bucket}/m")
    before = store.get(out)
    store.fail("refuse", "PUT", "partNumber=2")
    assert subprocess.run([sys.executable, "-c", WRITE, bucket, "big"], capture_output=True, check=False).returncode
    assert store.keys(bucket) == ["m"]
    store.fail("refuse", "PUT")
    with pytest.raises(rf.DataError, match=f"{out} cannot be written .* refused"):
        tools.fit(TABLE, out, target="y", **QUICK)
    store.mend()
    assert store.get(out) == before
    tools.fit(TABLE, out, target="y", resume=True, **QUICK)
    assert store.get(out) != before
    assert not list(Path().iterdir())


def failure(call, *arguments):
    with pytest.raises(rf.RelflowError) as caught:
        call(*arguments)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_failure_names_the_object_and_the_remedy(store, bucket, model, monkeypatch):
    store.put(url := f"{bucket}/a.parquet", parquet(TABLE))
    assert failure(read_table, f"{bucket}/b.csv").startswith(f"{bucket}/b.csv does not exist")
    assert failure(read_table, "s3://absent/a.csv").startswith("s3://absent/a.csv does not exist")
    assert failure(rf.Model.load, f"{bucket}/m").startswith(f"{bucket}/m is not a file")
    assert "s3://absent does not exist" in failure(tools.fit, TABLE, "s3://absent/m")
    assert "Check that the bucket" in failure(model.save, "s3://absent/m")
    source = open_table(url)
    assert len(source) == 40
    store.fail("cut", "GET")
    assert "Check the connection" in failure(source.read)
    store.fail("refuse")
    assert re.match(f"{url} cannot be read .* refused.* AWS_ACCESS_KEY_ID", failure(read_table, url))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert re.match(f"{url} cannot be read .* Check the connection", failure(read_table, url))


@pytest.mark.parametrize(
    "url",
    [
        f"s3://me:{SECRET}@bucket/a.csv",
        "s3://bucket/a.csv?secret_key=hunter2",
        "abfs://data@shop.dfs.core.windows.net/a.csv?sv=1&sig=hunter2",
        "https://127.0.0.1/a.csv?X-Amz-Signature=hunter2",
    ],
)
def test_url_with_a_secret_is_refused_unseen(bucket, monkeypatch, url):
    monkeypatch.delattr("relflow_data.stores.filesystem")
    failure(read_table, url)
    failure(rf.Model.load, url)
    failure(tools.draft, url)
    failure(tools.nest, SPEC | {"tables": {"rows": url}}, "records.parquet")
    for command in (["infer", url], ["inspect", "m", url], ["nest", "s.yaml", "--out", url]):
        done = CliRunner().invoke(build(), command, catch_exceptions=False)
        assert done.exit_code
        assert "hunter2" not in done.output


def test_pairs_are_counted_from_a_bucket_into_a_folder(store, bucket):
    rows = pa.table({"basket": [0, 0, 1, 1, 1], "item": list("ababc")})
    sources = {"a.parquet": (parquet(rows), {"column": "item", "group": "basket"}), "a.txt": (b"a b c\nb c a\n", {})}
    for name, (content, options) in sources.items():
        Path(name).write_bytes(content)
        store.put(f"{bucket}/{name}", content)
        for source, out in ((name, "here"), (f"{bucket}/{name}", "there")):
            relflow_embed.make_pairs(source, out, min_count=1, subsample=None, **options)
        assert len(read_table("here/pairs.parquet"))
        assert read_table("there/pairs.parquet").equals(read_table("here/pairs.parquet"))
    assert "must be on this machine" in failure(relflow_embed.make_pairs, "a.txt", bucket)


def test_delta_table_gives_its_current_rows(store, bucket):
    rows = TABLE.append_column("shop", [["a b:c", "007", None, "007"] * 10])
    deltalake.write_deltalake("t", TABLE[:5].append_column("shop", [["old"] * 5]), partition_by="shop")
    deltalake.write_deltalake("t", rows, mode="overwrite")
    deltalake.DeltaTable("t").delete("id < 3")
    added = rows[:1].append_column("new", [[1]])
    deltalake.write_deltalake("t", added, mode="append", schema_mode="merge")
    expected = pa.concat_tables([added, rows[3:]], promote_options="default")
    for file in filter(Path.is_file, Path("t").rglob("*")):
        store.put(f"{bucket}/{file}".replace("%", "%25"), file.read_bytes())
    for table in ("t", f"{bucket}/t"):
        assert read_table(table).sort_by("id").to_pylist() == expected.to_pylist()
        tools.nest(SPEC, "records.parquet", tables={"rows": table})
        assert sorted(pq.read_table("records.parquet")["id"].to_pylist()) == expected["id"].to_pylist()
    for part in (bucket, f"{bucket}/t/shop=old"):
        assert f"{bucket}/t holds a table in the Delta Lake" in failure(read_table, part)
