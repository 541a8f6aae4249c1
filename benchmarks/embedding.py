"""embed_train against gensim on a text corpus: `python -m benchmarks.embedding DATA [--only NAME...]`.

Every trial is a new process that is pinned to its cores, and whose imports and start-up count.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.page import measures
from benchmarks.processes import trial

#: In the kernel's matrix products, at 128 dimensions.
FLOPS_PER_PAIR = 54 * 128

GENSIM = """
import json, sys, time
from gensim.models import Word2Vec
model = Word2Vec(sg=1, vector_size=128, window=5, min_count=5, sample=1e-4, negative=5, epochs=5, workers=1)
lines = [line.split() for line in open(sys.argv[1])]
model.build_vocab(lines)
start = time.perf_counter()
model.train(lines, total_examples=len(lines), epochs=5)
print(json.dumps({"training": time.perf_counter() - start}))
model.wv.save(sys.argv[2])
"""
PAIRS = "import sys, relflow_embed; relflow_embed.make_pairs(*sys.argv[1:]); print('{}')"
TRAIN = """
import json, sys
from relflow_embed import compile_manifest, run_embed_train
result = run_embed_train(compile_manifest(sys.argv[1], sys.argv[2:]))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps(result | {"peak_mb": int(peak) * 1024 / 1e6}))
"""


def timed(program: str, *arguments: object, cores: int = 1) -> dict[str, Any]:
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = ["taskset", "-c", allowed, sys.executable, "-c", program, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return {**json.loads(done.stdout.splitlines()[-1]), "seconds": time.perf_counter() - start}


def scores(snapshot: Path | str) -> dict[str, float]:
    """Spearman correlations on WordSim-353 and SimLex-999, and the share of analogies solved."""
    from gensim.models import KeyedVectors
    from gensim.test.utils import datapath

    from relflow_embed import read_snapshot

    if Path(snapshot).suffix == ".kv":
        words = KeyedVectors.load(str(snapshot))
    else:
        ids, vectors = read_snapshot(Path(snapshot))
        words = KeyedVectors(vectors.shape[1])
        words.add_vectors(ids.to_pylist(), vectors)
    return {
        "WordSim-353": float(words.evaluate_word_pairs(datapath("wordsim353.tsv"))[1][0]),
        "SimLex-999": float(words.evaluate_word_pairs(datapath("simlex999.txt"))[1][0]),
        "analogies": float(words.evaluate_word_analogies(datapath("questions-words.txt"))[0]),
    }


def described(quality: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in {**quality, "mean": mean(quality.values())}.items())


def memory(folder: Path) -> str:
    """Peak memory for all the pairs, against a random tenth of them over the same vocabulary."""
    pairs = pq.read_table(folder / "pairs.parquet")
    pq.write_table(pairs.filter(np.random.default_rng(0).random(len(pairs)) < 0.1), folder / "tenth.parquet")
    few, many = (
        timed(
            TRAIN, folder / "manifest.drtml", f"inputs.train_pairs.path={name}.parquet", "params.compute.embed_epochs=1"
        )
        for name in ("tenth", "pairs")
    )
    return (
        f"{many['peak_mb'] / few['peak_mb']:.2f} times ({many['peak_mb']:.0f} MB for {many['distinct_pairs']:,} pairs)"
    )


def measure(corpus: Path, folder: Path, parts: list[str]) -> dict[str, str]:
    def train(backend: str, workers: int, cores: int) -> float:
        settings = (f"params.runtime.parallelism.{each}" for each in (f"backend={backend}", f"workers={workers}"))
        result = timed(TRAIN, folder / "manifest.drtml", *settings, cores=cores)
        name = f"`{result['backend']}`, {workers} worker{'s' * (workers > 1)}, {cores} core{'s' * (cores > 1)}"
        rows[name] = f"{result['seconds']:.1f} s; {described(scores(result['snapshot']))}"
        if backend == "inprocess":
            rate = FLOPS_PER_PAIR * result["pairs_trained"] / result["seconds"]
            rows["Its share of the matrix rate"] = f"{rate / trial('matrix_rate', folder)['flops']:.0%}"
        print(name, rows[name], file=sys.stderr, flush=True)
        return float(result["seconds"])

    rows: dict[str, str] = {}
    pairing = timed(PAIRS, corpus, folder)["seconds"]
    # Compiles the kernels, which are then cached on disk.
    timed(TRAIN, folder / "manifest.drtml", "params.compute.embed_epochs=1", "params.compute.embed_dim=16")
    ours = train("inprocess", 1, cores=1)
    rows["`embed pairs`; and text to snapshot"] = f"{pairing:.1f} s; {pairing + ours:.1f} s"
    if "processes" in parts:
        rows["`processes`, 2 workers against 1"] = (
            f"{train('processes', 1, 1) / train('processes', 2, 2):.2f} times as fast"
        )
    if "memory" in parts:
        rows["Peak memory with ten times the distinct pairs"] = memory(folder)
    for workers in (1, 2, 8) * ("ray" in parts):
        train("ray", workers, cores=2)
    if "gensim" in parts:
        (folder / "text").write_bytes(lzma.decompress(corpus.read_bytes()))
        theirs = timed(GENSIM, folder / "text", folder / "gensim.kv")["training"]
        rows["gensim's training alone, 1 core"] = f"{theirs:.1f} s; {described(scores(folder / 'gensim.kv'))}"
        rows["`inprocess` against gensim"] = f"{theirs / ours:.1f} times as fast"
    return rows


if __name__ == "__main__":
    choices = ["gensim", "processes", "memory", "ray"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with text/dictionaries.txt.xz")
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(measures(measure(options.data / "text" / "dictionaries.txt.xz", Path(scratch), options.only)))
