"""Files and datasets, read a little at a time and as often as needed."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from relflow.arrow.layouts import Flags, Indices
from relflow.errors import DataError, logger
from relflow_data import in_memory, stored_files
from relflow_data.column_names import EVERYTHING
from relflow_data.file_kinds import naming
from relflow_data.locations import Location, Ranges, Url
from relflow_data.table_files import SPARK_TIMES, table_files

_CHUNK_BYTES = 2**19  # as stored, which is several times less than in memory
_CHUNK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Piece:
    """The least that can be read on its own: a Parquet row group, another file, or a whole filtered dataset."""

    source: Any
    first: int  # the number of its first row in the whole data
    rows: int
    group: int | None = None
    fetched: Ranges | None = None  # its bytes, if they came from a store with its neighbours'


@dataclass(frozen=True, eq=False)
class Scan:
    dataset: Any  # It is also kept because a temporary file lasts only as long as its dataset.
    schema: pa.Schema  # of all the data, read or not
    columns: list[str]
    pieces: list[Piece]
    objects: Mapping[str, Url]  # by the files' paths, if they are in a store

    @classmethod
    def of_path(cls, path: Location, columns: Container[str] | None) -> Self:
        """A file, or every file under a folder. `columns` is as for `open_table`."""
        wanted = EVERYTHING if columns is None else columns
        dataset, objects, stated = table_files(path)
        files, schema = list(dataset.get_fragments()), dataset.schema
        if not stated:
            if not files:
                raise DataError(f"{path} holds no files. Name a Parquet file, or a folder of them.")
            stored = _unified(files, wanted)
            fields = [*stored, *(key for key in schema if key.name not in stored.names)]
            schema = pa.schema(fields, files[0].physical_schema.metadata)
            for problem in _gaps(files, [name for name in stored.names if name in (columns or ())]):
                raise DataError(f"{problem} Add it there, or pass a pyarrow Dataset, which reads it as null.")
            dataset = ds.FileSystemDataset(files, schema, dataset.format, dataset.filesystem)
        return cls(dataset, schema, [name for name in schema.names if name in wanted], _pieces(files), objects)

    @classmethod
    def of_dataset(cls, dataset: Any, columns: Container[str] | None) -> Self:
        names = [name for name in dataset.schema.names if columns is None or name in columns]
        try:
            fragments = list(dataset.get_fragments())
        except (ValueError, AttributeError):  # A filtered dataset does not give its files.
            return cls(dataset, dataset.schema, names, _pieces([dataset]), {})
        if columns is not None and (files := [each for each in fragments if isinstance(each, ds.FileFragment)]):
            stored = _unified(files, names)
            for problem in _gaps(files, [name for name in stored.names if name in names]):
                logger.warning(f"{problem} It is read as null there.")
        return cls(dataset, dataset.schema, names, _pieces(fragments), {})

    def filtered(self, kept: Flags, apply: Callable[[pa.Table, int], pa.Table]) -> "Scan":
        """Only the `kept` rows. `apply` picks them from a table, given the number of its first row, and edits them."""
        sizes = [int(kept[piece.first : piece.first + piece.rows].sum()) for piece in self.pieces]
        firsts = (np.cumsum(sizes) - sizes).tolist()
        pieces = [Piece(*each) for each in zip(self.pieces, firsts, sizes, strict=True) if each[-1]]
        return _FilteredScan(self.dataset, self.schema, self.columns, pieces, self.objects, apply)

    def __len__(self) -> int:
        return self.pieces[-1].first + self.pieces[-1].rows if self.pieces else 0

    def only(self, column: str) -> Self:
        return replace(self, columns=[column])

    def __iter__(self) -> Iterator[pa.Table]:
        """All rows, in order. Without rows there is one empty table, which has their types."""
        if not len(self):
            yield self._conformed(self.schema.empty_table(), {})
        for piece in self.fetching(self.pieces):
            yield from self.read(piece)

    def fetching(self, pieces: list[Piece]) -> Iterator[Piece]:
        """The pieces, for reading in this order. From a store, a run of row groups then comes in one request."""
        if not self.objects:
            yield from pieces
            return
        for source, neighbours in itertools.groupby(pieces, lambda piece: piece.source):
            same = list(neighbours)
            waiting = iter(same)
            for run in stored_files.runs(source.metadata, [piece.group or 0 for piece in same]):
                fetched = self._fetched(source, run)
                yield from (replace(piece, fetched=fetched) for piece in itertools.islice(waiting, len(run)))

    def _fetched(self, source: Any, groups: list[int]) -> Ranges:
        return Ranges(self.objects[source.path], stored_files.byte_ranges(source.metadata, groups, self.columns))

    def queried(self) -> Any:
        """The dataset for pyarrow's scanner. That holds all it has fetched of a file, so a store's are cut up."""
        if not self.objects:
            return self.dataset
        parts = [
            file.subset(row_group_ids=run)
            for file in self.dataset.get_fragments()
            for run in stored_files.runs(file.metadata, range(file.metadata.num_row_groups))
        ]
        return ds.FileSystemDataset(parts, self.schema, self.dataset.format, self.dataset.filesystem)

    def take(self, numbers: Indices) -> pa.Table:
        """The rows with these numbers, in this order. Only their pieces are read."""
        ascending, places = np.unique(numbers, return_inverse=True)
        parts = [in_memory.take(self._conformed(self.schema.empty_table(), {}), ascending[:0])]
        ends = np.searchsorted(ascending, [0, *(piece.first + piece.rows for piece in self.pieces)])
        for piece in self.fetching(list(itertools.compress(self.pieces, np.diff(ends)))):
            first, chunks = piece.first, self.read(piece)
            done, last = np.searchsorted(ascending, [first, first + piece.rows])
            while done < last:
                table = next(chunks)
                end = np.searchsorted(ascending, first + len(table))
                parts.append(in_memory.take(table, ascending[done:end] - first))
                first, done = first + len(table), end
        return in_memory.take(pa.concat_tables(parts), places)

    def size_of(self, pieces: list[Piece]) -> int:
        """About how many bytes the pieces hold."""
        if all(piece.group is not None for piece in pieces):
            return sum(piece.source.metadata.row_group(piece.group).total_byte_size for piece in pieces)
        first = next(self.read(pieces[0]))
        return int(first.nbytes * sum(piece.rows for piece in pieces) / len(first))

    def read(self, piece: Piece) -> Iterator[pa.Table]:
        """A piece's rows, in order, as small tables. A column that is not read is there, and all null."""
        source, count = piece.source, 0
        keys = ds.get_partition_keys(source.partition_expression) if piece.group is not None else {}
        with naming(_name(source)):
            for batch in self._batches(piece):
                count += len(batch)
                if count <= piece.rows and len(batch):
                    yield self._conformed(batch, keys)
        if count != piece.rows:
            raise DataError(
                f"{_name(source)} has {count:,} rows where it had {piece.rows:,}. Keep it as it is while it is in use."
            )

    def _batches(self, piece: Piece) -> Iterator[pa.RecordBatch]:
        source = piece.source
        if piece.group is None:
            schema = {"schema": self.schema} if isinstance(source, ds.Fragment) else {}
            yield from source.to_batches(
                **schema, columns=self.columns, batch_size=_CHUNK_ROWS, batch_readahead=0, fragment_readahead=0
            )
            return
        # Not the dataset's scanner, which reads ahead of a slow consumer and decodes a row group whole.
        stored = source.metadata.row_group(piece.group).total_byte_size
        rows = min(max(1, piece.rows * _CHUNK_BYTES // max(stored, 1)), _CHUNK_ROWS)
        fetched = piece.fetched or (self._fetched(source, [piece.group]) if self.objects else None)
        with source.open() if fetched is None else nullcontext(fetched) as handle:
            options = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
            file = pq.ParquetFile(handle, metadata=source.metadata, **options, **SPARK_TIMES)
            yield from file.iter_batches(rows, [piece.group], self.columns, use_threads=False)

    def _conformed(self, batch: Any, keys: dict[str, Any]) -> pa.Table:
        stored, columns = set(batch.schema.names), []
        for field in self.schema:
            if field.name not in self.columns:
                columns.append(pa.nulls(len(batch)))
            elif field.name not in stored:
                columns.append(pa.repeat(pa.scalar(keys.get(field.name), field.type), len(batch)))
            else:
                column = batch[field.name]
                columns.append(column if column.type == field.type else column.cast(field.type))
        return pa.table(columns, self.schema.names)


@dataclass(frozen=True, eq=False)
class _FilteredScan(Scan):
    """Each piece's source is a piece of the whole data."""

    apply: Callable[[pa.Table, int], pa.Table]

    def fetching(self, pieces: list[Piece]) -> Iterator[Piece]:
        wholes = super().fetching([piece.source for piece in pieces])
        return (replace(piece, source=whole) for piece, whole in zip(pieces, wholes, strict=True))

    def read(self, piece: Piece) -> Iterator[pa.Table]:
        first = piece.source.first
        for table in super().read(piece.source):
            if len(rows := self.apply(table, first)):
                yield rows
            first += len(table)


def _name(source: Any) -> str:
    return str(getattr(source, "path", "The dataset"))


def _pieces(sources: list[Any]) -> list[Piece]:
    pieces: list[Piece] = []
    first = 0
    for source in sources:
        with naming(_name(source)):
            if isinstance(source, ds.ParquetFileFragment):
                sizes = {group.id: group.num_rows for group in source.row_groups}
            else:
                sizes = {None: source.count_rows()}
        for group, rows in sizes.items():
            if rows:
                pieces.append(Piece(source, first, rows, group))
                first += rows
    return pieces


def _unified(files: list[Any], wanted: Container[str]) -> pa.Schema:
    """Types that hold what every file has. pyarrow would take the first file's, and cast the others to it."""
    types: dict[str, tuple[pa.DataType, Any]] = {}
    for file in files:
        with naming(file.path):
            schema = file.physical_schema
        for field in schema:
            known, holder = types.setdefault(field.name, (field.type, file))
            if field.name not in wanted:
                continue
            if schema.names.count(field.name) > 1:
                raise DataError(f"{file.path} has several columns called {field.name!r}. Rename or drop all but one.")
            if known == field.type:
                continue
            try:
                plain = (each.value_type if pa.types.is_dictionary(each) else each for each in (known, field.type))
                both = [pa.schema({"column": datatype}) for datatype in plain]
                common = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except pa.ArrowException as error:
                raise DataError(
                    f"The column {field.name!r} is {known!s:.200} in {holder.path}, but {field.type!s:.200} in "
                    f"{file.path}. Write it with one type in every file."
                ) from error
            if _keys(known) and _keys(field.type) and (odd := _keys(known) ^ _keys(field.type)):
                logger.warning(
                    f"The column {field.name!r} has the key {min(odd)!r} in only one of {holder.path} and {file.path}. "
                    "It is read as null in the other."
                )
            types[field.name] = common, file if pa.types.is_null(known) else holder
    return pa.schema({name: datatype for name, (datatype, _) in types.items()})


def _keys(datatype: pa.DataType) -> set[str]:
    """The members of the structs in a type, at any depth."""
    members = [datatype.field(number) for number in range(datatype.num_fields)]
    own = {member.name for member in members} if pa.types.is_struct(datatype) else set()
    return own.union(*(_keys(member.type) for member in members))


def _gaps(files: list[Any], columns: list[str]) -> Iterator[str]:
    """A sentence for each column that some file with rows lacks."""
    held = [{*file.physical_schema.names, *ds.get_partition_keys(file.partition_expression)} for file in files]
    for name in columns:
        holder = next(file for file, names in zip(files, held, strict=True) if name in names)
        lacking = (file for file, names in zip(files, held, strict=True) if name not in names and file.count_rows())
        if file := next(lacking, None):
            yield f"{file.path} has no column {name!r}, which {holder.path} has."
