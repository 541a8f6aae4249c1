"""An exported file is handed to others, so it keeps only what scoring needs of the model's memory of its data."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from relflow.arrow.summary import Summary
from relflow.schema.tree import Schema

#: The keys of a spec's table that say where its rows came from.
_ORIGIN = ("file", "sheet", "database", "table", "query")


def shared_summary(training: Mapping[str, Summary], schema: Schema) -> dict[str, Any]:
    """What the drift warning reads. A percentile is one record's own value."""
    inputs = (at for at in training if at in schema.branches or at in schema.requests)
    return {at: asdict(replace(training[at], percentiles=(), labels={})) for at in inputs}


def shared_provenance(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Of the spec that the commands keep under `roles`, only the rules that turn rows into a record's inputs."""
    roles = provenance.get("roles")
    spec = roles.get("spec") if isinstance(roles, dict) else None
    if not (isinstance(roles, dict) and isinstance(spec, dict) and isinstance(spec.get("tables"), dict)):
        return dict(provenance)
    rules = {key: spec[key] for key in ("cutoffs", "records") if key in spec}
    tables = {name: table if isinstance(table, dict) else {} for name, table in spec["tables"].items()}
    mentions = json.dumps([rules, next(iter(tables), None), [table.get("lookup") for table in tables.values()]])
    for name, table in tables.items():
        used = json.dumps(name) in mentions
        tables[name] = {key: value for key, value in table.items() if used and key not in _ORIGIN}
    return {**provenance, "roles": roles | {"spec": {"tables": tables, **rules}}}
