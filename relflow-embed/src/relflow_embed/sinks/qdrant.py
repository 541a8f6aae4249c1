"""A snapshot in Qdrant. Each run fills a new collection, and an alias with the manifest's name then moves to it."""

import json
import logging
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from relflow_embed.errors import SinkError, optional, without_credentials
from relflow_embed.manifest.spec import QdrantOutput
from relflow_embed.sinks.parquet import check_writable

# A server takes 32 MiB in a request unless it is told otherwise.
REQUEST_BYTES = 8 << 20
# The most that JSON spends on one number with its comma, and on a point's id and punctuation.
NUMBER_BYTES, POINT_BYTES = 26, 64
TIMEOUT_SECONDS = 60
# On a server, a younger collection without an alias may be the upload of a run that is still going.
ABANDONED_SECONDS = 24 * 3600

logger = logging.getLogger("relflow.embed")


def place(output: QdrantOutput) -> str:
    where = without_credentials(output.url) if output.url else output.path
    return f"Qdrant collection {output.collection!r} at {where}"


def check(output: QdrantOutput) -> None:
    optional("qdrant_client", "qdrant")
    _api_key(output)
    if not re.fullmatch(r'[^<>:"/\\|?*#%\x00-\x1f]+', output.collection) or len(output.collection.encode()) > 200:
        raise SinkError(f"Cannot name a {place(output)}. Use up to 200 letters, digits, hyphens and underscores.")
    if output.path is not None:
        check_writable(output.path)
        if not output.path.exists():
            return
    try:
        with closing(_connect(output)) as client:
            taken = output.collection in _collections(client)
            aliased = _aliases(client).get(output.collection)
    except Exception as error:
        remedy = "Close any other client of that folder." if output.path else "Check the url, the key and the server."
        raise SinkError(f"Cannot open the {place(output)}: {error}. {remedy}") from error
    if taken:
        raise SinkError(
            f"The {place(output)} exists and is not an alias, so it cannot be replaced in one step. "
            "Choose another name for the output's collection, or delete that one."
        )
    if aliased is not None and not _match_run_name(output, aliased):
        raise SinkError(
            f"The {place(output)} is an alias of {aliased!r}, which no run wrote, so it is left as it is. "
            "Choose another name for the output's collection, or delete that alias."
        )


def _match_run_name(output: QdrantOutput, name: str) -> re.Match[str] | None:
    """A match, with the time of its making, if a run gave a collection this name."""
    return re.fullmatch(rf"{re.escape(output.collection)}--(\d+)-[0-9a-f]{{8}}", name)


def write(output: QdrantOutput, run_id: str, ids: pa.Array, vectors: np.ndarray) -> None:
    models = optional("qdrant_client.models", "qdrant")
    alias = output.collection
    fresh = f"{alias}--{int(time.time())}-{uuid.uuid4().hex[:8]}"
    payloads = [{"run_id": run_id, output.uniq: token} for token in ids.to_pylist()]
    with closing(_connect(output)) as client:
        try:
            # A cosine collection would store the vectors scaled to length one.
            client.create_collection(fresh, models.VectorParams(size=vectors.shape[1], distance=models.Distance.DOT))
            for start, stop in _batches(payloads, vectors.shape[1]):
                # A point's id is unsigned, so it is the row, and the token's id is in the payload.
                points = models.Batch(
                    ids=list(range(start, stop)), vectors=vectors[start:stop].tolist(), payloads=payloads[start:stop]
                )
                client.upsert(fresh, points, wait=True)
            if (stored := client.count(fresh, exact=True).count) != len(vectors):
                raise SinkError(f"it stored {stored} of {len(vectors)} points")
            previous = _aliases(client).get(alias)
        except BaseException:
            with suppress(Exception):
                client.delete_collection(fresh)
            raise
        # A switch whose answer is lost may have happened all the same, so from here on `fresh` is never deleted.
        switch = [models.CreateAliasOperation(create_alias=models.CreateAlias(collection_name=fresh, alias_name=alias))]
        if previous is not None:
            switch.insert(0, models.DeleteAliasOperation(delete_alias=models.DeleteAlias(alias_name=alias)))
        client.update_collection_aliases(switch)
        try:
            _delete_old(client, output, previous)
        except Exception as error:
            reason = without_credentials(str(error))
            logger.warning("The %s is written, but older ones remain until a later run: %s", place(output), reason)


def read(output: QdrantOutput) -> tuple[pa.Array, np.ndarray]:
    optional("qdrant_client", "qdrant")
    missing = SinkError(f"There is no {place(output)}. Check the name, or train first.")
    if output.path is not None and not output.path.is_dir():
        raise missing
    tokens: list[int | str] = []
    pages = []
    try:
        with closing(_connect(output)) as client:
            # Resolved once, so that a switch in the meantime cannot mix two runs.
            name = _aliases(client).get(output.collection)
            if name is None:
                raise missing
            offset = 0
            while offset is not None:
                points, offset = client.scroll(name, limit=4096, offset=offset, with_payload=True, with_vectors=True)
                if any(output.uniq not in point.payload for point in points):
                    raise SinkError(f"The {place(output)} has no {output.uniq!r}. Give the uniq that it was made with.")
                tokens += [point.payload[output.uniq] for point in points]
                pages.append(np.array([point.vector for point in points], dtype=np.float32))
    except SinkError:
        raise
    except Exception as error:
        raise SinkError(f"Cannot read the {place(output)}: {error}. Check that it is reachable and free.") from error
    unsigned = any(isinstance(token, int) and token >= 1 << 63 for token in tokens)
    return pa.array(tokens, pa.uint64() if unsigned else None), np.concatenate(pages)


def _api_key(output: QdrantOutput) -> str | None:
    if output.api_key_env is None:
        return None
    if key := os.environ.get(output.api_key_env, "").strip():
        return key
    raise SinkError(f"The output's api_key_env names {output.api_key_env}, which is not set. Set it to the API key.")


def _connect(output: QdrantOutput) -> Any:
    client = optional("qdrant_client", "qdrant").QdrantClient
    if output.path is not None:
        return client(path=str(output.path))
    if not output.url:
        raise SinkError("the output has neither a path nor a url")
    # Without port=None, the client adds a port of its own to a URL that names none.
    return client(
        url=output.url, port=None, api_key=_api_key(output), timeout=TIMEOUT_SECONDS, check_compatibility=False
    )


def _collections(client: Any) -> list[str]:
    return [collection.name for collection in client.get_collections().collections]


def _aliases(client: Any) -> dict[str, str]:
    return {alias.alias_name: alias.collection_name for alias in client.get_aliases().aliases}


def _batches(payloads: list[dict[str, Any]], dim: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows whose requests stay within `REQUEST_BYTES`."""
    start = used = 0
    for row, payload in enumerate(payloads):
        size = dim * NUMBER_BYTES + POINT_BYTES + len(json.dumps(payload))
        if used and used + size > REQUEST_BYTES:
            yield start, row
            start, used = row, 0
        used += size
    yield start, len(payloads)


def _delete_old(client: Any, output: QdrantOutput, previous: str | None) -> None:
    """Delete the replaced snapshot and what killed runs left, but nothing that an alias names or that is not ours."""
    for name in set(_collections(client)) - set(_aliases(client).values()):
        match = _match_run_name(output, name)
        if match and (name == previous or output.path or time.time() - int(match[1]) > ABANDONED_SECONDS):
            client.delete_collection(name)
