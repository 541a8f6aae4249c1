"""What each column of `nest`'s records is for. It travels in their Parquet metadata, and then in the model."""

import base64
import json
import os
from typing import Any, Self

import pyarrow as pa
import pydantic

import relflow as rf
from relflow_data.dialect import Dialect, StoredDialect
from relflow_data.file_kinds import located, naming
from relflow_data.locations import Url

_KEY = "relflow.roles"
#: `pandas.read_parquet` turns this entry into the frame's `attrs`, and `to_parquet` writes it back.
_PANDAS_KEY = "PANDAS_ATTRS"
#: The rules by which `nest` builds records today. In edition 1, only whole rows had a time at which they were known.
EDITION = 2


class SourceTable(pydantic.BaseModel, frozen=True):
    """How `nest` read one table, so that a few rows of it can be read in the same way.

    Attributes:
        types: The Arrow schema of the columns that it kept, in Arrow's IPC format and then Base64.
        rows: A number that is equal for tables that have the same rows.
        dialect: How its text was written. Only a text file or a workbook has one.
    """

    types: str
    rows: int
    dialect: StoredDialect | None = None

    @classmethod
    def of(cls, schema: pa.Schema, rows: int, dialect: Dialect | None) -> Self:
        return cls(types=base64.b64encode(schema.serialize()).decode(), rows=rows, dialect=dialect)

    def arrow_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.types)))


class Delay(pydantic.BaseModel, frozen=True):
    """How long a target's answers take to be known, beyond any `window` in the spec. Times are seconds since 1970.

    Attributes:
        usual: The seconds within which every answer is known, but for the `slow` ones.
        slow: The cutoff of each of the few slower answers, and when it was known.
        unit: For a time to an event, the seconds in one unit of its duration.
        dated: For a time to an event, whether the events have dates, and so are known only when their day ends.
    """

    usual: float = 0.0
    slow: tuple[tuple[float, float], ...] = ()
    unit: float | None = None
    dated: bool = False


class Roles(pydantic.BaseModel, frozen=True):
    """Columns are named as they stand in the records, and a nested one as `orders/days_ago`.

    Attributes:
        targets: The columns that hold answers from after the cutoff.
        keys: The columns that together identify the entity that a record is about.
        cutoff: The column of the time at which each record stands.
        ages: The columns that say how long before the cutoff something happened.
        spec: The spec that made the records, as JSON that `nest` takes, with no password.
        sources: How each table of the spec was read.
        edition: The rules that made the records. Live scoring follows the same.
        facts: What `nest` found true of whole tables, which a few rows cannot show, such as that a column has dates.
        delays: When the answers of this file's records were known, by target. A model does not keep them.
        kept: The targets that a user has asked for as inputs all the same. It holds for one fit, and is never stored.
        derived_from: The targets from which a fit's own answer was worked out. Nor is that stored.
    """

    targets: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    cutoff: str | None = None
    ages: tuple[str, ...] = ()
    spec: dict[str, Any] | None = None
    sources: dict[str, SourceTable] = {}
    edition: int = 1
    facts: tuple[str, ...] = ()
    delays: dict[str, Delay] = {}
    kept: tuple[str, ...] = pydantic.Field(default=(), exclude=True)
    derived_from: tuple[str, ...] = pydantic.Field(default=(), exclude=True)

    def attached(self, schema: pa.Schema) -> pa.Schema:
        entry = {_KEY: self.model_dump_json()}
        entries = {key.encode(): text for key, text in (entry | {_PANDAS_KEY: json.dumps(entry)}).items()}
        return schema.with_metadata({**(schema.metadata or {}), **entries})

    @classmethod
    def of(cls, schema: pa.Schema) -> Self | None:
        metadata = schema.metadata or {}
        stored, attrs = metadata.get(_KEY.encode()), metadata.get(_PANDAS_KEY.encode(), b"")
        return cls._parsed(json.loads(attrs).get(_KEY) if not stored and _KEY.encode() in attrs else stored)

    @classmethod
    def _parsed(cls, stored: str | bytes | None) -> Self | None:
        try:
            return None if stored is None else cls.model_validate_json(stored)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise rf.DataError(f"The records' list of roles is damaged ({problem}). Run relflow nest again.") from None


def roles_of(data: Any) -> Roles | None:
    """Of a Parquet or Arrow file, a folder of them, a table, a dataset or a pandas frame."""
    if isinstance(data, str | os.PathLike):
        from relflow_data.scans import Scan  # Slow to import.

        path, kind = located(data)
        if kind == "ipc" and isinstance(path, Url):
            with naming(path), path.open() as file:
                return Roles.of(pa.ipc.open_file(file).schema)
        data = Scan.of_path(path, ()) if kind in ("parquet", "ipc") else None
    if isinstance(attrs := getattr(data, "attrs", None), dict):
        return Roles._parsed(attrs.get(_KEY))
    schema = getattr(data, "schema", None)
    return Roles.of(schema) if isinstance(schema, pa.Schema) else None
