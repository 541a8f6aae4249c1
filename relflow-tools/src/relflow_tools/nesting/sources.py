"""A loaded table, the kinds of its columns, and the conditions by which tables are joined."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from relflow_tools.nesting.expressions import quote
from relflow_tools.nesting.spec import Table

_NUMBERS = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT", "FLOAT", "DOUBLE", "DECIMAL")


@dataclass(frozen=True)
class Source:
    """A loaded table. Beside `columns` (names and types) it has `_rf_row`, the position in its file.

    Columns that the spec never mentions are among `columns`, to be offered for a misspelt name, but are not stored.

    `bare` has the timestamps that are made from a column with a date among its times, and where that date is.
    Tables with the same `identity` have the same rows. `made_from` has the columns as read that each one comes from.
    """

    name: str
    sql: str
    unfiltered: str
    columns: dict[str, str]
    spec: Table
    identity: Hashable
    bare: dict[str, str]
    made_from: dict[str, frozenset["Read"]]


@dataclass(frozen=True)
class Read:
    """A column as it was read, before `text` and `derive`."""

    table: str
    rows: str
    name: str
    kind: str


def present(columns: Iterable[str]) -> str:
    return " AND ".join(f"{quote(name)} IS NOT NULL" for name in columns) or "true"


def matching(pairs: Mapping[str, str]) -> str:
    """Joins the tables called `a` and `b`."""
    return " AND ".join(f"a.{quote(left)} = b.{quote(right)}" for left, right in pairs.items()) or "true"


def is_number(kind: str) -> bool:
    return kind.removeprefix("U").startswith(_NUMBERS) and not kind.endswith("]")


def family(kind: str) -> str:
    if is_number(kind):
        return "a number"
    return "text" if kind.startswith(("VARCHAR", "ENUM")) else kind
