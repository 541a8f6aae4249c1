"""Builds the records of a planned `nest` in buckets of entities, wherever those are sent. Nothing here needs Spark.

The plan has settled all that depends on the whole data: types, facts, ties, where the data ends, answers and their
delays. A bucket gets its records and the rows that they can reach, and builds their lists as `nest` itself would.
"""

import io
import pickle
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from relflow_data.duckdb_connection import connect, literal
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.levels import Node
from relflow_tools.nest.lists import Folder
from relflow_tools.nest.memory import Memory
from relflow_tools.nest.records import Records
from relflow_tools.nest.run import true_causes
from relflow_tools.nest.spec import Spec
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.sources import Source
from relflow_tools.nest.workspace import Workspace
from relflow_tools.spark.arrow_types import from_bytes, to_bytes

#: A page is so many consecutive records of a split. The buckets' records are put back in order a page at a time.
PAGE = 8_192
#: Unless their number is given, there are enough buckets for each to have about this many records at most.
_BUCKET_RECORDS = 50_000
#: A key with fewer values than this for each bucket would fill them unevenly.
_MIN_KEYS = 10
_RECORDS = "_rf_records"
#: The SQL that `Node.select` writes for a column as it is stored, or for its last value in a group.
_PLAIN_COLUMN = re.compile(r'(arg_max\()?\((?P<name>"[^"]+")\n\)(?(1), _rf_seq\))')


@dataclass(frozen=True)
class Bucket:
    """`tables` is a DuckDB file, which keeps every type as it is, and `root` the pickled plan of the levels."""

    tables: bytes
    root: bytes
    memory: Memory


@dataclass(frozen=True)
class Built:
    """A bucket's records, as pieces of numbered pages, and `Folder.unknown` for them."""

    pieces: list[tuple[int, bytes]]
    unknown: Counter[str]


class _PlanPickler(pickle.Pickler):
    """Leaves out what only planning uses: the connection, and the sources, which may hold a database's password."""

    def persistent_id(self, value: object) -> str | None:
        return "planning" if isinstance(value, Workspace | Source) else None


class _PlanUnpickler(pickle.Unpickler):
    def persistent_load(self, name: object) -> None:
        return None


class _BucketWorkspace(Workspace):
    def unique_name(self, stem: str) -> str:
        """Unlike those of the tables that came with the bucket."""
        return super().unique_name(f"bucket_{stem}")


def build_bucket(bucket: Bucket) -> Built:
    with tempfile.TemporaryDirectory(prefix="relflow-") as scratch, true_causes(bucket.memory), connect() as connection:
        (file := Path(scratch, "bucket.duckdb")).write_bytes(bucket.tables)
        bucket.memory.limit(connection)
        # The engine runs a task on each core.
        connection.execute(f"SET threads = 1; ATTACH {literal(str(file))} AS bucket (READ_ONLY); USE bucket")
        workspace = _BucketWorkspace(connection, Spec.model_validate({"tables": {}, "records": {}}), bucket.memory)
        folder = Folder(workspace, _PlanUnpickler(io.BytesIO(bucket.root)).load())  # type: ignore[arg-type]
        places = connection.sql(f"SELECT _rf_id, _rf_page FROM {_RECORDS}").to_arrow_table()
        pieces, start = [], 0
        for columns in folder.parts(_RECORDS, len(places)):
            part = pa.table(columns)
            own = places.slice(start, len(part))
            part, pages = part.append_column("_rf_id", own["_rf_id"]), own["_rf_page"].to_numpy()
            pieces += [(int(page), to_bytes(part.filter(pages == page))) for page in np.unique(pages)]
            start += len(part)
        return Built(pieces, folder.unknown)


