"""A snapshot exported in word2vec's text or binary format, which gensim loads."""

import re
from os import PathLike
from typing import Any
from urllib.parse import quote

from relflow_embed.errors import SinkError
from relflow_embed.sinks import output_kinds
from relflow_embed.sinks.snapshot import Source, read_snapshot, replacing, target_of

# What would end a token early, and a percent sign that would read as an escape.
UNSAFE = re.compile(r"[\s\x00]|%(?=[0-9A-Fa-f]{2})")


def export(snapshot: Source, out: str | PathLike[str], *, binary: bool = False) -> dict[str, Any]:
    """Write word2vec format. Whitespace in a token is percent-encoded, which `urllib.parse.unquote` undoes."""
    target = target_of(out, snapshot)
    if target.suffix in (".gz", ".bz2", ".xz"):
        raise SinkError(f"{target}: an export is not compressed. Drop {target.suffix}, and compress it afterwards.")
    output_kinds.check(target, output_kinds.WORD2VEC)
    ids, vectors = read_snapshot(snapshot)
    escaped, numbers = 0, " ".join(["%.9g"] * vectors.shape[1])
    with replacing(target) as partial, partial.open("wb") as file:
        file.write(f"{len(vectors)} {vectors.shape[1]}\n".encode())
        for token, vector in zip(ids.to_pylist(), vectors, strict=True):
            name, changes = UNSAFE.subn(lambda match: quote(match[0]), str(token))
            escaped += changes > 0
            values = vector.astype("<f4").tobytes() if binary else (numbers % tuple(vector.tolist())).encode()
            file.write(name.encode() + b" " + values + b"\n")
    return {"path": str(target), "tokens": len(vectors), "dim": vectors.shape[1], "escaped_tokens": escaped}
