"""How each command knows a file that it wrote, in this release or an earlier one, by the file's contents."""

import csv
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from relflow_data.locations import Location


@dataclass(frozen=True)
class OutputKind:
    """`matches` gets a file's path and its first bytes. It may open the file once those show it to be no database."""

    description: str
    matches: Callable[[Any, bytes], bool]  # A kind that is never written to a store takes only a Path.


def _is_model(path: Location, head: bytes) -> bool:
    if not head.startswith(b"PK"):
        return False
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        return set(archive.namelist()) == {"model.json", "state.safetensors"}


def _is_records(path: Location, head: bytes) -> bool:
    import pyarrow.parquet as pq

    if not head.startswith(b"PAR1"):
        return False
    # Records that a user changed with pyarrow still carry the roles, but are not compressed as `nest` does it.
    with path.open("rb") as stream:
        file = pq.read_metadata(stream)
    compression = file.row_group(0).column(0).compression if file.num_row_groups else "ZSTD"
    return b"relflow.roles" in (file.metadata or {}) and compression == "ZSTD"


def _is_page(head: bytes, title: str) -> bool:
    return f"""img-src data:; style-src 'unsafe-inline'">\n<title>{title}""".encode() in head.replace(b"\r", b"")


def _is_monitoring(path: Location, head: bytes) -> bool:
    as_json = head.startswith(b"{") and all(f'"{key}":'.encode() in head for key in ("moved", "training_records"))
    return as_json or _is_page(head, "Drift")


def signed(schema: str) -> str:
    """With a checksum in its first line, which is a comment. People edit schemas, and that shows whether they have."""
    heading, _, rest = schema.partition("\n")
    return f"{heading} Checksum {hashlib.sha256(schema.encode()).hexdigest()[:8]}.\n{rest}"


def _is_unedited(path: Location, head: bytes) -> bool:
    if not head.startswith(b"#"):
        return False
    with io.TextIOWrapper(path.open("rb"), "utf-8") as file:
        text = file.read()
    return text == signed(re.sub(r" Checksum \w+\.\n", "\n", text, count=1))


def predictions(columns: list[str], answers: Collection[str] = ()) -> OutputKind:
    """Files that end with a model's outputs, where `columns` are those about to be written.

    An output is known by its member `inferred`. A CSV file may lack that, and is then known by one of `answers`, the
    columns that this model's targets give it.

    A step may rename the outputs, so a file with just those columns counts too. It may also add columns after the
    outputs. One that would not be written again is taken for the user's own, and keeps the file.
    """

    def matches(path: Location, head: bytes) -> bool:
        found = _columns(path, head)
        if list(found) == columns or list(found)[-3:] == ["rank", "label", "probability"]:
            return True
        targets = {name.partition(".")[0] for name in found if name in answers}
        for name in reversed(found):
            if name.partition(".")[0] in targets or re.search(r"""[.<'"\s]inferred['":]""", found[name]):
                return True
            if name not in ("embedding", *columns):
                break
        return False

    return OutputKind("predictions as `predict` writes them", matches)


def _columns(path: Location, head: bytes) -> dict[str, str]:
    """For each of a table's columns, text that names the members of the struct that it is, or is a part of."""
    import pyarrow.parquet as pq

    if head.startswith(b"PAR1"):
        with path.open("rb") as stream:
            return {field.name: str(field.type) for field in pq.read_schema(stream)}
    if b"\0" in head:
        return {}
    with io.TextIOWrapper(path.open("rb"), "utf-8", newline="") as file:
        if head.startswith(b"{") and path.suffix.lower() not in (".csv", ".tsv"):
            return {name: repr(value) for name, value in json.loads(file.readline()).items()}
        lines = csv.reader(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        names = next(lines)
        cells = dict(zip(names, next(lines, ()), strict=False))
    # A struct has a column for each of its members, and a list is JSON in one cell.
    structs = {name.partition(".")[0]: repr(name) for name in names if name.endswith(".inferred")}
    return {name: structs.get(name.partition(".")[0]) or cells.get(name, "") for name in names}


MODEL = OutputKind("a saved model", _is_model)
#: ONNX begins with its version, and then the name of the program that wrote it.
EXPORTED = OutputKind("an exported model", lambda path, head: head[:1] == b"\x08" and head[2:11] == b"\x12\x07relflow")
RECORDS = OutputKind("records that `nest` wrote", _is_records)
SCHEMA = OutputKind(
    "a schema as `infer` left it", lambda path, head: not head.startswith(b"# Drafted") and _is_unedited(path, head)
)
SPEC = OutputKind(
    "a spec as `draft` left it", lambda path, head: head.startswith(b"# Drafted") and _is_unedited(path, head)
)
REPORT = OutputKind("a page that `report` wrote", lambda path, head: _is_page(head, "Can I trust this model?"))
BACKTEST = OutputKind("a page that `backtest` wrote", lambda path, head: _is_page(head, "Backtest"))
MONITORING = OutputKind("a result that `monitor` wrote", _is_monitoring)
