"""`nest` itself: from a spec to Parquet files. A folder of splits holds those of one run."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import connect
from relflow_data.locations import Location, Url, asking_once, location
from relflow_data.output_kinds import RECORDS
from relflow_data.outputs import check_writable, replacing
from relflow_data.roles import Roles
from relflow_data.uploads import together
from relflow_tools.nest.lists import Folder
from relflow_tools.nest.memory import Memory
from relflow_tools.nest.records import Records, plan_records
from relflow_tools.nest.spec import Spec, load, time_or_number
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.origins import Origin, origins
from relflow_tools.nest.workspace import Note, blaming

_SPLITS = ("train", "validate", "test")


@contextlib.contextmanager
def destinations(out: Location, splits: list[str]) -> Iterator[dict[str, Location]]:
    is_file = out.suffix.lower() == ".parquet"
    if not splits:
        if not is_file:
            raise rf.SchemaError(f"{out}: these records go into one Parquet file. End its name with .parquet.")
        yield {"train": out}
        return
    if is_file or out.is_file() or not (isinstance(out, Url) or out.parent.is_dir()):
        raise rf.SchemaError(f"{out}: splits go into a folder. Name one that exists or whose parent does.")
    paths = {name: out / f"{name}.parquet" for name in ("train", *splits)}
    if isinstance(out, Url):
        stale = [f"{name}.parquet" for name in _SPLITS if name not in paths]
        with together(out, [path.name for path in paths.values()], stale):
            yield paths
        return
    new = not out.exists()
    try:
        out.mkdir(exist_ok=True)
        yield paths
    finally:
        if new and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def stale_splits(folder: Location, written: Collection[str], inputs: Collection[object]) -> list[Location]:
    """An earlier run's splits that this one will not replace. Another's file would be taken for one, and is refused."""
    stale = [path for name in _SPLITS if name not in written and (path := folder / f"{name}.parquet").exists()]
    for path in stale:
        check_writable(path, RECORDS, *inputs)
    return stale


_ROW_GROUP = 4_096


@dataclass(frozen=True)
class Written:
    path: Location
    records: int


@dataclass(frozen=True)
class Summary:
    """The files that were written, their columns, and what was left out or is doubtful."""

    files: tuple[Written, ...]
    columns: tuple[str, ...]
    notes: tuple[Note, ...]


@asking_once()
def nest(
    spec_path: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    at: str | datetime | float | None = None,
    dialect: Dialect | None = None,
    tables: Mapping[str, Any] | None = None,
    memory: str | int | None = None,
    progress: Callable[[int, int], None] | None = None,
    folder: Callable[[Database, Records], Folder] | None = None,
) -> Summary:
    """Builds nested records from flat tables.

    Args:
        spec_path: The YAML file that describes them, or the same as a dict, whose paths start at the working folder.
        out: A Parquet file, or a folder if the spec has splits and `at` is not given.
        at: Builds records for scoring at this time, without targets.
        dialect: How text files are written.
        tables: What to read in place of what the spec names, by table: a path, a pandas, polars or Arrow table, or a
            DuckDB relation.
        memory: About how much memory to use, as bytes or such as "4GB". The default is 2GB.
        progress: Is called with the number of records written so far, and the number in all.
        folder: Makes what builds the planned records' lists. `relflow_tools.spark.nest` gives its own.
    """
    given = spec_path if isinstance(spec_path, Mapping) else location(spec_path)
    spec, allowed = load(given, tables or ()), Memory.of(memory)
    file = None if isinstance(given, Mapping) else given
    found = origins(spec, file.parent if file else Path(), tables or {}, dialect or Dialect())
    moment = None if at is None else _moment(spec, at)
    return build(spec, file, found, location(out), allowed, moment, progress, folder)


def build(
    spec: Spec,
    file: Location | None,
    found: Mapping[str, Origin],
    out: Location,
    allowed: Memory,
    moment: datetime | float | None = None,
    progress: Callable[[int, int], None] | None = None,
    folder: Callable[[Database, Records], Folder] | None = None,
) -> Summary:
    """`nest`, for a spec that has been read, from `file` if there is one."""
    inputs = [file, *(origin.path for origin in found.values())]
    splits = list(spec.splits.parts) if spec.splits and moment is None else []
    # Other cutoffs give every entity a record, which leaves little to narrow.
    since = moment if spec.cutoffs and spec.cutoffs.each else None

    with true_causes(allowed), contextlib.ExitStack() as stack:
        paths = stack.enter_context(destinations(out, splits))
        partial = {name: stack.enter_context(replacing(path, RECORDS, *inputs)) for name, path in paths.items()}
        stale = stale_splits(out, paths, inputs) if splits else []
        database = Database(stack.enter_context(connect()), spec, found, allowed, since=since)
        stack.enter_context(rf.signals.interrupting(database.connection.interrupt))
        stack.callback(database.connection.interrupt)  # Closing waits for a query that a signal has left running.
        allowed.limit(database.connection)
        with blaming(str(file or "spec")):
            records = plan_records(database, moment)
            roles = _roles(database, records)
            database.keep_only({records.table, *records.root.tables_below()})
        lists = folder(database, records) if folder else Folder(database, records.root)
        written = _write(database, records, lists, roles, paths, partial, progress or (lambda done, total: None))
    for path in stale:
        path.unlink()
        database.notes.append(Note("stale_split", str(path), 1, "removed, as it was a split of an earlier run"))
    return Summary(written, tuple(records.columns), tuple(database.notes))


def _moment(spec: Spec, at: object) -> datetime | float:
    if spec.cutoffs is None:
        raise rf.SchemaError("--at needs cutoffs in the YAML file. Add them, or leave --at out.")
    try:
        return time_or_number(at)
    except ValueError as error:
        raise rf.SchemaError(f"--at: {error}.") from None


@contextlib.contextmanager
def true_causes(memory: Memory) -> Iterator[None]:
    """DuckDB reports a signal as an error of its own, and a lack of memory is the fault of no file or expression."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, KeyboardInterrupt | SystemExit):
                raise cause from None
            if isinstance(cause, duckdb.InterruptException) or cause.args == ("Query interrupted",):
                raise (cause.__cause__ or KeyboardInterrupt()) from None
            if isinstance(cause, duckdb.OutOfMemoryException):
                raise rf.DataError(
                    f"One step does not fit in {memory.size / 1e9:g}GB of memory and the temporary folder. Pass a "
                    "larger --memory, give long lists a last:, or set TMPDIR to a folder with more room."
                ) from error
            cause = cause.__cause__ or (cause.__context__ if isinstance(cause, RuntimeError | duckdb.Error) else None)
        raise


