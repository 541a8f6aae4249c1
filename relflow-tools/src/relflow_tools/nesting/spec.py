"""The YAML file that says how tables become records."""

import difflib
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml
from pydantic import BeforeValidator, Field, model_validator

import relflow as rf
from relflow_tools.strict_yaml import read_yaml

MAX_BYTES = 1_000_000
#: Levels of YAML. A list of records takes two.
MAX_DEPTH = 40


def closest(name: str, names: Iterable[str]) -> str:
    known = {each.lower(): each for each in names}
    near = difflib.get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {known[near[0]]}?" if near else f"Choose from: {', '.join(list(known.values())[:40])}."


def instant(value: object) -> datetime:
    """A time in UTC, without a zone."""
    try:
        time = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{value} is not a time. Write 2024-03-01 or 2024-03-01T08:30:00+01:00") from None
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


def _span(value: object) -> str:
    if not re.fullmatch(r"[1-9]\d{0,5} (second|minute|hour|day|week|month|year)s?", str(value)):
        raise ValueError(f"{value} is not a length of time. Write it as 30 days, 90 minutes or 1 month")
    return str(value)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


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


Instant = Annotated[datetime, BeforeValidator(instant)]
Span = Annotated[str, BeforeValidator(_span)]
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
            if key not in names:
                raise ValueError(f"unknown key {key}. {closest(str(key), names)}")
        return given


class Table(Part, frozen=True):
    file: str
    key: Names = []
    time: str | None = None
    until: Instant | None = None
    text: Names = []
    missing: Names = []
    lookup: dict[str, Pairs] = {}
    derive: dict[str, str] = {}
    where: str | None = None


class Link(Part, frozen=True):
    """Which rows belong to a record or an item. `by` maps their columns to those of the level above."""

    table: str | None = None
    by: Pairs = {}
    time: str | None = None
    where: str | None = None


class Latest(Link, frozen=True):
    value: str


class Target(Link, frozen=True):
    value: str
    window: Span | None = None
    default: Annotated[bool | int | float | str | list[Any] | None, BeforeValidator(_default)] = None


class Level(Link, frozen=True):
    group: Names = []
    last: Annotated[int, Field(gt=0, lt=2**31, strict=True)] | None = None
    fields: Pairs = {}
    latest: dict[str, Latest] = {}
    lists: dict[str, "Level"] = {}


class Candidates(Link, frozen=True):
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
        grid = [self.start, self.to, self.every]
        if (
            any(grid) + bool(self.table) + bool(self.each) != 1
            or any(grid) != all(grid)
            or (self.by and not self.table)
        ):
            raise ValueError("give either from, to and every, or table (with by), or each: event")
        if self.start and self.to and self.start > self.to:
            raise ValueError("from is after to. Swap them")
        return self


Boundary = Annotated[float | datetime, BeforeValidator(lambda x: x if isinstance(x, float) else instant(x))]


class Splits(Part, frozen=True):
    """The times at which `validate` and `test` begin, or their shares of the entities."""

    validation: Boundary | None = Field(None, alias="validate")
    test: Boundary | None = None
    by: Names = []
    seed: int = 0

    @property
    def parts(self) -> dict[str, float | datetime]:
        return {name: at for name, at in (("validate", self.validation), ("test", self.test)) if at is not None}

    @property
    def timed(self) -> bool:
        return any(isinstance(each, datetime) for each in self.parts.values())

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        times = [each for each in self.parts.values() if isinstance(each, datetime)]
        shares = [each for each in self.parts.values() if isinstance(each, float)]
        if bool(times) == bool(shares) or (times and self.by):
            raise ValueError("give validate and test either as times, or as shares such as 0.1 (with by)")
        if times != sorted(set(times)):
            raise ValueError("validate must begin before test")
        if not (all(share > 0 for share in shares) and sum(shares) < 1):
            raise ValueError("shares must be above 0 and leave some for training")
        return self


class Spec(Part, frozen=True):
    tables: dict[str, Annotated[Table, BeforeValidator(lambda x: {"file": x} if isinstance(x, str) else x)]]
    cutoffs: Cutoffs | None = None
    records: TopLevel
    targets: dict[str, Annotated[Target, BeforeValidator(lambda x: {"value": x} if isinstance(x, str) else x)]] = {}
    unknown_targets: Literal["keep", "drop"] = "keep"
    splits: Splits | None = None

    def stored(self) -> dict[str, Any]:
        """As JSON that may be shared: it has no absolute path."""
        given = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        for table in given["tables"].values():
            if Path(table["file"]).is_absolute():
                table["file"] = Path(table["file"]).name
        return given


def _parse(text: bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
    return read_yaml(text, MAX_DEPTH)


def load(path: Path) -> Spec:
    try:
        with path.open("rb") as file:
            given = _parse(file.read(MAX_BYTES + 1))
    except rf.SchemaError as error:
        raise rf.SchemaError(f"{path} cannot be read: {error}") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise rf.SchemaError(f"{path} cannot be read: {error}. Give a YAML file with tables and records.") from error
    try:
        return Spec.model_validate(given)
    except pydantic.ValidationError as error:
        lines = [
            f"{path}: {'.'.join(map(str, each['loc'])) or 'top level'}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()[:5]
        ]
        raise rf.SchemaError("\n".join(lines)) from None
