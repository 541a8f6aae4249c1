"""Turns a plan into a spec, as a dict for `nest` and as YAML with comments. Names stay text in both."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from relflow_data.duckdb_connection import identifier
from relflow_tools.draft import names
from relflow_tools.draft.fields import Field
from relflow_tools.draft.identifiers import quoted
from relflow_tools.draft.lists import Listing
from relflow_tools.draft.question import Question
from relflow_tools.draft.tables import Column, Lookup, Reached, Table
from relflow_tools.infer.schema_file import as_comment

_WIDTH = 120


@dataclass
class Plan:
    """`target_by` joins the events that are asked about to their entity."""

    question: Question
    fields: list[Field]
    lists: list[Listing]
    target_by: list[tuple[Reached, Reached]] = field(default_factory=list)


@dataclass(frozen=True)
class _Line:
    """One of a level's fields. With a `doubt` it is only a comment."""

    name: str
    sql: str
    doubt: str | None

    @property
    def plain(self) -> str | dict[str, str]:
        return self.name if self.sql in (self.name, identifier(self.name)) else {self.name: self.sql}


class _Noted(dict[str, Any]):
    note = ""


class Spec:
    """`named` has what each field and list is called in the records, and `mentioned` the doubts that got a line."""

    def __init__(self, plan: Plan) -> None:
        question, root = plan.question, plan.question.root
        self.tables: dict[str, _Noted] = {}
        self.named: dict[Field | Listing, str] = {}
        self.mentioned: set[Column] = set()
        self._entries: dict[tuple[Table, str], str] = {}
        self._sources: dict[str, Table] = {}
        home = self._entry(root)
        records = _Noted(table=home, **({"group": question.group.name} if question.group else {}))
        keys = [question.group] if question.group else root.key
        self._fill(records, home, plan.fields, plan.lists, ["cutoff", question.name, *(each.name for each in keys)])
        target = dict(question.target)
        if question.events:
            events = self._entry(question.events)
            target = {"table": events, "by": self._by(events, home, plan.target_by), **target}
        self.document = {
            "tables": self.tables,
            "cutoffs": question.cutoffs,
            "records": records,
            "targets": {question.name: target["value"] if len(target) == 1 else target},
            "splits": question.splits,
        }

    def _entry(self, table: Table, role: str = "") -> str:
        """The table's name under `tables`. A table that is looked up in several roles has one for each."""
        if (table, role) not in self._entries:
            name = f"{role}_{table.name.rpartition('.')[2]}" if role else table.name
            # A lookup is a column of the table that makes it.
            columns = (name for each in table.children for name in each.child.names)
            name = _unused(re.sub(r"\W+", "_", name), [*self.tables, *columns], "_table")
            self._entries[table, role], self._sources[name] = name, table
            entry = self.tables[name] = _Noted(table.origin)
            entry.note = table.note
            entry |= {"key": _one([each.name for each in table.key])} if table.key else {}
            entry |= {"time": self._time(name, table.time)} if table.time else {}
            entry |= {} if table.until is None else {"until": table.until}
            entry |= {"planned": planned} if (planned := [each.name for each in table.times if each.planned]) else {}
            entry |= {"derive": dict(table.derive)} if table.derive else {}
        return self._entries[table, role]

    def _steps(self, entry: str, path: Iterable[Lookup]) -> Iterator[str]:
        for lookup in path:
            other = self._entry(lookup.parent, _role(lookup))
            self.tables[entry].setdefault("lookup", {})[other] = _pairs({a.name: b.name for a, b in lookup.pairs})
            yield (entry := other)

    def _time(self, entry: str, reached: Reached) -> str:
        return ".".join([*self._steps(entry, reached.path), reached.column.name])

    def _sql(self, entry: str, given: Field) -> str:
        paths = ([*self._steps(entry, each.path), each.column.name] for each in given.reads)
        return given.template.format(*(".".join(map(quoted, path)) for path in paths))

    def _column(self, entry: str, given: Reached | Field) -> str:
        """The name of a column that has this value, which is derived if need be."""
        if isinstance(given, Reached) and not given.path:
            return given.column.name
        value = given if isinstance(given, Field) else Field(given.column.name, "{0}", (given,))
        sql, derive = self._sql(entry, value), self.tables[entry].setdefault("derive", {})
        if sql not in derive.values():
            parents = (each.parent.name for each in self._sources[entry].lookups)
            derive[_unused(value.name, [*self._sources[entry].names, *derive, *parents, *self.tables], "_2")] = sql
        return str(next(name for name, each in derive.items() if each == sql))

    def _by(self, entry: str, above: str, by: list[tuple[Reached, Reached]]) -> Any:
        return _pairs({self._column(entry, own): self._column(above, theirs) for own, theirs in by})

    def _fill(self, level: _Noted, entry: str, fields: list[Field], lists: list[Listing], taken: list[str]) -> None:
        lines = []
        for each in sorted(fields, key=lambda each: bool(each.doubt)):
            doubted = {one.column for one in each.reads if one.column.doubt}
            if not doubted or not doubted <= self.mentioned:
                self.mentioned |= doubted
                path = each.reads[0].path if each.reads else ()
                longer = "_".join([*list(self._steps(entry, path))[-1:], each.name]) if path else f"{each.name}_label"
                name = "_".join([*filter(None, map(_role, path)), each.name])
                name = name if name.lower() not in map(str.lower, taken) else _unused(longer, taken, "_2")
                taken.append(name)
                self.named[each] = name
                lines.append(_Line(name, self._sql(entry, each), each.doubt))
        level |= {"fields": lines} if lines else {}
        own = [each.name.partition("/")[0] for each in lists if each.is_own and not isinstance(each.group, Field)]
        for listing in lists:
            # The record's only history in a table is named for that, and any other for its link too.
            short = listing.name.partition("/")[0]
            plain = listing.is_own and own.count(short) == 1 and short.lower() not in map(str.lower, taken)
            name = _unused(short if plain else listing.name.replace("/", "_by_"), taken, "_2")
            taken.append(name)
            self.named[listing] = name
            level.setdefault("lists", {})[name] = self._level(listing, entry)

    def _level(self, listing: Listing, above: str) -> _Noted:
        entry, level = above if listing.table is None else self._entry(listing.table), _Noted()
        level.note = listing.note
        level |= {} if listing.table is None else {"table": entry, "by": self._by(entry, above, listing.by)}
        level |= {"time": self._time(entry, listing.time)} if listing.time else {}
        if (group := listing.group) is not None:
            level["group"] = self._column(entry, Reached(group) if isinstance(group, Column) else group)
        level |= {name: value for name in ("where", "window", "last") if (value := getattr(listing, name))}
        self._fill(level, entry, listing.fields, listing.lists, [])
        return level

    def source(self, entry: str) -> Table:
        return self._sources[entry]

    def as_dict(self) -> dict[str, Any]:
        return dict(_plain(self.document))

    def as_yaml(self, heading: str, left_out: dict[str, str]) -> str:
        parts = [
            as_comment(heading),
            *("\n".join(_lines(name, value, "")) + "\n" for name, value in self.document.items()),
        ]
        if left_out:
            parts += ["# Also left out:", *(as_comment(f"  {name}: {reason}") for name, reason in left_out.items())]
        return "\n".join(parts).rstrip() + "\n"


