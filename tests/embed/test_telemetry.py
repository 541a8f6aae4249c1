"""Metrics reach Prometheus and a real PostgreSQL, and neither can hold a run up."""

import http.client
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families
from psycopg import sql

import relflow as rf
from relflow_embed import run_embed_train
from relflow_embed.manifest.spec import ObservationOutput, Runtime
from relflow_embed.telemetry import CATALOGUE, Telemetry, geometry, postgres
from tests.embed.corpus import planted_spec, purity
from tests.postgresql import PASSWORD

TABLE = 'Runs.100%s "x"; DROP'
EVERYTHING = {name: float(value) for value, name in enumerate(CATALOGUE)}


def stored_rows(server):
    try:
        return server.query(on_table("SELECT * FROM {} ORDER BY sequence"))
    except psycopg.errors.UndefinedTable:
        return []


def writers(server):
    return server.query("SELECT pid, wait_event_type FROM pg_stat_activity WHERE application_name = 'relflow-embed'")


def on_table(statement):
    return sql.SQL(statement).format(sql.Identifier(TABLE))


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def no_writer_thread():
    return all(thread.name != "relflow-observations" for thread in threading.enumerate())


@pytest.fixture
def unconnected(tmp_path):
    runtime = Runtime("first", observation_q_max=4)
    return replace(planted_spec(tmp_path), runtime=runtime, observations=ObservationOutput("WORDS_DSN", TABLE))


@pytest.fixture
def spec(unconnected, server, monkeypatch):
    monkeypatch.setenv("WORDS_DSN", server.dsn)
    yield unconnected
    until(lambda: no_writer_thread() and not writers(server))
    server.query(on_table("DROP TABLE IF EXISTS {}"))


