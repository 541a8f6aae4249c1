"""Tells the files that relflow-embed wrote, in any release, from a user's own, which it never replaces."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import relflow as rf
from relflow_embed.errors import SinkError
from relflow_embed.manifest.generated import FILES, HEADING, manifest_text

#: In the metadata of the pairs and the counts. Their columns alone could be those of a table made elsewhere.
MARK = {b"written_by": b"relflow-embed"}

_NEIGHBORS = ["token", "rank", "neighbor", "similarity"]
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


def check(path: Path, is_ours: Callable[[Path], bool], failure: type[rf.RelflowError] = SinkError) -> None:
    """Refuse to replace a file that `is_ours` does not know. An empty file, a pipe or a device has nothing to lose."""
    with suppress(OSError, ValueError, LookupError, TypeError, pa.ArrowException, yaml.YAMLError):
        if not path.is_file() or not path.stat().st_size or _DESCRIPTOR.fullmatch(str(path)) or is_ours(path):
            return
    raise failure(
        f"{path} exists, and is not what relflow embed writes there, so it is left as it is. "
        "Move or delete it, or write somewhere else."
    )


def check_counted(folder: Path) -> None:
    """Refuse a folder whose pairs, counts or manifest `make_pairs` did not write."""
    for name, is_ours in zip(FILES, (_is_counted, _is_counted, _is_manifest), strict=True):
        check(folder / name, is_ours, rf.DataError)


def _is_manifest(path: Path) -> bool:
    return path.read_text(encoding="utf-8").startswith(HEADING) or bool(_earlier_inputs(path))


def _earlier_inputs(manifest: Path) -> dict[str, set[str]]:
    """The columns of each input file, if a release that marked nothing generated this manifest."""
    tree = yaml.safe_load(text := manifest.read_text(encoding="utf-8"))
    token, kind = tree["inputs"]["vocabulary_counts"]["columns"]["token_id"], tree["step"].removesuffix("_vectors")
    made = (yaml.safe_load(manifest_text(kind, token, 1, 0, baskets=baskets)) for baskets in (False, True))
    if text.startswith(HEADING) or kind not in ("word", "item") or all(tree["inputs"] != m["inputs"] for m in made):
        return {}
    return {each["path"]: {"count", *each["columns"]} for each in tree["inputs"].values()}


def _is_counted(path: Path) -> bool:
    if MARK.items() <= (pq.read_metadata(path).metadata or {}).items():
        return True
    return set(pq.read_schema(path).names) == _earlier_inputs(path.with_name(FILES[2]))[path.name]


def is_snapshot(path: Path) -> bool:
    run, _, vector = pq.read_schema(path)
    return (run.name, vector.name) == ("run_id", "vector") and pa.types.is_fixed_size_list(vector.type)


def is_checkpoint(path: Path) -> bool:
    """By the name of the zip file's first member, so that a checkpoint that was cut short counts too."""
    with path.open("rb") as file:
        head = file.read(39)
    return head.startswith(b"PK") and head[30:] == b"table.npy"


def is_neighbors(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        with path.open("rb") as file:
            names = file.readline(200).decode().strip().split(",")
        return names in ([f'"{name}"' for name in _NEIGHBORS + more] for more in ([], ["name", "neighbor_name"]))
    return pq.read_schema(path).names in (_NEIGHBORS, [*_NEIGHBORS, "name", "neighbor_name"])


def is_export(path: Path) -> bool:
    """word2vec's format has no room for a mark, so this goes by how the first rows are spelled.

    Other tools write fewer digits than nine. In binary, gensim ends no row with a newline, and word2vec itself starts
    with the token `</s>`.
    """
    with path.open("rb") as file:
        tokens, dim = map(int, file.readline(50).split())
        rows, body = min(tokens, 8), file.read(2**20)
    if rows < 1 or dim < 1:
        return False
    if re.match(rb"(?!</s> )(?:[^ \n]* .{%d}\n){%d}" % (4 * dim, rows), body, re.DOTALL) and not _is_text(body):
        return True
    numbers = [number for line in body.split(b"\n")[:rows] for number in line.split(b" ")[1:]]
    return len(numbers) == rows * dim and all(b"%.9g" % np.float32(float(each)) == each for each in numbers)


def _is_text(body: bytes) -> bool:
    return re.match(rb"[^ ]*( [-+.e0-9]+)+\n", body) is not None
