"""The Parquet files in an object store: which belong to a table, and which bytes to ask for."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from relflow_data.file_kinds import check_plain_prefix, naming
from relflow_data.locations import REQUEST_BYTES, Url
from relflow_data.uploads import check_finished

#: Unwanted bytes between wanted ones are fetched too, up to so many: they take less time than another request.
_GAP_BYTES = 2**20
_FIRST_RUN_BYTES = 2**20
_FOOTERS_AT_ONCE = 8


def listed(url: Url) -> list[Url]:
    """The object, or those in the folder. As in pyarrow, a name that begins with . or _ is left out."""
    if url.is_file():
        return [Url(url.scheme, url.bucket, url.key, url.info().size)]
    check_finished(url)
    check_plain_prefix(url)
    return [file for file in url.files() if not any(mark in file.path[len(url.path) :] for mark in ("/.", "/_"))]


def scan_options() -> Any:
    """For pyarrow's own scanner, through which DuckDB reads."""
    ranges = pa.CacheOptions(hole_size_limit=_GAP_BYTES, range_size_limit=REQUEST_BYTES, lazy=True)
    return ds.ParquetFragmentScanOptions(pre_buffer=True, cache_options=ranges)


def read_footers(files: list[Any]) -> None:
    def read(file: Any) -> None:
        with naming(file.path):
            file.physical_schema  # noqa: B018 (The fragment keeps it.)

    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        list(pool.map(read, files))


def runs(metadata: Any, groups: Iterable[int]) -> list[list[int]]:
    """The row groups, in runs that are small enough to hold at once. They begin short, as a reader may soon stop."""
    found: list[list[int]] = []
    room = 0
    for group in groups:
        size = sum(end - start for _, start, end in _chunks(metadata, group))
        if size > room or not found:
            found.append([])
            room = min(_FIRST_RUN_BYTES * 4 ** (len(found) - 1), REQUEST_BYTES)
        found[-1].append(group)
        room -= size
    return found


def byte_ranges(metadata: Any, groups: Iterable[int], columns: Collection[str]) -> list[tuple[int, int]]:
    """Where these columns of these row groups lie. `pq.ParquetFile` joins no ranges that are over 8 KiB apart."""
    names, parents = set(columns), tuple(f"{name}." for name in columns)
    chunks = (chunk for group in groups for chunk in _chunks(metadata, group))
    joined: list[tuple[int, int]] = []
    for start, end in sorted((start, end) for name, start, end in chunks if name in names or name.startswith(parents)):
        near = joined and start - joined[-1][1] <= _GAP_BYTES
        joined.append((joined.pop()[0] if near else start, end))
    return joined


def _chunks(metadata: Any, group: int) -> Iterable[tuple[str, int, int]]:
    row_group = metadata.row_group(group)
    for chunk in map(row_group.column, range(row_group.num_columns)):
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        yield chunk.path_in_schema, start, start + chunk.total_compressed_size
