"""One column of text, and a count of the ways in which its values are spelled."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, literal, stored
from relflow_data.text.census import Census, Spelling

_MISSING = "['', 'na', 'n/a', 'null', 'nan', '#n/a', '<na>', 'nat', '\\n']"
_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|HKD|SGD|INR|KRW|SEK|NOK|DKK|PLN|CZK|HUF|TRY|RUB|BRL|MXN|ZAR"
CURRENCY = rf"(?:[$€£¥₹]|\b(?:{_CODES})\b)"
GROUPING = "[ '\u2019\u00a0\u202f]"
TIME = r"(?:T|,? +)(\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|[0-3]\d\.[01]\d\.\d\d"
    rf"|\d\d?[-/. ]+{_MONTH}[-/, ]+(?:\d\d)?\d\d|{_MONTH} \d\d?,? \d{{4}}"
)
DATE = f"(?i)(?:{_DAY})(?:{TIME})?"
_EXPONENT = r"([eE][+-]?\d+)?"
_WHOLE = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}({GROUPING}\d{{3}})+)"
#: Unsigned numbers, by their decimal mark.
NUMBER = {
    ".": rf"(({_WHOLE}|[1-9]\d{{0,2}}(,\d\d)*(,\d{{3}})+)(\.\d*)?|\.\d+){_EXPONENT}|(?i:inf|infinity)",
    ",": rf"(({_WHOLE}|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d+)?|,\d+){_EXPONENT}|(?i:inf|infinity)",
}


class CellError(rf.DataError):
    """A cell's text cannot be read. `problem` is the message without its remedy, which may name a command's flag."""

    problem: str


def trimmed(value: str) -> str:
    return f"trim({value}, ' \t\n\u00a0')"


def unsigned(value: str) -> str:
    """SQL for a number without its sign, currency, percent sign or an accountant's brackets."""
    bare = rf"regexp_replace({value}, '^\((.*)\)$', '\1')"
    space = "[ \u00a0\u202f]?"
    return f"regexp_replace({bare}, '^[-+\u2212]?({CURRENCY}{space}-?)?|{space}({CURRENCY}|%)$', '', 'g')"


_SPELLING = rf"""CASE
    WHEN regexp_matches(s, '^\pL\D{{8}}\D*$') THEN 'word'
    WHEN regexp_full_match(s, '-?(0|[1-9]\d{{0,17}})') THEN 'integer'
    WHEN regexp_full_match(s, '-?(0\.\d+|[1-9]\d*\.(\d\d?|\d{{4,}}))') THEN '.'
    WHEN lower(s) IN ('true', 'false') THEN 'boolean'
    WHEN regexp_full_match(s, {literal(DATE)}) THEN 'date'
    WHEN regexp_full_match(s, '0\d+([.,]\d+)?|\+\d{{8,}}') THEN 'padded'
    WHEN regexp_full_match(s, '[+-]?\d+') AND try_cast(s AS BIGINT) IS NOT NULL THEN 'integer'
    WHEN regexp_full_match(s, '-?\d+|\d+[eE]\d+') THEN 'long'
    WHEN regexp_full_match(u, '[1-9]\d{{0,2}}\.\d{{3}}') THEN '.?'
    WHEN regexp_full_match(u, '[1-9]\d{{0,2}},\d{{3}}') THEN ',?'
    WHEN regexp_full_match(u, {literal(_WHOLE + _EXPONENT + "|(?i:inf|infinity)")}) THEN 'amount'
    WHEN regexp_full_match(u, {literal(NUMBER["."])}) THEN '.'
    WHEN regexp_full_match(u, {literal(NUMBER[","])}) THEN ','
    WHEN regexp_full_match(s, '\S*\d\S*') AND NOT starts_with(s, '#DIV') THEN 'code'
    WHEN regexp_matches(s, '^[^#]*\pL') THEN 'word'
    ELSE 'sign' END"""


