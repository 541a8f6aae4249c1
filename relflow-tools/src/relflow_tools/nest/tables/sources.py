"""A loaded table, the kinds of its columns, and the conditions by which tables are joined."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from relflow_tools.nest.expressions import Expression, quote
from relflow_tools.nest.spec import Table

_NUMBERS = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT", "FLOAT", "DOUBLE", "DECIMAL")


@dataclass(frozen=True)
class Source:
    """A loaded table. Beside `columns` (names and types) it has `_rf_row`, the position in its file.

    Columns that the spec never mentions are among `columns`, to be offered for a misspelt name, but are not stored.

    Attributes:
        sql: Its rows, with their values as they were in the end.
        unfiltered: The same before `where` and `key` were applied.
        as_read: The same before lookups and derived columns too.
        identity: Equal for tables that have the same rows.
        bare: The timestamps that are made from a column with a date among its times, and where that date is.
        made_from: The columns as read that each one comes from.
        scope: How each column is made, from which its value at an earlier moment follows.
        where: The table's filter, if that reads what may come later, and so has not been applied.
        corrected: Whether a key may have several rows. Each then holds after `_rf_from`, up to `_rf_to`, and has the
            first one's time as `_rf_begun`, and its `_rf_row`.
    """

    name: str
    sql: str
    unfiltered: str
    as_read: str
    columns: dict[str, str]
    spec: Table
    identity: Hashable
    bare: dict[str, str]
    made_from: dict[str, frozenset["Read"]]
    scope: "Scope"
    where: Expression | None = None
    corrected: bool = False

    def having(self, names: Iterable[str]) -> str:
        """The rows of `unfiltered`, without the cost of its lookups if these columns are as they were read."""
        found = [self.scope[name.lower()] for name in names]
        return (
            self.as_read if all(isinstance(each, Column) and not each.expression for each in found) else self.unfiltered
        )


@dataclass(eq=False)
class Column:
    """A column as it was read, or as `expression` derives it from the `scope` before it.

    It is `stored` under its name, until a derived column takes that.
    """

    name: str
    stored: str
    kind: str
    expression: Expression | None = None
    scope: "Scope" = field(default_factory=dict)


@dataclass(eq=False)
class Lookup:
    """The row of `other` that each row looks up by its `keys`, which maps columns of `scope` to those of `other`.

    The first such row is `stored` as a struct, with its `_rf_` columns in the struct `hidden`. If `other` has a time,
    `_rf_since` among them says when it was known. Where later rows may replace it, all are in the table `versions`.
    """

    stored: str
    hidden: str
    other: Source
    keys: dict[str, str]
    scope: "Scope"
    versions: str | None = None


#: By name, in lower case.
Scope = dict[str, Column | Lookup]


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


def is_time(kind: str) -> bool:
    return kind.startswith(("DATE", "TIMESTAMP")) and not kind.endswith("]")


def family(kind: str) -> str:
    if is_number(kind):
        return "a number"
    return "text" if kind.startswith(("VARCHAR", "ENUM")) else kind
