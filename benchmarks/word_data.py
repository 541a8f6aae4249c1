"""What the embedding benchmark makes from its text: pairs as another tool would count them, and validation data."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml

from relflow_embed.manifest.generated import manifest_text

WINDOW = 5
ENDINGS = ("s", "ed", "ing", "ly", "er", "ness")


def outside_pairs(text: Path, folder: Path) -> Path:
    """Count windows as word2vec weighs them, with no subsampling, and write a manifest that has no settings."""
    lines = pc.utf8_split_whitespace(pa.array(text.read_text().splitlines()))
    coded, line = lines.flatten().dictionary_encode(), pc.list_parent_indices(lines).to_numpy()
    words, numbers = coded.dictionary, coded.indices.to_numpy().astype(np.int64)
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table({"token_id": words, "count": np.bincount(numbers)}), folder / "counts.parquet")
    met = []
    for distance in range(1, WINDOW + 1):
        together = line[:-distance] == line[distance:]
        left, right = numbers[:-distance][together], numbers[distance:][together]
        met += [(a * len(words) + b) * 8 + WINDOW + 1 - distance for a, b in ((left, right), (right, left))]
    keys, nearness = np.divmod(np.sort(np.concatenate(met)), 8)
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    centres, contexts = np.divmod(keys[starts], len(words))
    pairs = {
        "kind": pa.repeat("word", len(starts)),
        "center_token_id": words.take(centres),
        "context_token_id": words.take(contexts),
        "count": np.add.reduceat(nearness, starts) / WINDOW,
    }
    pq.write_table(pa.table(pairs), folder / "pairs.parquet")
    tree = yaml.safe_load(manifest_text("word", "string", 5, 0, baskets=False))
    tree["params"]["compute"] = {"embedding_method": "sgns_v1", "embed_kinds": ["word"]}
    (folder / "manifest.drtml").write_text(yaml.safe_dump(tree))
    return folder / "manifest.drtml"


def validation_analogies(text: Path, path: Path) -> Path:
    """Write questions such as `oak oaks elm elms`, made by rule from words that none of the three test sets has."""
    from gensim.test.utils import datapath

    tests = ("wordsim353.tsv", "simlex999.txt", "questions-words.txt")
    tested = {word for name in tests for word in Path(datapath(name)).read_text().lower().split()}
    counts = Counter(text.read_text().split())
    words = {word for word, count in counts.items() if count >= 20 and len(word) > 3} - tested
    rng, lines = np.random.default_rng(0), []
    for ending in ENDINGS:
        stems = sorted(word for word in words if word + ending in words)
        lines.append(f": {ending}")
        for _ in range(1000):
            a, b = rng.choice(stems, 2, replace=False)
            lines.append(f"{a} {a}{ending} {b} {b}{ending}")
    path.write_text("\n".join(lines))
    return path
