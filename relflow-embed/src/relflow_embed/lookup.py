"""Reading a snapshot: a token's neighbours, and word2vec's file format."""

import difflib
import re
import unicodedata
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

import relflow as rf
from relflow_embed.errors import SinkError
from relflow_embed.manifest import compile_manifest
from relflow_embed.sinks import read_snapshot
from relflow_embed.spec import ParquetOutput, QdrantOutput

Snapshot = str | PathLike[str] | ParquetOutput | QdrantOutput

# What would end a token early, and a percent sign that would read as an escape.
UNSAFE = re.compile(r"[\s\x00]|%(?=[0-9A-Fa-f]{2})")


def _located(snapshot: Snapshot) -> Path | ParquetOutput | QdrantOutput:
    if isinstance(snapshot, ParquetOutput | QdrantOutput):
        return snapshot
    path = Path(snapshot)
    return compile_manifest(path).output if path.suffix in (".drtml", ".yaml", ".yml") else path


def neighbors(snapshot: Snapshot, token: str | int, top: int = 10) -> list[dict[str, Any]]:
    """The `top` other tokens by cosine similarity, nearest first. `snapshot` may be the manifest that wrote it."""
    if top < 1:
        raise rf.DataError(f"top is {top}. Ask for at least 1.")
    ids, vectors = read_snapshot(_located(snapshot))
    tokens = ids.to_pylist()
    names = [str(each) for each in tokens]
    name = str(token) if str(token) in names else unicodedata.normalize("NFC", str(token))
    if name not in names:
        close = difflib.get_close_matches(name, names)
        hint = f"Did you mean one of {close}?" if close else f"Its tokens look like {tokens[:3]}."
        raise rf.DataError(f"The snapshot has no token {token!r}; it may be below the minimum count. {hint}")
    row = names.index(name)
    norms = np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)
    scores = vectors @ (vectors[row] / norms[row]) / norms
    order = np.argsort(-scores, kind="stable")
    return [{"token": tokens[other], "similarity": float(scores[other])} for other in order[order != row][:top]]


def export(snapshot: Snapshot, out: str | PathLike[str], *, binary: bool = False) -> dict[str, Any]:
    """Write word2vec format. Whitespace in a token is percent-encoded, which `urllib.parse.unquote` undoes."""
    source, target = _located(snapshot), Path(out).absolute()
    for read in (snapshot, getattr(source, "path", None)):
        if isinstance(read, str | PathLike) and target.resolve().is_relative_to(Path(read).resolve()):
            raise SinkError(f"{target}: the export would overwrite what it reads. Choose another file.")
    if target.suffix in (".gz", ".bz2", ".xz"):
        raise SinkError(f"{target}: an export is not compressed. Drop {target.suffix}, and compress it afterwards.")
    ids, vectors = read_snapshot(source)
    escaped, numbers = 0, " ".join(["%.9g"] * vectors.shape[1])
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SinkError(f"{target}: cannot be written ({error.strerror}). Name a file in a writable folder.") from error
    with rf.replacing(target, SinkError) as partial, partial.open("wb") as file:
        file.write(f"{len(vectors)} {vectors.shape[1]}\n".encode())
        for token, vector in zip(ids.to_pylist(), vectors, strict=True):
            name, changes = UNSAFE.subn(lambda match: quote(match[0]), str(token))
            escaped += changes > 0
            values = vector.astype("<f4").tobytes() if binary else (numbers % tuple(vector.tolist())).encode()
            file.write(name.encode() + b" " + values + b"\n")
    return {"path": str(target), "tokens": len(vectors), "dim": vectors.shape[1], "escaped_tokens": escaped}
