"""The YAML file that says how tables become records."""

import json
import operator
import os
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml
from pydantic import BeforeValidator, Field, model_validator

import relflow as rf
from relflow_data.databases.relations import without_password
from relflow_data.locations import Location, as_url
from relflow_data.misspelling import suggestion
from relflow_data.strict_yaml import read_yaml

MAX_BYTES = 1_000_000
#: Levels of YAML. A list of records takes two.
MAX_DEPTH = 40


def instant(value: object) -> datetime:
    """A time in UTC, without a zone."""
    try:
        time = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{value} is not a time. Write 2024-03-01 or 2024-03-01T08:30:00+01:00") from None
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


def time_or_number(value: object) -> datetime | int | float:
    """Whether 20240301 is a date is left until the tables' times are known."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,20}(\.\d{1,20})?", value):
        return float(value) if "." in value else int(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else instant(value)


def _comparable(times: list[Any]) -> list[Any]:
    """The times in a form that can be compared."""
    return list(map(instant, times)) if any(isinstance(each, datetime) for each in times) else times


def file_name(value: Any) -> Any:
    value = _path(value)
    try:
        if isinstance(value, str) and not as_url(value) and "://" in value:
            raise ValueError(
                "a file is a local path, or an s3://, gs:// or abfs:// URL. A database's URL goes under database:, "
                "with table: or query:"
            )
    except rf.SchemaError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    return value


def _span(value: object) -> str | float:
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 1e-6:
        return value
    if not re.fullmatch(r"[1-9]\d{0,5} (second|minute|hour|day|week|month|year)s?", str(value)):
        raise ValueError(f"{value} is not a length of time. Write it as 30 days, 90 minutes or 1 month")
    return str(value)


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _default(value: object) -> object:
    if isinstance(value, list) and value:
        raise ValueError("the only list that can be a default is the empty one. Write []")
    return value


def _pairs(value: object) -> dict[Any, Any]:
    """`a`, `[a, {b: c}]` and `{a: a, b: c}` all become mappings."""
    pairs: dict[Any, Any] = {}
    for each in _listed(value):
        for name, meaning in each.items() if isinstance(each, dict) else [(str(each), each)]:
            if name in pairs:
                raise ValueError(f"{name} is given twice. Remove one")
            pairs[name] = meaning
    return pairs


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Instant = Annotated[datetime | int | float, BeforeValidator(time_or_number)]
Span = Annotated[int | float | str, BeforeValidator(_span)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Pairs = Annotated[dict[str, str], BeforeValidator(_pairs)]


class Part(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        names = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(given, dict):
            raise ValueError(f"expected a mapping, with keys from: {', '.join(names)}")
        for key in given:
            if key not in names and "database" in given and not str(key).isalpha():
                # In braces, a comma splits a URL, and what follows it may be part of a password.
                raise ValueError("there is an unknown key. Put the database's URL in quotes")
            if key not in names:
                raise ValueError(f"unknown key {key}. {suggestion(str(key), names)}")
        return given


class Table(Part, frozen=True):
    file: Annotated[str | None, BeforeValidator(file_name)] = None
    sheet: str | None = None
    database: Annotated[str | None, BeforeValidator(_path)] = Field(None, repr=False)
    table: str | None = None
    query: str | None = None
    key: Names = []
    time: str | None = None
    until: Instant | None = None
    planned: Names = []
    text: Names = []
    missing: Names = []
    lookup: dict[str, Pairs] = {}
    derive: dict[str, str] = {}
    where: str | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.database) != bool(self.table) + bool(self.query) or (self.database and (self.file or self.sheet)):
            raise ValueError("give either file (with sheet), or database with one of table and query")
        return self


class Link(Part, frozen=True):
    """Which rows belong to a record or an item. `by` maps their columns to those of the level above."""

    table: str | None = None
    by: Pairs = {}
    time: str | None = None
    where: str | None = None


class Period(Link, frozen=True):
    """A link whose rows may be limited to a `window`: before the cutoff for an input, and after it for a target."""

    window: Span | None = None


class Latest(Period, frozen=True):
    value: str


class Target(Period, frozen=True):
    """A `value`, or a time to an event: a `wait` for the next row, or the record's own `duration` and `observed`."""

    value: str | None = None
    known: str | None = None
    default: Annotated[bool | int | float | str | list[Any] | None, BeforeValidator(_default)] = None
    wait: Literal["days", "hours", "minutes", "seconds", "time"] | None = None
    duration: str | None = None
    observed: str | None = None

    @property
    def has_rows(self) -> bool:
        """Whether its answer is found in rows of a table, and not in the record's own values."""
        return self.duration is None and not self.model_fields_set <= {"value", "known"}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        if given & {"duration", "observed"}:
            if given - {"known"} != {"duration", "observed"}:
                raise ValueError("give duration and observed together, and nothing else but known")
        elif len(given & {"value", "wait"}) != 1:
            raise ValueError("give either value, or wait (such as wait: days), or duration and observed")
        elif {"wait", "default"} <= given:
            raise ValueError("a wait needs no default, as one with no row ends with observed: false. Remove it")
        elif {"wait", "known"} <= given:
            raise ValueError("a wait is known when its row is. Remove known, and give that as its time")
        return self


