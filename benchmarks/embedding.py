"""Embeddings against gensim and raw counts: `python -m benchmarks.embedding DATA [--only NAME...]`.

Every timed trial is a new process that is pinned to its cores, and whose imports and start-up count.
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
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.page import measures
from benchmarks.word_data import outside_pairs, validation_analogies
from relflow_embed import evaluate, evaluate_analogies, fit, read_snapshot

GENSIM = """
import json, sys, time
from gensim.models import Word2Vec
model = Word2Vec(sg=1, vector_size=128, window=5, min_count=5, sample=1e-4, negative=5, epochs=5, workers=1)
lines = [line.split() for line in open(sys.argv[1])]
model.build_vocab(lines)
start = time.perf_counter()
model.train(lines, total_examples=len(lines), epochs=5)
print(json.dumps({"training": time.perf_counter() - start, "cpu": time.process_time()}))
model.wv.save(sys.argv[2])
"""
FIT = """
import json, sys, time, relflow_embed
print(json.dumps(relflow_embed.fit(*sys.argv[1:]) | {"cpu": time.process_time()}))
"""
TRAIN = """
import json, sys, time
from relflow_embed import compile_manifest, run_embed_train
result = run_embed_train(compile_manifest(sys.argv[1], sys.argv[2:]))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps(result | {"peak_mb": int(peak) * 1024 / 1e6, "cpu": time.process_time()}))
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


def text(corpus: Path, folder: Path, parts: list[str]) -> dict[str, str]:
    def train(backend: str, workers: int, cores: int) -> float:
        settings = (f"params.runtime.parallelism.{each}" for each in (f"backend={backend}", f"workers={workers}"))
        result = timed(TRAIN, folder / "manifest.drtml", *settings, cores=cores)
        name = f"From pairs: `{result['backend']}`, {workers} worker{'s' * (workers > 1)}"
        rows[name] = f"{result['seconds']:.1f} s; {described(scores(result['snapshot']))}"
        print(name, rows[name], file=sys.stderr, flush=True)
        return float(result["seconds"])

    (words := folder / "text.txt").write_bytes(lzma.decompress(corpus.read_bytes()))
    os.environ["NUMBA_CACHE_DIR"] = str(folder / "compiled")
    first, ours = (timed(FIT, words, folder) for _ in range(2))
    rows = {
        "From text: relflow": f"{ours['seconds']:.1f} s; {described(scores(ours['snapshot']))}",
        "A first run, with nothing compiled": f"{first['cpu'] - ours['cpu']:.1f} CPU s more",
    }
    outside = timed(TRAIN, outside_pairs(words, folder / "outside"))
    rows["From pairs made elsewhere: relflow"] = f"{outside['cpu']:.1f} CPU s; {described(scores(outside['snapshot']))}"
    questions = validation_analogies(words, folder / "validation.txt")
    rows["Validation analogies, to choose defaults on"] = "{:.3f} from text, {:.3f} from pairs made elsewhere".format(
        *(evaluate_analogies(run["snapshot"], questions)["accuracy"] for run in (ours, outside))
    )
    if "gensim" in parts:
        theirs = timed(GENSIM, words, folder / "gensim.kv")
        rows["From text: gensim"] = f"{theirs['seconds']:.1f} s; {described(scores(folder / 'gensim.kv'))}"
        rows["relflow against gensim"] = (
            f"{theirs['seconds'] / ours['seconds']:.1f} times as fast "
            f"({theirs['training'] / ours['seconds']:.1f} against gensim's training alone)"
        )
        rows["From pairs made elsewhere, against gensim"] = f"{theirs['cpu'] / outside['cpu']:.1f} times as fast"
    if "processes" in parts:
        ratios = sorted(train("processes", 1, 1) / train("processes", 2, 2) for _ in range(3))
        rows["`processes`, 2 workers against 1"] = "{1:.2f} times as fast ({0:.2f} to {2:.2f})".format(*ratios)
    if "memory" in parts:
        rows["Peak memory with ten times the distinct pairs"] = memory(folder)
    for workers in (1, 2, 8) * ("ray" in parts):
        train("ray", workers, cores=2)
    return rows


def baskets(lines: pa.Table, folder: Path) -> dict[str, str]:
    """Products that share an invoice, by the months of 2011."""

    def during(start: int | None, stop: int) -> pa.Table:
        month = pc.add(
            pc.multiply(pc.subtract(pc.year(lines["InvoiceDate"]), 2011), 12), pc.month(lines["InvoiceDate"])
        )
        return lines.filter(pc.and_(pc.greater_equal(month, start or 0), pc.less_equal(month, stop)))

    def fitted(name: str, data: pa.Table, **options: Any) -> str:
        return str(fit(data, folder / name, dim=64, **columns, **options)["snapshot"])

    def hit_rates(snapshot: str, month: int) -> dict[str, float]:
        found = evaluate(snapshot, during(month, month), **columns)
        return {name: each["hit_rate"] for name, each in found["scores"].items()}

    def cosine(snapshot: str) -> float:
        (old_ids, old), (ids, new) = read_snapshot(october), read_snapshot(snapshot)
        new = new[pc.index_in(old_ids, ids).to_numpy()]
        return float(np.mean((old * new).sum(1) / np.linalg.norm(old, axis=1) / np.linalg.norm(new, axis=1)))

    columns = {"group": "InvoiceNo", "column": "StockCode"}
    october, again = fitted("october", during(None, 10)), fitted("again", during(None, 11))
    updated, hits = fitted("updated", during(11, 11), start_from=october), hit_rates(october, 11)
    return {
        "Baskets through October: hit rate at 10 on November's": (
            "{vectors:.4f}; raw counts {cooccurrence:.4f}, popularity {popularity:.4f}".format(**hits)
        ),
        "Updated with November: mean cosine with the old vectors": f"{cosine(updated):.3f}",
        "Its hit rate on December's": (
            f"{hit_rates(updated, 12)['vectors']:.4f}; retrained {hit_rates(again, 12)['vectors']:.4f}, "
            f"not updated {hit_rates(october, 12)['vectors']:.4f}"
        ),
    }


if __name__ == "__main__":
    choices = ["gensim", "processes", "memory", "ray", "baskets"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with text/dictionaries.txt.xz and retail/flat.parquet")
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != ["baskets"]:
            results |= text(options.data / "text" / "dictionaries.txt.xz", Path(scratch), options.only)
        if "baskets" in options.only:
            results |= baskets(pq.read_table(options.data / "retail" / "flat.parquet"), Path(scratch))
    print(measures(results))
