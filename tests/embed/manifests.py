"""Manifest files for the pairs of `corpus`, the command that trains them, and what an update must do."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from typer.testing import CliRunner

from relflow.cli.main import build
from relflow_embed import read_snapshot
from tests.embed.corpus import TOKENS, TOPICS, pair_table, planted

SINKS = {
    "parquet": {"backend": "parquet", "path": "vectors.parquet"},
    "qdrant": {"backend": "qdrant", "path": "qdrant", "collection": "words"},
}


def manifest_for(folder, pairs, counts, sink="parquet", **runtime):
    folder.mkdir(exist_ok=True)
    inputs = {}
    for name, table in {"pairs": pairs, "counts": counts}.items():
        pq.write_table(table, folder / f"{name}.parquet")
        inputs[name] = {
            "path": f"{name}.parquet",
            "columns": {field.name: str(field.type) for field in table.schema},
            "group_by": [column for column in table.column_names if column != "count"],
            "sum_columns": ["count"],
        }
    columns = {"group_column": "kind", "center_column": "center_token_id", "context_column": "context_token_id"}
    compute = {"embedding_method": "sgns_v1", "embed_kinds": ["word"], "embed_dim": 16, "embed_subsample": 0}
    tree = {
        "drtml": 4,
        "step": "planted",
        "execution": {"entry": "relflow_embed:run_embed_train"},
        "params": {"compute": compute, "runtime": runtime},
        "inputs": inputs,
        "outputs": {"vectors": {"kind": "vector_vocab", "uniq": "token_id", **SINKS[sink]}},
        "embed_train": {
            "train_pairs": {"dataset": "pairs", "count_column": "count", **columns},
            "vocab_counts": {"dataset": "counts", "token_column": "token_id", "count_column": "count"},
        },
    }
    (folder / "manifest.drtml").write_text(yaml.safe_dump(tree))
    return folder / "manifest.drtml"


def train(*arguments):
    result = CliRunner().invoke(build(), ["embed", "train", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


#: In the later data the first tokens are gone, and as many have come.
TURNOVER = 20


def later():
    pairs, counts = planted()
    centres, contexts = (np.array(pairs[name]) + TURNOVER for name in ("center_token_id", "context_token_id"))
    counts = pa.table({"token_id": np.arange(TOKENS) + TURNOVER, "count": counts["count"]})
    return pair_table(centres, contexts, pairs["count"].to_pylist()), counts


def by_id(source):
    ids, vectors = read_snapshot(source)
    return vectors[np.argsort(ids.to_pylist())]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def check_an_update_in_place(folder, sink, **runtime):
    manifest = manifest_for(folder, *planted(), sink)
    train(manifest)
    old = by_id(manifest)
    result = train(manifest_for(folder, *later(), sink, **runtime), "--start-from", manifest)
    new = by_id(manifest)
    assert (result["vocabulary_size"], result["new_tokens"]) == (TOKENS + TURNOVER, TURNOVER)
    np.testing.assert_array_equal(new[:TURNOVER], old[:TURNOVER])
    assert (new[TURNOVER:TOKENS] != old[TURNOVER:]).any(axis=1).all()
    assert 0.9 < result["start_cosine"] == pytest.approx((unit(old) * unit(new[:TOKENS])).sum(axis=1).mean(), abs=1e-5)
    # The tokens that have gone never met those that have come, and yet are their neighbours.
    nearest = (unit(new[TOKENS:]) @ unit(old[:TURNOVER]).T).argmax(axis=1)
    np.testing.assert_array_equal(nearest % TOPICS, np.arange(TURNOVER) % TOPICS)
    return result
