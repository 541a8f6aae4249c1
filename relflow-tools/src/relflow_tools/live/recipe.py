"""The part of a model's spec that builds records, and the columns that it reads."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pydantic

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.roles import EDITION, Roles
from relflow_tools.live import limits
from relflow_tools.nest.spec import Level, Spec, load

#: Where the rows came from, which live scoring never looks at.
_ORIGIN = {"file", "sheet", "database", "table", "query"}
_RETRAIN_ADVICE = "Build the records with relflow nest, and train on them with relflow fit."


@dataclass(frozen=True)
class Input:
    """A table that the caller gives. Tables with the same `identity` have the same rows."""

    schema: pa.Schema
    identity: int
    dialect: Dialect | None


@dataclass(frozen=True)
class Recipe:
    """`spec` has no targets, splits or origins. `known` has the names of all tables, even those that it leaves out."""

    spec: Spec
    inputs: dict[str, Input]
    known: tuple[str, ...]
    edition: int
    facts: frozenset[str]

    @classmethod
    def of(cls, stored: Any) -> Self:
        """From `provenance["roles"]`."""
        if not isinstance(stored, Mapping) or stored.get("spec") is None:
            raise rf.SchemaError(f"The model has no spec that says how rows become records. {_RETRAIN_ADVICE}")
        as_text(stored)
        try:
            roles = Roles.model_validate(stored)
            whole = load(roles.spec or {})
            schemas = {name: source.arrow_schema() for name, source in roles.sources.items()}
        except (pydantic.ValidationError, pa.ArrowException, ValueError, OSError, RecursionError) as error:
            problem = str(error).partition("\n")[0][:200]
            raise rf.SchemaError(f"The model's spec is damaged ({problem}). {_RETRAIN_ADVICE}") from None
        if roles.edition > EDITION:
            raise rf.SchemaError("The model's records were built by a later relflow. Upgrade relflow-tools.")
        if len(whole.tables) > limits.TABLES:
            raise rf.SchemaError(f"The model's spec has more than {limits.TABLES} tables. Score with nest and predict.")
        if any(each.dialect and each.dialect.decimal not in (None, ".", ",") for each in roles.sources.values()):
            raise rf.SchemaError(f"The model's spec is damaged (a decimal mark is neither . nor ,). {_RETRAIN_ADVICE}")
        needed, inputs = _needed(whole), {}
        given = whole.model_dump(mode="json", by_alias=True, exclude_unset=True, include={"cutoffs", "records"})
        given["tables"] = {
            name: whole.tables[name].model_dump(mode="json", exclude_unset=True, exclude=_ORIGIN) for name in needed
        }
        spec = load(given)
        looked_up = {name for table in spec.tables.values() for name in table.lookup}
        for name in needed:
            if name not in schemas:
                raise rf.SchemaError(f"The model's spec lacks the types of the table {name}. {_RETRAIN_ADVICE}")
            schema, source = schemas[name], roles.sources[name]
            read = set(schema.names if name in looked_up else spec.mentioned(schema.names))
            inputs[name] = Input(pa.schema([each for each in schema if each.name in read]), source.rows, source.dialect)
        return cls(spec, inputs, tuple(whole.tables), roles.edition, frozenset(roles.facts))

    @property
    def schemas(self) -> dict[str, pa.Schema]:
        return {name: each.schema for name, each in self.inputs.items()}

    def takes_whole_rows(self, table: str) -> bool:
        """Whether an expression may use a row that it looks up as one value, and not only as `products.price`."""
        texts = [text for each in self.spec.tables.values() for text in (*each.derive.values(), each.where or "")]
        parts: list[Any] = [self.spec.records.model_dump()]
        for part in parts:
            if isinstance(part, dict):
                parts += [value for key, value in part.items() if key != "table"]
            texts += [part] if isinstance(part, str) else []
        alone = re.compile(rf'(?<![\w.]){re.escape(table)}(?!\w|"?\s*\.)', re.IGNORECASE)
        return any(table in each.lookup for each in self.spec.tables.values()) and any(map(alone.search, texts))


def as_text(roles: Any) -> str:
    """`provenance["roles"]` as JSON."""
    try:
        text = json.dumps(roles)
    except (TypeError, ValueError, RecursionError) as error:
        raise rf.SchemaError(f"The model's spec is damaged ({error!s:.200}). {_RETRAIN_ADVICE}") from None
    if len(text) > limits.SPEC_BYTES:
        raise rf.SchemaError(f"The model's spec has more than {limits.SPEC_BYTES:,} bytes. {_RETRAIN_ADVICE}")
    return text


def _needed(spec: Spec) -> list[str]:
    """The tables that records are made from, beginning with the entities' own."""
    top = spec.records
    names = [top.table or next(iter(spec.tables), None), top.candidates and top.candidates.table]
    levels: list[Level] = [top]
    for level in levels:
        levels += level.lists.values()
        names += [level.table, *(latest.table for latest in level.latest.values())]
    needed = list(dict.fromkeys(name for name in names if name is not None and name in spec.tables))
    for name in needed:
        needed += [other for other in spec.tables[name].lookup if other in spec.tables and other not in needed]
    return needed
