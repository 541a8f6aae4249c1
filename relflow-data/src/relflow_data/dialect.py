"""How a text file is written, where the file itself cannot say."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import pydantic

import relflow as rf

#: Without a `first_year`, two digits are one of the hundred years from this on. It is fixed, so that a value never
#: depends on when its file is read.
USUAL_FIRST_YEAR = 1940


@dataclass(frozen=True)
class Dialect:
    """None stands for what the file shows. A file that allows two readings is refused until one is chosen here.

    Attributes:
        separator: What stands between columns.
        decimal: The decimal mark, "." or ",".
        date_format: How dates and times are spelled, as for `strptime`.
        encoding: The text's encoding, if it is not UTF-8.
        null: Further spellings of a missing value.
        text: Columns to keep as they are written, such as codes. A nested one is named as `orders/sku`.
        sheet: The sheet of a workbook, if several hold data.
        first_year: A year of two digits is one of the hundred from this year on.
    """

    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    null: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    sheet: str | None = None
    first_year: int | None = None

    def checked(self) -> Self:
        """With a tab for its spellings on a command line. Options that no file could have are refused."""
        separator = "\t" if self.separator in ("\\t", "tab") else self.separator
        if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
            raise rf.SchemaError(f"--separator {separator!r} is not one character. Pass one such as ';', or tab.")
        if self.decimal not in (None, ".", ","):
            raise rf.SchemaError(f"--decimal {self.decimal!r} is not a decimal mark. Pass . or ,")
        if self.first_year is not None and not 1000 <= self.first_year <= 9900:
            raise rf.SchemaError(f"--first-year {self.first_year} is not a year of four digits. Pass one such as 1930.")
        return replace(self, separator=separator)


def _completed(stored: Any) -> Any:
    """Releases that stored no `first_year` read two digits by the usual one, even into the future."""
    return {"first_year": USUAL_FIRST_YEAR} | stored if isinstance(stored, dict) else stored


#: A dialect as pydantic reads it from a model or from records.
StoredDialect = Annotated[Dialect, pydantic.BeforeValidator(_completed)]
