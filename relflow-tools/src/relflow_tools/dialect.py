"""How a text file is written, where the file itself cannot say."""

from dataclasses import dataclass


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
    """

    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    null: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    sheet: str | None = None
