"""Pairs in which tokens meet only others of their own topic."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from relflow_embed.manifest.spec import Compute, CountsInput, EmbedTrainModeSpec, PairsInput, ParquetOutput
from relflow_embed.sinks import read_snapshot

TOPICS, TOKENS = 10, 200


def pair_table(centres, contexts, counts, kind="word", source="window", policy="v1"):
    constant = {"kind": kind, "pair_source": source, "policy_version": policy}
    columns = {"center_token_id": centres, "context_token_id": contexts, "count": pa.array(counts, pa.float64())}
    return pa.table(columns | {name: pa.array([value] * len(counts), pa.string()) for name, value in constant.items()})


def spec_for(folder, pairs, counts, **compute):
    pq.write_table(pairs, folder / "pairs.parquet")
    pq.write_table(counts, folder / "counts.parquet")
    pair_types, count_types = ({field.name: str(field.type) for field in table.schema} for table in (pairs, counts))
    filters = {"source_column": "pair_source", "policy_column": "policy_version", "policy_version": "v1"}
    return EmbedTrainModeSpec(
        step="planted",
        pairs=PairsInput(folder / "pairs.parquet", pair_types, exclude=("literal",), **filters),
        counts=CountsInput(folder / "counts.parquet", count_types),
        output=ParquetOutput("token_id", folder / "vectors.parquet"),
        compute=Compute(**{"kinds": ("word",), "dim": 16, "subsample": 0.0, **compute}),
    )


def planted():
    centres, contexts = np.divmod(np.arange(TOKENS**2), TOKENS)
    near = (centres % TOPICS == contexts % TOPICS) & (centres != contexts)
    pairs = pair_table(centres[near], contexts[near], np.full(near.sum(), 10.0))
    return pairs, pa.table({"token_id": np.arange(TOKENS), "count": np.full(TOKENS, 100)})


def planted_spec(folder, **compute):
    return spec_for(folder, *planted(), **compute)


def purity(spec):
    ids, vectors = read_snapshot(spec.output)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    topics = np.array(ids) % TOPICS
    return (topics[(unit @ unit.T - 2 * np.eye(len(unit))).argmax(axis=1)] == topics).mean()
