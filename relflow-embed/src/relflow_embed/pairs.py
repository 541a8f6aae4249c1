"""Co-occurrence counts, and a manifest that trains on them, from text or from baskets."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import IO, Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from numpy.typing import NDArray

import relflow as rf
from relflow_embed import passages
from relflow_embed.passages import BREAK, Numbers

CHUNK = 2**20
MEMORY = "512MB"
FILES = ("pairs.parquet", "counts.parquet", "manifest.drtml")
WINDOW, SUBSAMPLE, PASSES, PARTNERS = 5, 1e-4, 2, 100

# Two arrays of token numbers, and a whole-number weight: sums are then exact in whatever order they are taken.
Pairs = Iterator[tuple[Numbers, Numbers, int]]


def _replay(spool: IO[bytes], sizes: list[int]) -> Iterator[Numbers]:
    spool.seek(0)
    for size in sizes:
        yield np.frombuffer(spool.read(4 * size), np.int32)


def _windows(chunks: Iterator[Numbers], keep: NDArray[np.float64], window: int, rng: np.random.Generator) -> Pairs:
    """Drop tokens first, so that a window reaches across those that were dropped."""
    tail = np.empty(0, np.int32)
    for chunk in chunks:
        numbers = np.concatenate([tail, chunk[rng.random(len(chunk)) < keep[chunk]]])
        lines = np.cumsum(numbers == BREAK)
        for distance in range(1, min(window, len(numbers) - 1) + 1):
            start = max(len(tail), distance)
            before = slice(start - distance, -distance)
            together = (lines[before] == lines[start:]) & (numbers[before] != BREAK)
            yield numbers[before][together], numbers[start:][together], window + 1 - distance
        tail = numbers[-window:]


def _partners(chunks: Iterator[Numbers], keep: NDArray[np.float64], limit: int, rng: np.random.Generator) -> Pairs:
    """Seat each basket in a ring at random and pair an item with the `limit` nearest: in a small one, with all."""
    for chunk in chunks:
        kept = (chunk != BREAK) & (keep[chunk] > 0)
        owners = np.cumsum(chunk == BREAK)[kept]
        numbers = chunk[kept][np.lexsort((rng.random(len(owners)), owners))]
        size, first, at = np.bincount(owners)[owners], np.searchsorted(owners, owners), np.arange(len(owners))
        for distance in range(1, limit // 2 + 1):
            # Two items that face each other would meet twice, so only the first half of the ring reaches across.
            more = (size > 2 * distance) | ((size == 2 * distance) & (at - first < distance))
            size, first, at = size[more], first[more], at[more]
            if not len(at):
                break
            yield numbers[at], numbers[first + (at - first + distance) % size], 1


def _grouped(pairs: Pairs, scratch: Path) -> Iterator[pa.RecordBatch]:
    """The total weight of each unordered pair, sorted."""
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "memory_limit": MEMORY,
        "temp_directory": str(scratch / "spill"),
        "preserve_insertion_order": False,
        "threads": 2,
    }
    with duckdb.connect(config=config) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute("CREATE TABLE seen (pair BIGINT, weight SMALLINT)")
        for left, right, weight in pairs:
            keys = np.minimum(left, right).astype(np.int64) << 32 | np.maximum(left, right)
            connection.register("chunk", pa.table({"pair": keys}))
            connection.execute("INSERT INTO seen SELECT pair, ? FROM chunk", [weight])
        query = "SELECT pair, sum(weight)::BIGINT AS weight FROM seen GROUP BY pair ORDER BY pair"
        result = connection.sql(query)
        # DuckDB 1.5 renamed this method.
        yield from (getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader)(CHUNK // 4)


def _write_pairs(batches: Iterator[pa.RecordBatch], tokens: pa.Array, kind: str, unit: int, path: Path) -> int:
    schema = pa.schema(
        {"kind": pa.string(), "center_token_id": tokens.type, "context_token_id": tokens.type, "count": pa.float64()}
    )
    rows = 0
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batches:
            low, high = np.divmod(batch["pair"].to_numpy(), 2**32)
            apart = low != high
            # A token beside itself has one row, which holds both directions.
            counts = batch["weight"].to_numpy() * np.where(apart, 1, 2) / unit
            counts = np.concatenate([counts, counts[apart]])
            centers, contexts = np.concatenate([low, high[apart]]), np.concatenate([high, low[apart]])
            columns = [pa.repeat(kind, len(counts)), tokens.take(centers), tokens.take(contexts), pa.array(counts)]
            writer.write_table(pa.table(columns, schema=schema))
            rows += len(counts)
    return rows


def _manifest(kind: str, token: str, min_count: int, seed: int) -> str:
    compute = {
        "embedding_method": "sgns_v1",
        "embed_kinds": [kind],
        "embed_dim": 128,
        "embed_epochs": 5,
        "embed_seed": seed,
        "embed_subsample": 0,
        "embed_min_token_count": min_count,
    }
    tree = {
        "drtml": 4,
        "step": f"{kind}_vectors",
        "execution": {"entry": "relflow_embed:run_embed_train"},
        "params": {"compute": compute, "runtime": {"parallelism": {"backend": "inprocess", "workers": 1}}},
        "inputs": {
            "train_pairs": {
                "path": FILES[0],
                "columns": {"kind": "string", "center_token_id": token, "context_token_id": token, "count": "float64"},
                "group_by": ["kind", "center_token_id", "context_token_id"],
                "sum_columns": ["count"],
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
                "count_column": "count",
            },
            "vocab_counts": {"dataset": "vocabulary_counts", "token_column": "token_id", "count_column": "count"},
        },
    }
    note = "# Words are subsampled as their pairs are made. Leave embed_subsample at 0.\n" if kind == "word" else ""
    return note + yaml.safe_dump(tree, sort_keys=False)


def _within(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise rf.DataError(f"{name} is {value!r}. Give a number from {low:,} to {high:,}.")


def _chances(counts: NDArray[np.int64], min_count: int, subsample: float) -> NDArray[np.float64]:
    """The chance that each token is kept, and last, where `BREAK` indexes it, that a break is."""
    keep = (counts >= min_count).astype(np.float64)
    if subsample:
        ratio = subsample * (counts @ keep) / counts
        keep *= np.sqrt(ratio) + ratio
    return np.append(keep, 1.0)


def make_pairs(
    source: str | PathLike[str] | pa.Table,
    out_dir: str | PathLike[str],
    *,
    column: str | Sequence[str] | None = None,
    min_count: int = 5,
    window: int = WINDOW,
    subsample: float = SUBSAMPLE,
    passes: int = PASSES,
    max_partners: int = PARTNERS,
    seed: int = 0,
) -> dict[str, Any]:
    """Write pairs.parquet, counts.parquet and manifest.drtml into `out_dir`, and return a summary.

    Without `column`, `source` is a text file. With it, `source` is a Parquet file, a folder of them or a table,
    and the distinct items of each innermost list on that path are a basket.
    """
    _within("min_count", min_count, 1, 2**62)
    _within("window", window, 1, 1000)
    _within("subsample", subsample, 0, 1)
    _within("passes", passes, 1, 100)
    _within("max_partners", max_partners, 2, 10_000)
    _within("seed", seed, 0, 2**63 - 1)
    out = Path(out_dir).absolute()
    if not isinstance(source, pa.Table):
        source = Path(source)
        if any((out / name).resolve().is_relative_to(source.resolve()) for name in (*FILES, "vectors.parquet")):
            raise rf.DataError(f"{out}: writing there would change the source {source}. Choose another folder.")
    lexicon = passages.Lexicon("\0" if column is None else None)
    rng = np.random.default_rng(seed)
    pair: Callable[[Iterator[Numbers], NDArray[np.float64], int, np.random.Generator], Pairs]
    if column is None:
        if not isinstance(source, Path) or max_partners != PARTNERS:
            raise rf.DataError("A table and max_partners are for baskets. Name their items with column.")
        chunks, pair, reach, kind, unit = passages.words(source, lexicon), _windows, window, "word", window
        passes = passes if subsample else 1
    else:
        if (window, subsample, passes) != (WINDOW, SUBSAMPLE, PASSES):
            raise rf.DataError("window, subsample and passes are for text. Leave them out when you give a column.")
        path = tuple(column.split(".") if isinstance(column, str) else column) or ("",)
        chunks, pair, reach, kind, unit = passages.baskets(source, path, lexicon), _partners, max_partners, "item", 1
        passes, subsample = 1, 0
    name = source if isinstance(source, Path) else "The table"
    try:
        out.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # No file takes its place until all three are written.
            partials = [stack.enter_context(rf.replacing(out / file, rf.DataError)) for file in FILES]
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".pairs-", dir=out)))
            spool = stack.enter_context(tempfile.TemporaryFile(dir=out))
            counts, sizes = np.zeros(0, np.int64), []
            for chunk in chunks:
                spool.write(chunk.tobytes())
                sizes.append(len(chunk))
                found = np.bincount(chunk[chunk != BREAK], minlength=len(counts))
                found[: len(counts)] += counts
                counts = found
            if not len(counts):
                raise rf.DataError(f"{name} has no tokens. Check that it is the right source.")
            if counts.max() < min_count:
                raise rf.DataError(
                    f"{name}: no token occurs {min_count} times. Lower min_count to {counts.max()} or less."
                )
            tokens, keep = lexicon.tokens(), _chances(counts, min_count, subsample)
            drawn = (part for _ in range(passes) for part in pair(_replay(spool, sizes), keep, reach, rng))
            rows = _write_pairs(_grouped(drawn, scratch), tokens, kind, unit * passes, partials[0])
            if not rows:
                fix = "min_count, or set subsample to 0" if subsample else "min_count"
                raise rf.DataError(f"{name}: no line or basket keeps two tokens, so there are no pairs. Lower {fix}.")
            pq.write_table(pa.table({"token_id": tokens, "count": counts}), partials[1])
            partials[2].write_text(_manifest(kind, str(tokens.type), min_count, seed), encoding="utf-8")
    except (OSError, duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise rf.DataError(f"{out}: cannot be written ({error}). Choose a writable folder with more room.") from error
    return {
        "manifest": str(out / FILES[2]),
        "tokens": int(counts.sum()),
        "vocabulary_size": int((counts >= min_count).sum()),
        "pairs": rows,
    }
