"""Live scoring: what `POST /score` costs for one retail customer, against `nest(at=)` and `predict` on its rows."""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

import relflow as rf
import relflow_tools as tools
from benchmarks.datasets import retail_model
from benchmarks.page import table
from relflow_data.provenance import remember
from relflow_data.roles import roles_of

SPEC = Path(__file__).parents[1] / "examples" / "retail.yaml"
AT = "2011-10-01"
#: Requests for each customer. The system counts a process's time in hundredths of a second.
REPEATS = 10


def cpu_seconds(pid: int) -> float:
    """Of a process and its children, such as the one that builds records."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if pid in (int(path.parent.name), int(fields[1])):
            total += int(fields[11]) + int(fields[12])
    return total / os.sysconf("SC_CLK_TCK")


def measure(model: rf.Model, customers: list, folder: Path, port: int, pid: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def posted(body: str) -> float:
        connection.request("POST", "/score", body, {"content-type": "application/json"})
        answer = json.load(connection.getresponse())
        assert "predictions" in answer, answer
        return answer["predictions"][0]["buys_again"]["probability"]

    def nested(rows: object) -> float:
        tools.nest(SPEC, folder / "one.parquet", at=AT, tables={"lines": rows})
        return model.predict(pq.read_table(folder / "one.parquet"), warn=False)["buys_again"][0]["probability"].as_py()

    bodies = [json.dumps({"at": AT, "tables": {"lines": rows.to_pylist()}}, default=str) for rows in customers]
    start = cpu_seconds(pid)
    posted(bodies[0])
    first = cpu_seconds(pid) - start
    nested(customers[0])
    batch = difference = 0.0
    start = cpu_seconds(pid)
    # The two take turns, so that both meet the same machine.
    for rows, body in zip(customers, bodies, strict=True):
        before = time.process_time()
        expected = nested(rows)
        batch += (time.process_time() - before) / len(customers)
        connection.close()  # The server may have dropped it while it was idle.
        difference = max(difference, *(abs(posted(body) - expected) for _ in range(REPEATS)))
    live = (cpu_seconds(pid) - start) / (REPEATS * len(customers))
    results = [
        ("Rows of a customer, on average", f"{statistics.mean(map(len, customers)):.0f}", ""),
        ("`nest(at=)` and `predict`, CPU ms", f"{batch * 1000:.0f}", ""),
        ("`/score`, CPU ms", f"{live * 1000:.1f}", ""),
        ("Ratio", f"{batch / live:.1f}", "At least 10, and 50 if possible"),
        ("The first `/score`, CPU ms", f"{first * 1000:.0f}", ""),
        ("Largest difference", f"{difference:.1e}", "At most 1e-04"),
    ]
    print(table((f"One of {len(customers)} retail customers", "Measured", "Goal"), results))
    return batch >= 10 * live and difference <= 1e-4


def main(data: Path, count: int) -> bool:
    flat = pq.read_table(data / "retail" / "flat.parquet", filters=pc.field("CustomerID").is_valid())
    known = flat.filter(pc.field("InvoiceDate") < np.datetime64(AT, "us"))["CustomerID"].unique().to_numpy()
    chosen = np.random.default_rng(0).permutation(known)
    customers = [flat.filter(pc.field("CustomerID") == each) for each in chosen[:count]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tools.nest(SPEC, folder / "records", tables={"lines": flat.filter(pc.field("CustomerID").isin(chosen[-200:]))})
        train = folder / "records" / "train.parquet"
        model = retail_model(rf).fit(pq.read_table(train), None, max_epochs=1, enable_progress_bar=False)
        remember(model, roles_of(train), None)
        tools.export(model, folder / "retail.onnx")
        command = [Path(sys.executable).with_name("relflow"), "serve", folder / "retail.onnx", "--port", "0"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
            try:
                port = next(int(line.rpartition(":")[2]) for line in server.stderr if line.startswith("Serving on"))
                return measure(model, customers, folder, port, server.pid)
            finally:
                server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--customers", type=int, default=100)
    arguments = parser.parse_args()
    sys.exit(0 if main(arguments.data, arguments.customers) else 1)
