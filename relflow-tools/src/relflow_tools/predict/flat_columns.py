"""Predictions as flat columns, for a spreadsheet or a database: the answers, without what says how they came about."""

from collections.abc import Collection

import pyarrow as pa

import relflow as rf
from relflow_data.writer import flattened


def answer_columns(table: pa.Table, retained: Collection[str]) -> list[str]:
    """The flat names of the targets' members."""
    names = flattened(table.slice(0, 0)).column_names
    targets = tuple(_prefixes(table, retained))
    return [name for name in names if name.startswith(targets)]


def without_details(table: pa.Table, schema: rf.Schema, retained: Collection[str]) -> pa.Table:
    """Flat, with no `state`. `inferred` stays where it can be false, since the answer then means nothing."""
    hidden = {
        "".join(f"{node.name}." for node in (*reversed(leaf.ancestors[:-1]), leaf))
        for leaf in schema.targets
        if leaf.always_hidden
    }
    flat, details = flattened(table), set[str]()
    for prefix in _prefixes(table, retained):
        states = {f"{prefix}state.{token.name}" for token in rf.Tokens}
        # A datatype that writes no answer has only these to show.
        if {name for name in flat.column_names if name.startswith(prefix)} - states - {f"{prefix}inferred"}:
            details |= states | ({f"{prefix}inferred"} if prefix in hidden else set())
    return flat.select([number for number, name in enumerate(flat.column_names) if name not in details])


def _prefixes(table: pa.Table, retained: Collection[str]) -> list[str]:
    """How the flat names of each target begin, such as `late.`. Targets are known by their shape."""
    own = table.slice(0, 0).select([number for number, name in enumerate(table.column_names) if name not in retained])
    return [name.removesuffix("inferred") for name in flattened(own).column_names if name.endswith(".inferred")]
