"""Builds records a batch at a time and writes them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.nesting.levels import build
from relflow_tools.nesting.records import Records, plan_records
from relflow_tools.nesting.spec import Spec, closest, instant, load
from relflow_tools.nesting.tables import Database, Note, blaming
from relflow_tools.outputs import replacing
from relflow_tools.reading import connect
from relflow_tools.roles import Roles

#: Records that are held in memory at once.
BATCH = 32_768
_ROW_GROUP = 4_096


@dataclass(frozen=True)
class Written:
    path: Path
    records: int


@dataclass(frozen=True)
class Summary:
    """The files that were written, their columns, and what was left out or is doubtful."""

    files: tuple[Written, ...]
    columns: tuple[str, ...]
    notes: tuple[Note, ...]


def nest(
    spec_path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    at: str | datetime | None = None,
    dialect: Dialect | None = None,
    tables: Mapping[str, str | os.PathLike[str]] | None = None,
) -> Summary:
    """Builds nested records from flat tables.

    Args:
        spec_path: The YAML file that describes them.
        out: A Parquet file, or a folder if the file has splits and `at` is not given.
        at: Builds records for scoring at this time, without targets.
        dialect: How text files are written.
        tables: Files to read in place of those that the YAML names, by table.
    """
    spec_path, out = Path(spec_path), Path(out)
    spec = load(spec_path)
    files = {name: spec_path.parent / table.file for name, table in spec.tables.items()}
    for name, file in (tables or {}).items():
        if name not in files:
            raise rf.SchemaError(f"--table {name}: {spec_path} has no such table. {closest(name, files)}")
        files[name] = Path(file)
    moment = None if at is None else _moment(spec, at)

    with contextlib.ExitStack() as stack:
        paths = stack.enter_context(_destinations(out, list(spec.splits.parts) if spec.splits and not moment else []))
        partial = {
            name: stack.enter_context(replacing(path, spec_path, *files.values())) for name, path in paths.items()
        }
        database = Database(stack.enter_context(connect()), spec, files, dialect or Dialect())
        with blaming(str(spec_path)):
            records = plan_records(database, moment)
        written = []
        for split, path in paths.items():
            with blaming(str(path)):
                written.append(Written(path, _write(database, records, split, partial[split])))
            if not written[-1].records:
                database.notes.append(Note("no_records", str(path), 0, "no records. Check the cutoffs and filters"))
    return Summary(tuple(written), tuple(_order(records)), tuple(database.notes))


def _moment(spec: Spec, at: str | datetime) -> datetime:
    if spec.cutoffs is None:
        raise rf.SchemaError("--at needs cutoffs in the YAML file. Add them, or leave --at out.")
    try:
        return instant(at)
    except ValueError as error:
        raise rf.SchemaError(f"--at: {error}.") from None


@contextlib.contextmanager
def _destinations(out: Path, splits: list[str]) -> Iterator[dict[str, Path]]:
    is_file = out.suffix.lower() == ".parquet"
    if not splits:
        if not is_file:
            raise rf.SchemaError(f"{out}: these records go into one Parquet file. End its name with .parquet.")
        yield {"train": out}
        return
    if is_file or out.is_file() or not out.parent.is_dir():
        raise rf.SchemaError(f"{out}: splits go into a folder. Name one that exists or whose parent does.")
    new = not out.exists()
    out.mkdir(exist_ok=True)
    try:
        yield {name: out / f"{name}.parquet" for name in ("train", *splits)}
    finally:
        if new and not any(out.iterdir()):
            out.rmdir()


def _order(records: Records) -> list[str]:
    root = records.root
    return [*(name for name in root.fields if name not in records.targets), *root.latest, *root.lists, *records.targets]


def _roles(spec: Spec, records: Records) -> Roles:
    return Roles(
        targets=tuple(records.targets),
        keys=tuple(records.keys),
        cutoff="cutoff" if spec.cutoffs else None,
        ages=tuple(name for name in records.root.age_fields() if name not in records.targets),
        spec=spec.stored(),
    )


def _write(database: Database, records: Records, split: str, path: Path) -> int:
    rows = f"{records.table} WHERE _rf_split = '{split}'"
    count: int = database.value(f"SELECT count(*) FROM {rows}")
    with contextlib.ExitStack() as stack:
        writer = None
        for start in range(0, max(count, 1), BATCH):
            batch = database.store(f"FROM {rows} LIMIT {BATCH} OFFSET {start}")
            _, columns = build(database, records.root, batch)
            database.connection.execute(f"DROP TABLE {batch}").fetchall()
            table = pa.table({name: columns[name] for name in _order(records)})
            table = table.replace_schema_metadata(_roles(database.spec, records).attached(table.schema).metadata)
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema, compression="zstd"))
            writer.write_table(table, row_group_size=_ROW_GROUP)
    return count
