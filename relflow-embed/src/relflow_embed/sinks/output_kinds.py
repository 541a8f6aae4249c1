"""How `relflow embed` knows each file that it wrote, in any release, from a user's own, which it never replaces."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import relflow as rf
from relflow_data.output_kinds import OutputKind
from relflow_data.outputs import is_replaceable
from relflow_embed.errors import SinkError
from relflow_embed.manifest.generated import FILES, HEADING, manifest_text

#: In the metadata of the pairs and the counts. Their columns alone could be those of a table made elsewhere.
MARK = {b"written_by": b"relflow-embed"}

_NEIGHBORS = ["token", "rank", "neighbor", "similarity"]


def check(path: Path, kind: OutputKind, failure: type[rf.RelflowError] = SinkError) -> None:
    if not is_replaceable(path, kind):
        raise failure(
            f"{path} exists and is not {kind.description}, so it stays. Move or delete it, or write to another place."
        )


def _is_manifest(path: Path, head: bytes) -> bool:
    return head.startswith(HEADING.strip().encode()) or (b"drtml" in head and bool(_earlier_inputs(path)))


def _earlier_inputs(manifest: Path) -> dict[str, set[str]]:
    """The columns of each input file, if a release that marked nothing generated this manifest."""
    tree = yaml.safe_load(text := manifest.read_text(encoding="utf-8"))
    token, kind = tree["inputs"]["vocabulary_counts"]["columns"]["token_id"], tree["step"].removesuffix("_vectors")
    made = (yaml.safe_load(manifest_text(kind, token, 1, 0, baskets=baskets)) for baskets in (False, True))
    if text.startswith(HEADING) or kind not in ("word", "item") or all(tree["inputs"] != m["inputs"] for m in made):
        return {}
    return {each["path"]: {"count", *each["columns"]} for each in tree["inputs"].values()}


def _is_counts(path: Path, head: bytes) -> bool:
    if not head.startswith(b"PAR1"):
        return False
    if MARK.items() <= (pq.read_metadata(path).metadata or {}).items():
        return True
    return set(pq.read_schema(path).names) == _earlier_inputs(path.with_name(FILES[2]))[path.name]


def _is_snapshot(path: Path, head: bytes) -> bool:
    if not head.startswith(b"PAR1"):
        return False
    run, _, vector = pq.read_schema(path)
    return (run.name, vector.name) == ("run_id", "vector") and pa.types.is_fixed_size_list(vector.type)


def _is_checkpoint(path: Path, head: bytes) -> bool:
    """By the name of the zip file's first member, so that a checkpoint that was cut short counts too."""
    return head.startswith(b"PK") and head[30:39] == b"table.npy"


def _is_neighbors(path: Path, head: bytes) -> bool:
    headers = (_NEIGHBORS, [*_NEIGHBORS, "name", "neighbor_name"])
    if path.suffix.lower() == ".csv":
        return head.splitlines()[0].decode() in (",".join(f'"{name}"' for name in names) for names in headers)
    return head.startswith(b"PAR1") and pq.read_schema(path).names in headers


def _is_word2vec(path: Path, head: bytes) -> bool:
    """word2vec's format has no room for a mark, so this goes by how the first rows are spelled.

    Other tools write fewer digits than nine. In binary, gensim ends no row with a newline, and word2vec itself starts
    with the token `</s>`.
    """
    tokens, dim = map(int, head.splitlines()[0].split())
    with path.open("rb") as file:
        file.readline()
        rows, body = min(tokens, 8), file.read(2**20)
    if rows < 1 or dim < 1:
        return False
    if re.match(rb"(?!</s> )(?:[^ \n]* .{%d}\n){%d}" % (4 * dim, rows), body, re.DOTALL) and not _is_text(body):
        return True
    numbers = [number for line in body.split(b"\n")[:rows] for number in line.split(b" ")[1:]]
    return len(numbers) == rows * dim and all(b"%.9g" % np.float32(float(each)) == each for each in numbers)


def _is_text(body: bytes) -> bool:
    return re.match(rb"[^ ]*( [-+.e0-9]+)+\n", body) is not None


COUNTS = OutputKind("counts that `relflow embed` made", _is_counts)
MANIFEST = OutputKind("a manifest that `relflow embed` wrote", _is_manifest)
SNAPSHOT = OutputKind("a snapshot of vectors", _is_snapshot)
CHECKPOINT = OutputKind("a checkpoint of `relflow embed`", _is_checkpoint)
NEIGHBORS = OutputKind("neighbours that `relflow embed` listed", _is_neighbors)
WORD2VEC = OutputKind("vectors that `relflow embed` exported", _is_word2vec)
