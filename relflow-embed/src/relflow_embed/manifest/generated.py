"""The manifest that `make_pairs` writes beside its counts."""

import yaml

FILES = ("pairs.parquet", "counts.parquet", "manifest.drtml")
HEADING = "# Written by relflow embed, which replaces this file when it counts into this folder again.\n"

#: Retail's baskets through September: a hit rate at 10 on October's of .124, against .118 with 5 epochs at 0.012.
#: Through August and updated with September, the mean cosine with the old vectors and the hit rate on October are
#: .99 and .114 at an update rate of 0.0002, .97 and .117 at 0.0005, and .87 and .113 at 0.002.
_FOR_BASKETS = {
    "embed_epochs": 15,
    "embed_negative_samples": 20,
    "embed_score_offset": 3,
    "embed_learning_rate": 0.004,
    "embed_update_learning_rate": 0.0005,
}

#: Held-out analogies: .088, against .081 with 5 epochs. A small text gets 2,000 updates a token in all.
_FOR_WINDOWS = {"embed_epochs": 8, "embed_min_token_updates": 250}


def manifest_text(kind: str, token: str, min_count: int, seed: int, *, baskets: bool) -> str:
    """`token` is the ids' Arrow type. Baskets train on their `weight`, and windows on their `count`."""
    column = "weight" if baskets else "count"
    ids = {"kind": "string", "center_token_id": token, "context_token_id": token}
    compute = {
        "embedding_method": "sgns_v1",
        "embed_kinds": [kind],
        "embed_dim": 128,
        "embed_seed": seed,
        "embed_subsample": 0,
        "embed_min_token_count": min_count,
        **(_FOR_BASKETS if baskets else _FOR_WINDOWS),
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
    return HEADING + note + yaml.safe_dump(tree, sort_keys=False)