def scrape(address):
    with closing(http.client.HTTPConnection(*address, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {one.name.removeprefix("relflow_embed_"): one.value for family in families for one in family.samples}


def test_one_catalogue_feeds_prometheus_and_the_observations(spec, server):
    with Telemetry(replace(spec, runtime=Runtime("first", prometheus_port=0))) as telemetry:
        telemetry.observe({"loss": np.float32(2)})
        assert telemetry.prometheus_address[0] == "127.0.0.1"
        assert scrape(telemetry.prometheus_address) == {"loss": 2}
        telemetry.finish(EVERYTHING)
        assert scrape(telemetry.prometheus_address) == EVERYTHING
    live, terminal = stored_rows(server)
    assert (live["status"], live["loss"], live["hubness"]) == ("running", 2, None)
    assert terminal.items() >= {"run_id": "first", "step": spec.step, "status": "finished", **EVERYTHING}.items()
    assert telemetry.report == {"written": 1, "dropped": 0, "terminal_written": True, "error": None}


@pytest.mark.parametrize("method", ["observe", "finish"])
def test_a_failed_run_has_one_terminal_row_with_its_last_metrics(spec, server, method):
    def run():
        with Telemetry(spec) as telemetry:
            getattr(telemetry, method)({"loss": float("inf")})
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run()
    assert [(row["status"], row["loss"]) for row in stored_rows(server) if row["status"] != "running"] == [
        ("failed", np.inf)
    ]


def test_a_full_channel_keeps_the_newest_observation_q_max_rows(spec, server):
    with Telemetry(spec) as telemetry:
        telemetry.observe({"pairs_trained": 0})
        until(lambda: stored_rows(server))
        with psycopg.connect(server.dsn) as other:
            other.execute(on_table("LOCK TABLE {}"))
            telemetry.observe({"pairs_trained": 1})
            until(lambda: writers(server)[0]["wait_event_type"] == "Lock")
            for count in range(2, 100):
                telemetry.observe({"pairs_trained": count})
        telemetry.finish({"pairs_trained": 100})
    assert [row["pairs_trained"] for row in stored_rows(server)] == [0, 1, 96, 97, 98, 99, 100]
    assert telemetry.report == {"written": 6, "dropped": 94, "terminal_written": True, "error": None}


@pytest.mark.parametrize("outage", ["stalled", "stopped"])
def test_an_outage_in_mid_run_slows_nothing_and_is_reported(spec, server, outage, monkeypatch):
    monkeypatch.setattr(postgres, "EXIT_SECONDS", 0.5)
    telemetry = Telemetry(spec).__enter__()
    telemetry.observe({"loss": 1})
    until(lambda: stored_rows(server))
    with getattr(server, outage)():
        start = time.monotonic()
        for _ in range(1000):
            telemetry.observe({"loss": 1})
        telemetry.finish({})
        telemetry.__exit__(None, None, None)
        assert time.monotonic() - start < 3
        until(no_writer_thread)
    assert telemetry.report.items() >= {"written": 1, "dropped": 1000, "terminal_written": False}.items()
    assert "WORDS_DSN" in telemetry.report["error"]


def test_a_restarted_server_still_gets_the_terminal_row(spec, server):
    with Telemetry(spec) as telemetry:
        telemetry.observe({"loss": 1})
        until(lambda: stored_rows(server))
        server.stop()
        server.start()
        telemetry.finish({})
    assert [row["status"] for row in stored_rows(server)] == ["running", "finished"]


def test_the_terminal_row_waits_for_a_slow_connection(spec, server, monkeypatch):
    monkeypatch.setattr(postgres, "EXIT_SECONDS", 0.01)
    monkeypatch.setenv("WORDS_DSN", f"{server.dsn} connect_timeout=30")
    with ExitStack() as stall:
        stall.enter_context(server.stalled())
        with Telemetry(spec) as telemetry:
            telemetry.finish({"loss": 1})
            (waking := threading.Timer(0.5, stall.close)).start()
        waking.join()
    assert telemetry.report["terminal_written"]
    assert [row["status"] for row in stored_rows(server)] == ["finished"]


def test_a_run_records_live_rows_and_every_metric_in_its_terminal_row(spec, server):
    result = run_embed_train(spec)
    *live, terminal = stored_rows(server)
    assert {row["status"] for row in live} == {"running"}
    assert terminal["status"] == "finished"
    assert [name for name in CATALOGUE if terminal[name] is None] == []
    assert result["observations"]["written"] == len(live)


def test_a_run_writes_its_snapshot_although_the_server_is_stalled(spec, server, monkeypatch):
    monkeypatch.setattr(postgres, "EXIT_SECONDS", 0.5)
    monkeypatch.setattr(postgres, "CONNECT_SECONDS", 2)
    with server.stalled():
        result = run_embed_train(spec)
    assert purity(spec) > 0.9
    assert result["observations"]["dropped"] > 0
    assert not result["observations"]["terminal_written"]


def test_the_report_hides_the_password_even_if_the_server_repeats_it(spec, server, monkeypatch, caplog):
    monkeypatch.setenv("WORDS_DSN", f"{server.dsn} dbname={PASSWORD}")
    with Telemetry(spec) as telemetry:
        telemetry.finish({})
    assert "does not exist" in telemetry.report["error"]
    assert PASSWORD not in json.dumps(telemetry.report) + caplog.text


@pytest.mark.parametrize("dsn", ["", f"password=my {PASSWORD}", f"postgresql://me:my@{PASSWORD}@host/words"])
def test_a_missing_or_malformed_dsn_is_refused_without_being_quoted(unconnected, monkeypatch, dsn):
    monkeypatch.setenv("WORDS_DSN", dsn)
    with pytest.raises(rf.RelflowError, match="WORDS_DSN") as caught:
        postgres.connection_options(unconnected.observations)
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_table_name_over_63_bytes_is_refused(unconnected):
    with pytest.raises(rf.RelflowError, match="63 bytes"):
        Telemetry(replace(unconnected, observations=ObservationOutput("WORDS_DSN", "é" * 32))).__enter__()


def test_a_missing_extra_names_what_to_install(unconnected, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(rf.RelflowError, match=r"relflow-embed\[postgres\]"):
        Telemetry(unconnected).__enter__()
    with pytest.raises(rf.RelflowError, match=r"relflow-embed\[prometheus\]"):
        Telemetry(replace(unconnected, observations=None, runtime=Runtime("a", prometheus_port=0))).__enter__()


def test_a_port_is_refused_while_a_run_has_it_and_is_clean_afterwards(tmp_path):
    spec = replace(planted_spec(tmp_path), runtime=Runtime("a", prometheus_port=0))
    with Telemetry(spec) as first:
        first.observe({"loss": 1})
        again = replace(spec, runtime=Runtime("b", prometheus_port=first.prometheus_address[1]))
        with pytest.raises(rf.RelflowError, match=r"params\.runtime\.prometheus"):
            Telemetry(again).__enter__()
    with Telemetry(again) as second:
        assert scrape(second.prometheus_address) == {}


@pytest.mark.parametrize("wait_seconds", [None, 60])
def test_a_finished_run_serves_its_final_gauges_until_they_are_scraped(tmp_path, caplog, wait_seconds):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    runtime = Runtime("a", prometheus_port=address[1], prometheus_wait_seconds=wait_seconds)
    # Without wait_seconds, it is a scrape during the run that makes it wait.
    progress = None if wait_seconds else lambda _: scrape(address)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(run_embed_train, replace(planted_spec(tmp_path), runtime=runtime), progress=progress)
        until(lambda: run.done() or "to scrape the final" in caplog.text, seconds=120)
        assert scrape(address) == {name: run.result(30)[name] for name in CATALOGUE}


@pytest.mark.parametrize(
    ("wait_seconds", "scraped", "waits"), [(None, False, False), (0, True, False), (0.01, False, True)]
)
def test_a_run_ends_without_a_last_scrape(tmp_path, caplog, wait_seconds, scraped, waits):
    runtime = Runtime("a", prometheus_port=0, prometheus_wait_seconds=wait_seconds)
    with Telemetry(replace(planted_spec(tmp_path), runtime=runtime)) as telemetry:
        if scraped:
            scrape(telemetry.prometheus_address)
        telemetry.finish({"loss": 1})
    assert ("Waiting up to" in caplog.text) == waits


def test_a_metric_outside_the_catalogue_is_refused(tmp_path):
    with Telemetry(planted_spec(tmp_path)) as telemetry, pytest.raises(ValueError, match="no metric lost"):
        telemetry.observe({"lost": 1})


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs" / "embed" / "metrics.md").read_text(encoding="utf-8")
    assert [name for name in CATALOGUE if f"| `{name}` |" not in page] == []


def test_norms_are_exact_and_a_zero_vector_is_harmless():
    found = geometry(np.array([[3, 4], [0, 0]], np.float32), 0)
    assert found == {"l2_norm_mean": 2.5, "l2_norm_std": 2.5, "l2_norm_max": 5.0, "hubness": 0.0}


def test_hubness_rises_when_a_few_vectors_are_near_all_others():
    vectors = np.random.default_rng(0).normal(size=(500, 64)).astype(np.float32)
    hubbed = vectors + 1
    hubbed[:5] = 1
    assert geometry(vectors, 0)["hubness"] < 1 < 5 < geometry(hubbed, 0)["hubness"]


def test_geometry_of_a_large_table_is_quick_and_repeatable():
    vectors = np.random.default_rng(0).random((55_000, 128), np.float32)
    start = time.thread_time()
    first = geometry(vectors, 1)
    assert time.thread_time() - start < 1
    assert first == geometry(vectors, 1) != geometry(vectors, 2)
