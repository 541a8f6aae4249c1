"""What `relflow_embed` makes public."""

import relflow_embed

# A name may join this list. None may leave it, since programs depend on it.
PUBLIC = [
    "EmbedTrainModeSpec",
    "EmbedTrainStats",
    "ManifestError",
    "SinkError",
    "compile_manifest",
    "evaluate",
    "evaluate_analogies",
    "evaluate_similarity",
    "fit",
    "make_pairs",
    "neighbors",
    "read_snapshot",
    "run_embed_train",
    "write_neighbors",
]


def test_public_names_are_pinned_and_resolve():
    assert [getattr(relflow_embed, name).__name__ for name in relflow_embed.__all__] == PUBLIC