class BucketedFolder(Folder):
    """Gives the parts that `Folder` would, once `run` has called `build_bucket` on each bucket, `slots` at a time."""

    def __init__(
        self,
        database: Database,
        records: Records,
        *,
        run: Callable[[Bucket], Built],
        slots: int,
        buckets: int | None,
        scratch: Path,
    ) -> None:
        super().__init__(database, records.root)
        self._scratch, self._pieces = scratch, defaultdict[int, list[Path]](list)
        count = buckets or max(slots, database.value(f"SELECT count(*) FROM {records.table}") // _BUCKET_RECORDS + 1)
        page = f"(row_number() OVER (PARTITION BY _rf_split ORDER BY _rf_id) - 1) // {PAGE}"
        self._places = database.store(
            "SELECT *, dense_rank() OVER (ORDER BY _rf_split, _rf_nth) AS _rf_page FROM (SELECT _rf_id, _rf_split, "
            f"{page} AS _rf_nth, hash({self._entity(records, count)}) % {count} AS _rf_bucket FROM {records.table})"
        )
        filled = database.connection.execute(f"SELECT DISTINCT _rf_bucket FROM {self._places} ORDER BY 1").fetchall()
        plan = io.BytesIO()
        _PlanPickler(plan).dump(records.root)
        pool, running = ThreadPoolExecutor(slots), []
        try:
            for (number,) in filled:
                running.append(
                    pool.submit(run, Bucket(self._tables(records, number), plan.getvalue(), database.memory))
                )
                if len(running) > slots:
                    self._keep(running.pop(0).result())
            while running:
                self._keep(running.pop(0).result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def parts(self, rows: str, count: int) -> Iterator[dict[str, pa.Array]]:
        if not count:
            yield from super().parts(rows, count)
        pages = f"SELECT DISTINCT _rf_page FROM {self._places} SEMI JOIN (FROM {rows}) USING (_rf_id) ORDER BY 1"
        for (page,) in self.database.connection.execute(pages).fetchall():
            table = pa.concat_tables(from_bytes(path.read_bytes()) for path in self._pieces[page]).sort_by("_rf_id")
            yield {name: table[name] for name in table.column_names}

    def _keep(self, built: Built) -> None:
        self.unknown += built.unknown
        for page, content in built.pieces:
            (path := self._scratch / f"page-{page}-{len(self._pieces[page])}").write_bytes(content)
            self._pieces[page].append(path)

    def _entity(self, records: Records, count: int) -> str:
        """The columns that choose a record's bucket: the key of its largest list, so that each row of it goes once."""
        value = self.database.value
        for child in sorted(_children(self.root), key=lambda each: -value(f"SELECT count(*) FROM {each.line.rows}")):
            keys = ", ".join(child.keys)
            if value(f"SELECT count(DISTINCT hash({keys})) FROM {records.table}") >= _MIN_KEYS * count:
                return keys
        return "_rf_id"

    def _tables(self, records: Records, number: int) -> bytes:
        """A DuckDB file with a bucket's records, and every row of each key that they may ask for."""
        database, file = self.database, self._scratch / "bucket.duckdb"
        execute, conditions, stored = database.connection.execute, defaultdict[str, list[str]](list), []
        execute(f"ATTACH {literal(str(file))} AS bucket")
        execute(
            f"CREATE TABLE bucket.{_RECORDS} AS SELECT r.*, _rf_page FROM {records.table} r JOIN {self._places} "
            f"USING (_rf_id) WHERE _rf_bucket = {number} ORDER BY _rf_id"
        )

        def follow(node: Node, parents: str) -> None:
            for child in _children(node):
                line, reached = child.line, "true"
                keys = child.keys if node is self.root else [_stored_column(node, key) for key in child.keys]
                pairs = [(name, key) for name, key in zip(line.link.by, keys, strict=True) if key]
                if pairs:
                    picked = ", ".join(f"{key} AS _rf_key{at}" for at, (_, key) in enumerate(pairs))
                    stored.append(database.store(f"SELECT DISTINCT {picked} FROM {parents}"))
                    same = " AND ".join(f"_rf_key{at} = {quote(name)}" for at, (name, _) in enumerate(pairs))
                    reached = f"EXISTS (FROM {stored[-1]} WHERE {same})"
                for table in {line.rows, line.items, line.ends}:
                    conditions[table].append(reached)
                for table in line.view.tables:
                    conditions[table].append("true")
                follow(child, f"{line.rows} WHERE {reached}")

        follow(self.root, f"bucket.{_RECORDS}")
        for table, alternatives in conditions.items():
            execute(f"CREATE TABLE bucket.{table} AS FROM {table} WHERE {' OR '.join(alternatives)}")
        execute("DETACH bucket")
        database.drop(*stored)
        content = file.read_bytes()
        file.unlink()
        return content


def _children(node: Node) -> list[Node]:
    return [*node.latest.values(), *node.lists.values()]


def _stored_column(node: Node, value: str) -> str | None:
    """The column of a level's rows that one of its values is. None if the value depends on the cutoff."""
    found = _PLAIN_COLUMN.fullmatch(node.values[value])
    return found["name"] if found else None
