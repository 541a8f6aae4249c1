"""What a deployed model gives away, what it notices, and what its server holds in memory."""

import asyncio
import json
import os
import subprocess
import sys
import warnings

import duckdb
import httpx
import numpy as np
import pyarrow as pa
import pytest

import relflow as rf
from relflow_data.provenance import remember
from relflow_data.roles import roles_of
from relflow_scoring import Scorer
from relflow_tools import Limits, create_app, monitor, nest, score
from relflow_tools.models.exported import Exported
from relflow_tools.serve.admission import Admission
from relflow_tools.serve.predictor import Job

QUICK = {"max_epochs": 2, "enable_progress_bar": False}


def sales(seed, count=600, **changed):
    random = np.random.default_rng(seed)
    columns = {
        "product": 1000 + random.integers(0, 150, count),
        "area": [f"QX{n}" for n in random.integers(0, 150, count)],
        "tags": [[f"t{n}"] for n in random.integers(0, 150, count)],
        "receipt": [f"{seed}-{n}" for n in range(count)],
        "till": np.arange(count) + seed * count,
        "price": random.choice([4.1, 9.99, 19.99], count),
        "fee": np.full(count, 0.1),
        "lines": [[{"a": 1.0, "b": 2.0, "c": 3.0, "d": 4.0}]] * count,
        "back": random.random(count) < 0.4,
    }
    return pa.table({name: changed.get(name, lambda same: same)(values) for name, values in columns.items()})


@pytest.fixture(scope="module")
def model():
    labels = dict.fromkeys(("product", "area", "receipt"), rf.Category) | {"tags": rf.Set, "till": rf.Hash}
    lines = rf.Branch(length=2, **dict.fromkeys("abcd", rf.Number))
    declared = rf.Model.xs(d_model=8, **labels, price=rf.Number, fee=rf.Number, lines=lines, back=rf.Boolean(mask=True))
    return declared.fit(sales(0), **QUICK)


@pytest.fixture(scope="module")
def scorer(model):
    return Scorer.load(model.to_onnx())


def warned(model, scorer, table):
    """The one list of warnings that every way of predicting gives."""
    found = []
    for each, data in ((model, table), (scorer, table), (scorer, table.to_pylist()), (Exported(scorer), table)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            each.predict(data)
        found.append(sorted(str(warning.message) for warning in caught))
    assert found[1:] == found[:-1]
    return found[0]


def test_fresh_identifiers_and_rounding_are_no_drift(model, scorer):
    for rounded in (lambda values: values.astype(np.float32), lambda values: values + 100 - 100):
        table = sales(1, 200, price=rounded, fee=rounded)
        assert warned(model, scorer, table) == []
        assert {each.address for each in monitor(model, table).shifts if each.moved} <= {"/till"}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("product", lambda codes: codes + 5000),
        ("area", lambda areas: [area.lower() for area in areas]),
        ("tags", lambda lists: [[tag.upper() for tag in tags] for tags in lists]),
    ],
)
def test_new_labels_are_called_new_labels(model, scorer, name, change):
    table = sales(1, 200, **{name: change})
    [message] = warned(model, scorer, table)
    assert message.startswith(f"/{name}: 100% of its values are new labels")
    for train in (None, sales(0)):
        shifts = {each.address: each for each in monitor(model, table, train=train).shifts}
        assert shifts[f"/{name}"].moved
        assert "new labels" in shifts[f"/{name}"].change
        assert not shifts["/receipt"].moved


def test_an_export_names_no_source_and_no_value_and_scores_live(tmp_path):
    pay = np.random.default_rng(0).uniform(3e4, 9e4, 100).round(2)
    staff = pa.table({"id": range(100), "pay": pay, "left": pay > 6e4})
    with duckdb.connect(tmp_path / "secret.duckdb") as database:
        database.from_arrow(staff).create("secret_staff")
    origin = {"database": str(tmp_path / "secret.duckdb"), "query": "FROM secret_staff", "key": "id"}
    spec = {
        "tables": {"staff": origin},
        "records": {"fields": ["pay"]},
        "targets": {"left": "'secret' > '' and pay > 6e4"},
    }
    nest(spec, tmp_path / "records.parquet")
    model = rf.Model.xs(d_model=8, pay=rf.Number, left=rf.Boolean(mask=True)).fit(tmp_path / "records.parquet", **QUICK)
    remember(model, roles_of(tmp_path / "records.parquet"), None)
    content = model.to_onnx()
    assert b"secret" not in content
    assert "secret_staff" in json.dumps(model.provenance)
    assert not [each for each in pay.tolist() if repr(each).encode() in content]
    # The graph needs the ends of the range.
    assert {each for each in pay if each.tobytes() in content} <= {pay.min(), pay.max()}
    [answer] = score(Scorer.load(content), {"staff": [{"id": 1, "pay": 5e4}]})
    expected = model.predict([{"pay": 5e4}])["left"][0].as_py()["probability"]
    assert answer["left"]["probability"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_scorer_with_threads_answers_and_ends(model, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model.to_onnx())
    program = f"""
import os, signal, sys, time
from relflow_scoring import Scorer
scorer, record = Scorer.load(sys.argv[1], threads=2), {sales(1, 1).to_pylist()[0]}
answer = scorer.predict_one(record)
time.sleep(0.3)
if not os.fork():
    signal.alarm(30)
    sys.exit(scorer.predict_one(record) != answer)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "m.onnx"], check=False).returncode == 0


@pytest.mark.parametrize(("body", "expanded", "most"), [(2**21, 2**21, 1), (200, 2**22, 1), (2**16, 2**16, 16)])
def test_requests_are_decoded_only_as_there_is_room(body, expanded, most):
    held, counts = [], []

    async def answer(job):
        held.append(job)
        counts.append(len(held))
        await asyncio.sleep(0.001)
        held.pop()
        return b"answer"

    async def read():
        return Job([], "", expanded)

    async def clients():
        admission = Admission(answer)
        tasks = [asyncio.create_task(admission.answer(body, read)) for _ in range(40)]
        await asyncio.sleep(0)
        tasks.pop(30).cancel()
        return await asyncio.gather(*tasks)

    assert asyncio.run(clients()) == [b"answer"] * 39
    assert max(counts) == most


def statuses(app, bodies):
    async def posted():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            return await asyncio.gather(*(client.post("/predict", content=body) for body in bodies))

    return sorted(answer.status_code for answer in asyncio.run(posted()))


def test_waiting_bodies_and_filled_in_nulls_count_against_the_limits(scorer):
    record = sales(1, 1).to_pylist()[0]
    app = create_app(scorer, limits=Limits(max_bytes=200_000, max_upload_bytes=250_000))
    assert statuses(app, [json.dumps(record).ljust(100_000)] * 4) == [200, 200, 503, 503]
    for count, status in ((40_000, 200), (60_000, 413)):
        assert statuses(app, [json.dumps(record | {"lines": [{}] * count}, separators=(",", ":"))]) == [status]


def test_the_server_reports_nothing_to_opentelemetry(scorer, monkeypatch):
    traces = pytest.importorskip("opentelemetry.sdk.trace")
    spans, provider = [], traces.TracerProvider(shutdown_on_exit=False)

    class Kept(traces.SpanProcessor):
        def on_end(self, span):
            spans.append(span)

    provider.add_span_processor(Kept())
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    assert statuses(create_app(scorer), [json.dumps(sales(1, 1).to_pylist()[0])]) == [200]
    assert spans == []