def _roles(database: Database, records: Records) -> Roles:
    spec = database.spec
    return Roles(
        targets=tuple(records.targets),
        keys=tuple(records.keys),
        cutoff="cutoff" if spec.cutoffs else None,
        ages=tuple(name for name in records.root.age_fields() if name not in records.targets),
        spec=spec.stored(),
        sources=database.source_tables(),
        edition=database.edition,
        facts=tuple(name for name, holds in database.facts.items() if holds),
    )


def _write(
    database: Database,
    records: Records,
    folder: Folder,
    roles: Roles,
    paths: Mapping[str, Location],
    partial: Mapping[str, Path],
    progress: Callable[[int, int], None],
) -> tuple[Written, ...]:
    written, done, total = [], 0, database.value(f"SELECT count(*) FROM {records.table}")
    progress(done, total)
    for split, path in paths.items():
        rows = f"{records.table} WHERE _rf_split = '{split}'"
        count = database.value(f"SELECT count(*) FROM {rows}")
        with blaming(str(path)), contextlib.ExitStack() as stack:
            writer, own = None, roles.model_copy(update={"delays": records.delays(database, split)})
            for columns in folder.parts(rows, count):
                table = pa.table({name: columns[name] for name in records.columns})
                schema = own.attached(table.schema)
                writer = writer or stack.enter_context(pq.ParquetWriter(partial[split], schema, compression="zstd"))
                writer.write_table(table, row_group_size=_ROW_GROUP)
                progress(done := done + len(table), total)
                del table, columns  # Or two parts would be in memory at once.
        written.append(Written(path, count))
        if not count:
            database.notes.append(Note("no_records", str(path), 0, "no records. Check the cutoffs and filters"))
    for place, count in folder.unknown.items():
        message = (
            f"values not yet known at their cutoff, and so null: {count:,}. A time known ahead goes under planned:"
        )
        database.notes.append(Note("not_yet_known", place, count, message))
    return tuple(written)
