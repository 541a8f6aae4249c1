"""Serving: the throughput of 32 clients against one's, their answers, the memory, and what exporting gains."""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import relflow as rf
import relflow_tools
from benchmarks.datasets import load, retail_model

CLIENTS = 32
RECORDS = 500
ROUNDS = 10


async def exchange(port: int, requests: list[bytes], count: int, clients: int) -> tuple[float, list[bytes]]:
    """The seconds that keep-alive clients take over `count` requests, which cycle through `requests`; the answers."""
    numbers, answers = iter(range(count)), [b""] * count

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number in numbers:
            writer.write(requests[number % len(requests)])
            head = await reader.readuntil(b"\r\n\r\n")
            answers[number] = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            assert head.startswith(b"HTTP/1.1 200"), answers[number]
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - start, answers


def post(record: dict) -> bytes:
    body = json.dumps(record, separators=(",", ":")).encode()
    head = b"POST /predict HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


def probability(answer: bytes) -> float:
    return json.loads(answer)["predictions"][0]["buys_again"]["probability"]


def resident_mb(pid: int) -> float:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def measure(port: int, pid: int, requests: list[bytes], count: int) -> bool:
    alone = [probability(each) for each in asyncio.run(exchange(port, requests, len(requests), 1))[1]]
    one = many = difference = 0.0
    memory, share = [], count // ROUNDS
    # The two loads take turns, so that both meet the same machine.
    for _ in range(ROUNDS):
        one += asyncio.run(exchange(port, requests, min(share, len(requests)), 1))[0]
        seconds, answers = asyncio.run(exchange(port, requests, share, CLIENTS))
        many += seconds
        difference = max(
            difference, *(abs(probability(each) - alone[n % len(alone)]) for n, each in enumerate(answers))
        )
        memory.append(resident_mb(pid))
    single, together = ROUNDS * min(share, len(requests)) / one, ROUNDS * share / many
    growth = memory[-1] / memory[1]
    print("| Serving retail, one record a request | Measured | Goal |\n|---|---|---|")
    print(f"| Requests a second, 1 client | {single:,.0f} | |")
    print(f"| Requests a second, {CLIENTS} clients | {together:,.0f} | |")
    print(f"| Ratio | {together / single:.2f} | At least 3 |")
    print(f"| Largest difference from the answer alone | {difference:.1e} | At most 1e-05 |")
    print(f"| MB after each {share:,} requests | {', '.join(f'{each:.0f}' for each in memory)} | |")
    print(f"| The last against the second | {growth:.3f} | At most 1.05 |")
    return together >= 3 * single and difference <= 1e-5 and growth <= 1.05


def compare(saved: int, exported: int, requests: list[bytes], count: int) -> bool:
    """One client, which takes turns between the servers at two ports."""
    seconds, answers, share = {saved: 0.0, exported: 0.0}, {}, min(count // ROUNDS, len(requests))
    for turn in range(ROUNDS + 1):
        for port in seconds:
            taken, answers[port] = asyncio.run(exchange(port, requests, share, 1))
            seconds[port] += taken if turn else 0  # The first turn warms up.
    ratio = seconds[saved] / seconds[exported]
    difference = max(abs(probability(one) - probability(other)) for one, other in zip(*answers.values(), strict=True))
    print("\n| The exported file against the saved model, 1 client | Measured | Goal |\n|---|---|---|")
    print(f"| Requests a second, saved | {ROUNDS * share / seconds[saved]:,.0f} | |")
    print(f"| Requests a second, exported | {ROUNDS * share / seconds[exported]:,.0f} | |")
    print(f"| Ratio | {ratio:.2f} | At least 3 |")
    print(f"| Largest difference | {difference:.1e} | At most 1e-04 |")
    return ratio >= 3 and difference <= 1e-4


@contextmanager
def serving(path: Path) -> Iterator[tuple[int, int]]:
    """A server's port and process."""
    command = [Path(sys.executable).with_name("relflow"), "serve", path, "--port", "0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            port = next(int(line.rpartition(":")[2]) for line in server.stderr if line.startswith("Serving on"))
            yield port, server.pid
        finally:
            server.terminate()


def main(data: Path, count: int) -> bool:
    splits = load(data, "retail")
    model = retail_model(rf).fit(splits.train[:2048], None, max_epochs=1, enable_progress_bar=False)
    rows = splits.test.take(list(range(0, len(splits.test), len(splits.test) // RECORDS))[:RECORDS])
    inputs = model.input_schema()
    requests = [post(record) for record in rows.select(inputs.names).cast(inputs).to_pylist()]
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "retail.relflow")
        relflow_tools.export(model, file := path.with_suffix(".onnx"))
        with serving(path) as (port, pid), serving(file) as (exported, _):
            return all([measure(port, pid, requests, count), compare(port, exported, requests, count)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--requests", type=int, default=100_000)
    arguments = parser.parse_args()
    sys.exit(0 if main(arguments.data, arguments.requests) else 1)
