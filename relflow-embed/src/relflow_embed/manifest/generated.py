"""The manifest that `make_pairs` writes beside its counts."""

import yaml

FILES = ("pairs.parquet", "counts.parquet", "manifest.drtml")

#: A flatter draw of negatives leaves popular items nearer to all, as a recommender wants. Chosen on retail's October.
_FOR_BASKETS = {"embed_negative_samples": 20, "embed_negative_power": 0.25}


def manifest_text(kind: str, token: str, min_count: int, seed: int, *, baskets: bool) -> str:
    """`token` is the ids' Arrow type. Baskets train on their `weight`, and windows on their `count`."""
    column = "weight" if baskets else "count"
    ids = {"kind": "string", "center_token_id": token, "context_token_id": token}
    compute = {
        "embedding_method": "sgns_v1",
        "embed_kinds": [kind],
        "embed_dim": 128,
        "embed_epochs": 5,
        "embed_seed": seed,
        "embed_subsample": 0,
        "embed_min_token_count": min_count,
        **(_FOR_BASKETS if baskets else {}),
    }
    tree = {
        "drtml": 4,
        "step": f"{kind}_vectors",
        "execution": {"entry": "relflow_embed:run_embed_train"},
        "params": {"compute": compute, "runtime": {"parallelism": {"backend": "inprocess", "workers": 1}}},
        "inputs": {
            "train_pairs": {
                "path": FILES[0],
                "columns": ids | {column: "float64"},
                "group_by": list(ids),
                "sum_columns": [column],
            },
            "vocabulary_counts": {
                "path": FILES[1],
                "columns": {"token_id": token, "count": "int64"},
                "group_by": ["token_id"],
                "sum_columns": ["count"],
            },
        },
        "outputs": {
            "vectors": {"kind": "vector_vocab", "uniq": "token_id", "backend": "parquet", "path": "vectors.parquet"}
        },
        "embed_train": {
            "train_pairs": {
                "dataset": "train_pairs",
                "group_column": "kind",
                "center_column": "center_token_id",
                "context_column": "context_token_id",
                "count_column": column,
            },
            "vocab_counts": {"dataset": "vocabulary_counts", "token_column": "token_id", "count_column": "count"},
        },
    }
    note = "" if baskets else "# Tokens are subsampled as their pairs are made. Leave embed_subsample at 0.\n"
    return note + yaml.safe_dump(tree, sort_keys=False)