@dataclass(frozen=True)
class Column:
    """`query` gives the values `v` and their rows `r`. `place` names the file and line of a row.

    A column that is `counted` with others has their census, and its number in it, instead of a query.
    """

    connection: Connection
    name: str
    query: str
    place: Callable[[int], str]
    dialect: Dialect
    counted: tuple[Census, int] | None = None

    @property
    def verbatim(self) -> bool:
        """Whether --text names it."""
        return any(name.removeprefix("/").casefold() == self.name.casefold() for name in self.dialect.text)

    def text(self, value: str) -> str:
        """SQL for a value as it is written, unless --null names it."""
        if not self.dialect.null:
            return value
        named = ", ".join(literal(each.strip()) for each in self.dialect.null)
        missing = f"list_contains([{named}], {trimmed(value)})"
        numbers = [pattern for each in self.dialect.null if (pattern := _same_number(each.strip(), self.dialect))]
        if numbers and not self.verbatim:
            missing += f" OR regexp_full_match({trimmed(value)}, {literal('|'.join(numbers))})"
        return f"CASE WHEN NOT ({missing}) THEN {value} END"

    def present(self, value: str) -> str:
        """SQL for a value that is not a label, and so is null however its absence is spelled."""
        return (
            rf"CASE WHEN regexp_full_match({value}, '-?\d(.*\d)?') THEN {self.text(value)} "
            f"WHEN NOT list_contains({_MISSING}, lower({trimmed(value)})) THEN {trimmed(self.text(value))} END"
        )

    def census_of(self, counts: str) -> Census:
        """A census of columns in this one's dialect."""
        spelling = _SPELLING.replace("(u, ", f"({unsigned('s')}, ")
        if self.dialect.date_format:
            fits = f"try_strptime(s, {literal(self.dialect.date_format)}) IS NOT NULL"
            spelling = f"CASE WHEN {fits} THEN 'date' ELSE {spelling} END"
        return Census(self.connection, counts, self.present("v"), spelling)

    @cached_property
    def _census(self) -> tuple[Census, int]:
        counts = f"SELECT 0 c, v, count(*) n, min(r) r FROM ({self.query}) GROUP BY v"
        return self.counted or (self.census_of(stored(self.connection, counts)), 0)

    @property
    def spellings(self) -> dict[str, Spelling]:
        census, index = self._census
        return census.spellings(index)

    def first(self, condition: str, beside: str | None = None) -> Spelling | None:
        """The values `s` that meet a condition, if there are any. With `beside`, the column must hold that too."""
        census, index = self._census
        return census.first(index, condition, beside)

    def refusal(self, found: Spelling, problem: str, remedy: str = "") -> CellError:
        shown = found.value if len(found.value) <= 60 else found.value[:60] + "..."
        problem = f"{self.place(found.row)}, column {self.name!r}: {shown!r} {problem}"
        error = CellError(f"{problem} {remedy}".rstrip())
        error.problem = problem
        return error

    def misfit(self, found: Spelling, noun: str, remedy: str = "") -> rf.DataError:
        return self.refusal(
            found, f"is not {noun}.", f"Correct it, or pass --null {found.value!r:.60} if it means missing.{remedy}"
        )


def _same_number(null: str, dialect: Dialect) -> str | None:
    """A pattern for a number with any trailing zeros. Three digits after the other mark are thousands."""
    if not (found := re.fullmatch(r"(-?(?:0|[1-9]\d*))(?:[.,](?!\d{3}$)(\d*?)0*)?", null, re.ASCII)):
        return None
    whole, fraction = found[1], found[2] or ""
    mark, other = (",", ".") if dialect.decimal == "," else (".", ",")
    zeros = "|".join("0" * count for count in range(7) if len(fraction) + count != 3)
    return f"{whole}([{mark}]{fraction}0*|[{other}]{fraction}({zeros})){'' if fraction else '?'}"


def matched(names: list[str], wanted: pa.Schema | pa.StructType | None) -> list[str]:
    """The names, with those that differ from a wanted one only in letter case or padding spelled as it is."""
    known = [] if wanted is None else [field.name for field in wanted]
    absent = {name.strip().casefold(): name for name in known if name not in names}
    return [name if name in known else absent.get(name.strip().casefold(), name) for name in names]
