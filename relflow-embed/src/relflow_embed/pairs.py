"""Co-occurrence counts, and a manifest that trains on them, from text or from baskets."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_embed import passages
from relflow_embed.counting import Corpus, count_baskets, count_windows
from relflow_embed.manifest.generated import FILES, manifest_text
from relflow_embed.passages import BREAK, Numbers

WINDOW, SUBSAMPLE, PASSES, PARTNERS = 5, 1e-4, 2, 100


def _replay(spool: IO[bytes], sizes: list[int]) -> Iterator[Numbers]:
    spool.seek(0)
    for size in sizes:
        yield np.frombuffer(spool.read(4 * size), np.int32)


def _within(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise rf.DataError(f"{name} is {value!r}. Give a number from {low:,} to {high:,}.")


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
    if column is None:
        if not isinstance(source, Path) or max_partners != PARTNERS:
            raise rf.DataError("A table and max_partners are for baskets. Name their items with column.")
        chunks, kind = passages.words(source, lexicon), "word"
    else:
        if (window, subsample, passes) != (WINDOW, SUBSAMPLE, PASSES):
            raise rf.DataError("window, subsample and passes are for text. Leave them out when you give a column.")
        path = tuple(column.split(".") if isinstance(column, str) else column) or ("",)
        chunks, kind, subsample = passages.baskets(source, path, lexicon), "item", 0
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
            tokens = lexicon.tokens()
            corpus = Corpus(kind, lambda: _replay(spool, sizes), tokens, counts, min_count)
            if column is None:
                rows = count_windows(
                    corpus, partials[0], scratch, window=window, subsample=subsample, passes=passes, seed=seed
                )
            else:
                rows = count_baskets(corpus, partials[0], scratch, max_partners=max_partners, seed=seed)
            if not rows:
                fix = "min_count, or set subsample to 0" if subsample else "min_count"
                raise rf.DataError(f"{name}: no line or basket keeps two tokens, so there are no pairs. Lower {fix}.")
            pq.write_table(pa.table({"token_id": tokens, "count": counts}), partials[1])
            manifest = manifest_text(kind, str(tokens.type), min_count, seed, baskets=column is not None)
            partials[2].write_text(manifest, encoding="utf-8")
    except OSError as error:
        raise rf.DataError(f"{out}: cannot be written ({error}). Choose a writable folder with more room.") from error
    return {
        "manifest": str(out / FILES[2]),
        "tokens": int(counts.sum()),
        "vocabulary_size": int((counts >= min_count).sum()),
        "pairs": rows,
    }
