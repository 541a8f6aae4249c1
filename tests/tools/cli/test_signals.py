"""A command that is stopped, or whose disk is full, says little and leaves nothing behind. Real processes."""

import os
import resource
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

import relflow as rf
from relflow_embed.corpus.pairs import make_pairs
from relflow_tools.cli.options import command

STEPS = """
import os, signal, time
from pathlib import Path

def waiting(table):
    Path("../waiting").touch()
    time.sleep(60)

def stopping(table, strata):
    if strata == "validate" and Path("m.checkpoint/last.ckpt").exists() and not Path("../sent").exists():
        Path("../sent").touch()
        os.kill(os.getpid(), signal.SIGTERM)
    return table
"""


@pytest.fixture
def work(tmp_path):
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "steps.py").write_text(STEPS)
    return tmp_path / "work"


@contextmanager
def running(work, line, ctrl_c="default_int_handler", largest=resource.RLIM_INFINITY):
    program = (
        f"import resource, signal; signal.signal(signal.SIGINT, signal.{ctrl_c}); "
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({largest}, {largest})); from relflow.cli.main import main; main()"
    )
    environment = os.environ | {"TMPDIR": str(work.parent / "temporary"), "PYTHONPATH": str(work.parent)}
    arguments = [sys.executable, "-B", "-c", program, *line.split()]
    with subprocess.Popen(arguments, cwd=work, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ended(process, work, code, files):
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (code, False), said
    assert names(work) == sorted(files)
    # Torch makes a folder for its cache as it loads.
    assert [each for each in names(work.parent / "temporary") if not each.startswith("torchinductor")] == []
    return said


def spec(work, table):
    (work / "spec.yaml").write_text(f"tables:\n  t: {{{table}, key: id}}\nrecords: {{table: t, fields: [x]}}\n")


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_nest_stops_inside_a_query(work, sent, code):
    duckdb.connect(work / "t.db").close()
    endless = "SELECT 1 id, max(hash(a, b)) x FROM range(10000000) s(a), range(10000000) t(b)"
    spec(work, f"database: t.db, query: '{endless}'")
    with running(work, "nest spec.yaml --out records.parquet") as process:
        until(lambda: len(names(work.parent / "temporary")) > 1, process)
        time.sleep(0.5)
        process.send_signal(sent)
        assert ended(process, work, code, ["spec.yaml", "t.db"]) == ""


def test_nest_cancels_the_query_that_it_waits_for(work, server):
    def sleeping():
        return server.query("SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'")

    spec(work, f"database: '{server.dsn}', query: 'SELECT 1 id, 2 x FROM pg_sleep(300)'")
    with running(work, "nest spec.yaml --out records.parquet") as process:
        until(sleeping, process)
        process.terminate()
        assert ended(process, work, 143, ["spec.yaml"]) == ""
    assert not sleeping()


def test_full_disk_is_named_and_the_earlier_file_stays(work):
    pq.write_table(pa.table({"id": range(10**5), "x": range(10**5)}), work / "t.parquet")
    spec(work, "file: t.parquet")
    with running(work, "nest spec.yaml --out records.parquet") as process:
        assert process.wait() == 0
    earlier = (work / "records.parquet").read_bytes()
    with running(work, "nest spec.yaml --out records.parquet", largest=10_000) as process:
        said = ended(process, work, 1, ["records.parquet", "spec.yaml", "t.parquet"])
    assert "records.parquet cannot be written: File too large. Free some space" in said
    assert (work / "records.parquet").read_bytes() == earlier


def test_embed_train_stops_on_sigterm(work):
    (work / "text").write_text("\n".join(" ".join(f"w{(n * k) % 50}" for k in range(20)) for n in range(200)))
    make_pairs(work / "text", work, subsample=0)
    before = names(work)
    with running(
        work, "embed train manifest.drtml --set compute.embed_epochs=10000 --set compute.embed_dim=512"
    ) as process:
        until(lambda: any(each.startswith("relflow") for each in names(work.parent / "temporary")), process)
        time.sleep(0.5)
        process.terminate()
        ended(process, work, 143, before)


def test_sigterm_in_a_background_fit_keeps_the_best_model_and_ctrl_c_in_predict_keeps_nothing(work):
    pq.write_table(pa.table({"x": [n % 11 for n in range(200)], "y": [n % 3 == 0 for n in range(200)]}), work / "t.pq")
    steps, kept = "--preprocess steps:stopping", ["m", "m.checkpoint", "t.pq"]
    with running(work, f"fit t.pq --target y --validate t.pq --out m {steps}", ctrl_c="SIG_IGN") as process:
        assert "--resume" in ended(process, work, 143, kept)
    assert names(work / "m.checkpoint") == ["last.ckpt"]
    with running(work, f"predict m t.pq --out p.csv {steps} --postprocess steps:waiting") as process:
        until((work.parent / "waiting").exists, process)
        process.send_signal(signal.SIGINT)
        ended(process, work, 130, kept)


def test_warning_is_one_plain_line_and_is_said_once():
    def doubtful():
        for field in "aab":
            warnings.warn(f"/{field}: is odd.\nLook at it.", rf.RelflowWarning, stacklevel=1)

    app = typer.Typer()
    app.command()(command(doubtful))
    said = CliRunner().invoke(app, catch_exceptions=False).stderr
    assert said == "/a: is odd. Look at it.\n/b: is odd. Look at it.\n"
