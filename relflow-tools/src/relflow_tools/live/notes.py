"""What an answer says of its request: the rows that were left out, and the lookups that found nothing."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from relflow_tools.nest.expressions import quote
from relflow_tools.nest.workspace import Note

_KEY = b"relflow.notes"
#: Those of `nest`'s notes that are about the rows given, and not about the spec.
KINDS = {"missing_keys", "missing_times", "orphan_rows", "duplicate_keys", "corrections"}

#: The JSON Schema of the notes.
FORM = {
    "type": "array",
    "description": "Rows that were left out, and lookups that found nothing. Absent if there are none.",
    "items": {
        "type": "object",
        "properties": {
            "kind": {"type": "string"},
            "place": {"type": "string", "description": "The part of the spec that read the rows."},
            "count": {"type": "integer", "description": "How many rows."},
            "message": {"type": "string"},
        },
        "required": ["kind", "place", "count", "message"],
    },
}


@dataclasses.dataclass(frozen=True)
class Count:
    """A note that is due if a request has any of these `rows`."""

    kind: str
    place: str
    rows: str
    message: str
    example: tuple[str, ...]

    @property
    def query(self) -> str:
        shown = ", ".join(f"a.{quote(name)}" for name in self.example) or "NULL"
        return f"SELECT {{count: count(*), first: min(concat_ws(', ', {shown}))}} FROM {self.rows} HAVING count(*) > 0"

    def note(self, count: int, first: str) -> Note:
        text = f"{self.message}: {count:,}" + (f" (such as {first[:60]!r})" if first else "")
        return Note(self.kind, self.place, count, text)


def with_notes(table: pa.Table, notes: Sequence[Note]) -> pa.Table:
    """They travel as JSON in the table's metadata."""
    if not notes:
        return table
    return table.replace_schema_metadata({**(table.schema.metadata or {}), _KEY: json.dumps(as_json(notes))})


def notes_of(table: pa.Table) -> tuple[Note, ...]:
    return tuple(Note(**each) for each in json.loads((table.schema.metadata or {}).get(_KEY, "[]")))


def as_json(notes: Sequence[Note]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(each) for each in notes]