class Level(Period, frozen=True):
    group: Names = []
    last: Annotated[int, Field(gt=0, lt=2**31, strict=True)] | None = None
    fields: Pairs = {}
    latest: dict[str, Latest] = {}
    lists: dict[str, "Level"] = {}


class Candidates(Period, frozen=True):
    group: Names = []
    fields: Pairs = {}


class TopLevel(Level, frozen=True):
    candidates: Candidates | None = None


class Cutoffs(Part, frozen=True):
    start: Instant | None = Field(None, alias="from")
    to: Instant | None = None
    every: Span | None = None
    table: str | None = None
    by: Pairs = {}
    each: Literal["event"] | None = None
    lead: Span | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        grid = [each is not None for each in (self.start, self.to, self.every)]
        if (
            any(grid) + bool(self.table) + bool(self.each) != 1
            or any(grid) != all(grid)
            or (self.by and not self.table)
        ):
            raise ValueError("give either from, to and every, or table (with by), or each: event")
        if all(grid) and operator.gt(*_comparable([self.start, self.to])):
            raise ValueError("from is after to. Swap them")
        return self


class Splits(Part, frozen=True):
    """The times at which `validate` and `test` begin, or their shares of the entities. Only shares are floats."""

    validation: Instant | None = Field(None, alias="validate")
    test: Instant | None = None
    by: Names = []
    seed: int = 0

    @property
    def parts(self) -> dict[str, float | datetime]:
        return {name: at for name, at in (("validate", self.validation), ("test", self.test)) if at is not None}

    @property
    def timed(self) -> bool:
        return not any(isinstance(each, float) for each in self.parts.values())

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        times = _comparable([each for each in self.parts.values() if not isinstance(each, float)])
        shares = [each for each in self.parts.values() if isinstance(each, float)]
        if bool(times) == bool(shares) or (times and self.by):
            raise ValueError("give validate and test either as times, or as shares such as 0.1 (with by)")
        if times != sorted(set(times)):
            raise ValueError("validate must begin before test")
        if not (all(share > 0 for share in shares) and sum(shares) < 1):
            raise ValueError("shares must be above 0 and leave some for training")
        return self


def _table(value: object) -> object:
    return {"file": value} if isinstance(value, str | os.PathLike) else value


class Spec(Part, frozen=True):
    tables: dict[str, Annotated[Table, BeforeValidator(_table)]]
    cutoffs: Cutoffs | None = None
    records: TopLevel
    targets: dict[str, Annotated[Target, BeforeValidator(lambda x: {"value": x} if isinstance(x, str) else x)]] = {}
    unknown_targets: Literal["keep", "drop"] = "keep"
    splits: Splits | None = None

    def stored(self) -> dict[str, Any]:
        """As JSON that may be shared: it has no password, no absolute path and no bucket."""
        given = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        for table in given["tables"].values():
            for key in ("file", "database"):
                if url := as_url(table.get(key) or ""):
                    table[key] = url.name
            if table.get("database"):
                table["database"] = without_password(table["database"])
            for key in ("file", "database"):
                if table.get(key) and Path(table[key]).is_absolute():
                    table[key] = Path(table[key]).name
        return given

    def mentioned(self, columns: Iterable[str]) -> list[str]:
        """The columns whose names occur anywhere in the spec, even by chance. No expression can reach another."""
        text = json.dumps(self.model_dump(mode="json", exclude_unset=True), ensure_ascii=False).lower()
        # A name with a sign that SQL or JSON escapes cannot be searched for.
        return [name for name in columns if name.lower() in text or re.search(r"[\"'\\\x00-\x1f]", name)]

    def times(self) -> list[tuple[str, str]]:
        """Each table and column that is named as a time, beginning with those that records are made from."""
        home = self.records.table or next(iter(self.tables), "")
        links: list[tuple[str, Link]] = [(home, self.records)]
        for table, link in links:
            if isinstance(link, Level):
                links += [(each.table or table, each) for each in (*link.lists.values(), *link.latest.values())]
        links += [(each.table or home, each) for each in (self.records.candidates, *self.targets.values()) if each]
        own = {name: table.time for name, table in self.tables.items()}
        named = [(table, link.time or own.get(table)) for table, link in links]
        return [(table, time) for table, time in (*named, *own.items()) if time]


def _parse(text: bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
    return read_yaml(text, MAX_DEPTH)


def _read(path: Location) -> Any:
    advice = "Give a YAML file with tables and records."
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_BYTES + 1))
    except rf.SchemaError as error:
        problem = str(error)
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may hold a password.
        mark = error.problem_mark or error.context_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        problem = f"{where}{error.problem or error.context}. {advice}"
    except (OSError, ValueError, yaml.YAMLError) as error:
        problem = f"{error}. {advice}"
    raise rf.SchemaError(f"{path} cannot be read: {problem}")


def load(spec: Location | Mapping[str, Any], tables: Iterable[str] = ()) -> Spec:
    """`tables` are those that the caller has, which a spec without any takes as its own."""
    given, place = (_read(spec), spec) if isinstance(spec, Location) else (dict(spec), "spec")
    if isinstance(given, dict) and "tables" not in given and tables:
        given["tables"] = {name: {} for name in tables}
    try:
        return Spec.model_validate(given)
    except pydantic.ValidationError as error:
        lines = [
            f"{place}: {'.'.join(map(str, each['loc'])) or 'top level'}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()[:5]
        ]
    raise rf.SchemaError("\n".join(lines))
