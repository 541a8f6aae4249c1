"""Which reader a source needs, and whether its passages are baskets or sequences."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

import relflow as rf
from relflow_data import Dialect
from relflow_data.file_kinds import format_of
from relflow_data.locations import as_url, on_disk
from relflow_data.opener import open_table
from relflow_embed.corpus import passages, tables

Names = str | Sequence[str] | None

_NAME_THE_COLUMNS = "Name the column that a basket's rows share with --group, and that of the items with --column"


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _at_hand(given: str | PathLike[str]) -> Any:
    """A path. Of a URL, Parquet is streamed, and another file is copied for as long as the caller is `asking_once`."""
    if (url := as_url(given)) is None:
        return Path(given)
    if url.is_dir() or format_of(url) == "parquet":
        return open_table(url)
    with on_disk(url) as copy:
        return copy


@dataclass(frozen=True, eq=False)
class Source:
    data: Any  # a Path, a table, a data frame, or lists of tokens
    column: tuple[str, ...]  # a flat table's column, or a path into records
    group: tuple[str, ...]
    order_by: tuple[str, ...]
    dialect: Dialect
    baskets: bool

    @classmethod
    def of(
        cls,
        data: Any,
        *,
        column: Names = None,
        group: Names = None,
        order_by: Names = None,
        dialect: Dialect | None = None,
        baskets: bool = False,
    ) -> Self:
        """Refuses options that do not go together, before any row is read."""
        data = _at_hand(data) if isinstance(data, str | PathLike) else data
        data = data.to_pylist() if isinstance(data, pa.Array | pa.ChunkedArray) else data
        group, order_by = _names(group), _names(order_by)
        path = tuple(column.split(".")) if isinstance(column, str) and not group else _names(column)
        made = cls(data, path, group, order_by, dialect or Dialect(), baskets or bool(path and not order_by))
        is_file, is_table = isinstance(data, Path), tables.is_table(data)
        if not (is_file or is_table):
            if not isinstance(data, Iterable):
                raise rf.DataError(f"The source is a {type(data).__name__}. Give a path, a table or lists of tokens.")
            if path or group or order_by:
                raise rf.DataError("Lists of tokens have no columns. Leave out column, group and order_by.")
        if (is_file and tables.is_named_as_csv(data) and not group) or (group and len(path) != 1):
            raise rf.DataError(f"{made.name} is a table{made._columns()}. {_NAME_THE_COLUMNS}.")
        if not path and (is_table or (is_file and tables.is_parquet(data))):
            raise rf.DataError(
                f"{made.name} holds records{made._columns()}. Name their items with --column, "
                "and if each row is one item, the column that a basket's rows share with --group."
            )
        if order_by and (baskets or not group):
            raise rf.DataError(
                "--order-by makes a sequence of each --group. Give it with that, and not with --baskets."
            )
        if (made.dialect.date_format or made.dialect.first_year) and not order_by:
            raise rf.DataError("--date-format and --first-year are for the column of --order-by. Give that too.")
        if (made.dialect.separator or made.dialect.encoding) and not path:
            raise rf.DataError("--separator and --encoding are for a table. Leave them out for text and lists.")
        return made

    @property
    def name(self) -> str:
        return (
            str(self.data)
            if isinstance(self.data, Path)
            else "The table"
            if tables.is_table(self.data)
            else "The source"
        )

    def _columns(self) -> str:
        return (
            f" with the columns {tables.TableReader(self.data, (), self.dialect).names!r:.600}"
            if isinstance(self.data, Path)
            else ""
        )

    def read(self, scratch: Path | None = None) -> tuple[passages.Lexicon, passages.Chunks]:
        """The chunks, and the lexicon that they fill as they are read."""
        is_text = isinstance(self.data, Path) and not self.column
        lexicon = passages.Lexicon("\0" if is_text else None)
        if is_text and tables.looks_like_csv(self.data):
            logging.getLogger("relflow.embed").warning(
                "%s is read as text, but looks like a table. %s.", self.name, _NAME_THE_COLUMNS
            )
        if self.group:
            from relflow_embed.corpus.groups import groups  # It imports DuckDB.

            table = tables.TableReader(self.data, (*self.column, *self.group, *self.order_by), self.dialect)
            chunks = groups(table, lexicon, (self.column[0], self.group, self.order_by), scratch)
        elif self.column:
            chunks = passages.nested(tables.TableReader(self.data, (), self.dialect), self.column, lexicon)
        else:
            chunks = passages.words(self.data, lexicon) if is_text else passages.lists(self.data, lexicon)
        return lexicon, passages.distinct(chunks) if self.baskets else chunks
