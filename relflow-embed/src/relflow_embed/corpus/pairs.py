"""Co-occurrence counts, and a manifest that trains on them, from text, sequences or baskets."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_data import Dialect
from relflow_data.locations import asking_once, local_only
from relflow_embed.corpus import MAX_PARTNERS, MIN_COUNT, PASSES, SUBSAMPLE, WINDOW
from relflow_embed.corpus.counts import Corpus, count_baskets, count_windows
from relflow_embed.corpus.passages import BREAK, Numbers, as_id_type
from relflow_embed.corpus.sources import Names, Source
from relflow_embed.manifest.generated import FILES, manifest_text
from relflow_embed.sinks import output_kinds

#: The default subsample thins out no token for being more frequent than this count, which is 1e-4 of 300,000 words.
#: In 30,000 words, the mean log rank of a word's inflection is 4.7 at 1e-4, and 4.5 at counts of 30 and 100.
_MIN_COUNT_TO_SUBSAMPLE = 30


def _replay(spool: IO[bytes], sizes: list[int]) -> Iterator[Numbers]:
    spool.seek(0)
    for size in sizes:
        yield np.frombuffer(spool.read(4 * size), np.int32)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise rf.DataError(f"{name} is {value!r}. Give a number from {low:,} to {high:,}.")


def check_folder(out: Path, source: Any) -> None:
    """Refuse a folder where the counts would replace the source, or any other file of the user's."""
    written = ((out / file).resolve() for file in (*FILES, "vectors.parquet"))
    if isinstance(source, str | PathLike) and any(path.is_relative_to(Path(source).resolve()) for path in written):
        raise rf.DataError(f"{out}: writing there would change the source {source}. Choose another folder.")
    for name, kind in zip(FILES, (output_kinds.COUNTS, output_kinds.COUNTS, output_kinds.MANIFEST), strict=True):
        output_kinds.check(out / name, kind, rf.DataError)


@asking_once()
def make_pairs(
    source: Any,
    out_dir: str | PathLike[str],
    *,
    column: Names = None,
    group: Names = None,
    order_by: Names = None,
    date_format: str | None = None,
    first_year: int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    baskets: bool = False,
    min_count: int = MIN_COUNT,
    window: int = WINDOW,
    subsample: float | None = None,
    passes: int = PASSES,
    max_partners: int = MAX_PARTNERS,
    seed: int = 0,
    id_type: pa.DataType | None = None,
) -> dict[str, Any]:
    """Write pairs.parquet, counts.parquet and manifest.drtml into `out_dir`, and return a summary.

    `source` is one of:

    - a text file, or any iterable of lists of tokens. Each line or list is a sequence, or with `baskets` a basket.
    - with `group` and `column`, a table with one item a row: a file, a folder or a data frame. The rows of a
      group are a basket, or with `order_by` a sequence.
    - with `column` alone, nested records in Parquet or a table. Each innermost list on that path is a basket.

    `subsample` is 1e-4 for text and lists, or more for a small text, and 0 for the sequences of a table. `id_type`
    turns tokens into integers or strings, to match a snapshot that they will update. `date_format`, `first_year`,
    `separator` and `encoding` say how a table is written, as in a `Dialect`.
    """
    _check_range("min_count", min_count, 1, 2**62)
    _check_range("window", window, 1, 1000)
    _check_range("subsample", subsample or 0, 0, 1)
    _check_range("passes", passes, 1, 100)
    _check_range("max_partners", max_partners, 2, 10_000)
    _check_range("seed", seed, 0, 2**63 - 1)
    check_folder(out := local_only(out_dir, "the folder of the pairs").absolute(), source)
    dialect = Dialect(separator, date_format=date_format, encoding=encoding, first_year=first_year)
    given = Source.of(source, column=column, group=group, order_by=order_by, dialect=dialect, baskets=baskets)
    if not given.baskets and max_partners != MAX_PARTNERS:
        raise rf.DataError("max_partners is for baskets. Leave it out for text and sequences.")
    if given.baskets and ((window, passes) != (WINDOW, PASSES) or subsample not in (None, SUBSAMPLE)):
        raise rf.DataError("window, subsample and passes are for text and sequences. Leave them out for baskets.")
    name, kind = given.name, "item" if given.baskets or given.group else "word"
    try:
        out.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # No file takes its place until all three are written.
            partials = [stack.enter_context(rf.replacing(out / file, rf.DataError)) for file in FILES]
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".pairs-", dir=out)))
            spool = stack.enter_context(tempfile.TemporaryFile(dir=out))
            lexicon, chunks = given.read(scratch)
            # A reader that is cut short lets go of its files before their folder is removed.
            stack.enter_context(closing(chunks))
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
            tokens = lexicon.tokens() if id_type is None else as_id_type(lexicon.tokens(), id_type, name)
            corpus = Corpus(kind, lambda: _replay(spool, sizes), tokens, counts, min_count)
            if subsample is None or given.baskets:
                frequent = _MIN_COUNT_TO_SUBSAMPLE / counts[counts >= min_count].sum()
                subsample = max(SUBSAMPLE, frequent) if kind == "word" else 0
            if not given.baskets:
                rows = count_windows(
                    corpus, partials[0], scratch, window=window, subsample=subsample, passes=passes, seed=seed
                )
            else:
                rows = count_baskets(corpus, partials[0], scratch, max_partners=max_partners, seed=seed)
            if not rows:
                fix = "min_count, or set subsample to 0" if subsample else "min_count"
                raise rf.DataError(f"{name}: no line or basket keeps two tokens, so there are no pairs. Lower {fix}.")
            pq.write_table(pa.table({"token_id": tokens, "count": counts}, metadata=output_kinds.MARK), partials[1])
            manifest = manifest_text(kind, str(tokens.type), min_count, seed, baskets=given.baskets)
            partials[2].write_text(manifest, encoding="utf-8")
    except OSError as error:
        raise rf.DataError(f"{out}: cannot be written ({error}). Choose a writable folder with more room.") from error
    return {
        "manifest": str(out / FILES[2]),
        "tokens": int(counts.sum()),
        "vocabulary_size": int((counts >= min_count).sum()),
        "pairs": rows,
    }