def _role(lookup: Lookup) -> str:
    """What tells it from its table's other lookups of the same parent, as `origin` and `dest` do. Else nothing."""
    same = [each for each in lookup.child.lookups if each.parent is lookup.parent]
    roles = ["_".join(names.subject(each.columns[0].name)) for each in same]
    if len(same) < 2:
        return ""
    return roles[same.index(lookup)] if all(roles) and len(set(roles)) == len(roles) else lookup.columns[0].name


def _unused(name: str, taken: Iterable[str], ending: str) -> str:
    lowered = set(map(str.lower, taken))
    while name.lower() in lowered:
        name += ending
    return name


def _one(values: list[str]) -> str | list[str]:
    return values[0] if len(values) == 1 else values


def _pairs(pairs: dict[str, str]) -> Any:
    return _one(list(pairs)) if all(left == right for left, right in pairs.items()) else pairs


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return [each.plain if isinstance(each, _Line) else each for each in value if not getattr(each, "doubt", None)]
    return value


def _flow(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize, allow_unicode=True)
    # SQL has its own single quotes, which YAML would double.
    if isinstance(value, str) and "''" in text:
        text = yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize, default_style='"')
    # PyYAML would break a line at a line end within a name, unless all is in double quotes.
    if "\n" in text.strip() or not text.strip().isprintable():
        text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize, default_style='"')
    return text.strip()[1:-1]


def _lines(name: str, value: Any, indent: str) -> Iterator[str]:
    """On one line if it fits and holds no comment."""
    key, note = f"{indent}{_flow(name)}:", getattr(value, "note", "")
    note = f"  {as_comment(note)}" if note else ""
    if isinstance(value, list) and isinstance(value[0], _Line):
        yield from _field_lines(key, value, indent)
    elif not isinstance(value, dict) or (
        len(key + _flow(_plain(value)) + note) < _WIDTH and _is_flat(name, value, indent)
    ):
        yield f"{key} {_flow(_plain(value))}{note}"
    else:
        yield key + note
        for inner, each in value.items():
            yield from _lines(inner, each, indent + "  ")


def _is_flat(name: str, value: dict[str, Any], indent: str) -> bool:
    doubts = any(each.doubt for each in value["fields"]) if isinstance(value.get("fields"), list) else False
    nested = any(isinstance(each, _Noted) for each in value.values()) or "lists" in value
    has_quotes = any(isinstance(each, str) and "'" in each for each in value.values())
    return not (doubts or nested or has_quotes or (name in ("records", "targets") and not indent))


def _field_lines(key: str, lines: list[_Line], indent: str) -> Iterator[str]:
    """Within brackets, so that any line may be a comment, and one edit brings it back."""
    items = [
        _flow(each.plain).removeprefix("{").removesuffix("}") if isinstance(each.plain, dict) else _flow(each.plain)
        for each in lines
    ]
    kept = [item for item, each in zip(items, lines, strict=True) if not each.doubt]
    if len(kept) == len(items) and len(single := f"{key} [{', '.join(kept)}]") <= _WIDTH:
        yield single
        return
    rows = [""]
    for item in kept:
        rows += [""] * (bool(rows[-1]) and len(indent + rows[-1] + item) > _WIDTH - 4)
        rows[-1] += f" {item},"
    yield f"{key} ["
    yield from (f"{indent} {row}" for row in rows if row)
    for item, each in zip(items, lines, strict=True):
        if each.doubt:
            yield f"{indent}  # {item},  {as_comment(each.doubt)}"
    yield f"{indent}  ]"
