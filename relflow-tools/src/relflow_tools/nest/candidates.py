"""Records for pairs: each entity beside each candidate that is known at its cutoff."""

import relflow as rf
from relflow_tools.nest.expressions import column, quote
from relflow_tools.nest.levels import CANDIDATE, Node
from relflow_tools.nest.spec import Candidates, Period
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.timelines import timeline
from relflow_tools.nest.workspace import blaming


def plan_candidates(database: Database, root: Node, given: Candidates, entity: list[str]) -> Node:
    """The candidates' level. Its fields begin with its key."""
    place, cutoffs, above = "records.candidates", database.spec.cutoffs, root.line
    if cutoffs and cutoffs.each:
        raise rf.SchemaError(f"{place}: each: event has one record for each row. Give a grid or a table of cutoffs.")
    source = database.source(given.table, f"{place}.table") if given.table else above.source
    time = given.time or (source.spec.time if given.table else above.link.time)
    by = database.keys(source, above.source, given.by, f"{place}.by")
    names = [column(name, source.columns, f"{place}.group") for name in given.group or source.spec.key]
    key = [name for name in names if name not in by]
    if not key or {name.lower() for name in key} & {name.lower() for name in entity}:
        raise rf.SchemaError(
            f"{place}: give group:, the column of {source.name} that names a candidate. "
            "A column that names the entity goes under by:."
        )
    with blaming(place):
        link = Period(by=by, time=time, where=given.where, window=given.window)
        line = timeline(database, AsOf(database, source, time), link, given.group, place)
    node = Node.of(database, place, line, [root.select(database, quote(name), place) for name in by.values()])
    node.key = key
    for name, text in ({name: quote(name) for name in key} | given.fields).items():
        node.fields[name] = node.select(database, text, f"{place}.fields.{name}")
    return node


def add_candidates(database: Database, records: str, node: Node, items: str) -> str:
    """Each of `records` once for each of its candidates among `items`, in the order in which those first appeared."""
    shared = list(dict.fromkeys(["_rf_at", "_rf_until", *node.keys]))
    known = "".join(f"p.{key} = i.{quote(name)} AND " for key, name in zip(node.keys, node.line.link.by, strict=True))
    same = " AND ".join(f"p.{name} IS NOT DISTINCT FROM a.{name}" for name in shared)
    values = "".join(f", c.{name} AS {CANDIDATE}{name}" for name in node.values)
    with blaming(node.place):
        # Records that have the same candidates share their aggregates, which are then worked out once.
        asks = database.store(
            f"SELECT *, row_number() OVER () AS _rf_id FROM (SELECT DISTINCT {', '.join(shared)} FROM {records})"
        )
        found = node.store(
            database,
            "SELECT p._rf_id AS _rf_parent, i._rf_seq AS _rf_item, p._rf_at, p._rf_until, 0 AS _rf_own "
            f"FROM {asks} p JOIN {items} i ON {known}i._rf_known < p._rf_until",
        )
        pairs = database.store(
            f"SELECT p.* EXCLUDE (_rf_id){values}, p._rf_id AS _rf_entity, "
            "row_number() OVER (ORDER BY p._rf_id, c._rf_item) AS _rf_id "
            f"FROM {records} p JOIN {asks} a ON {same} JOIN {found} c ON c._rf_parent = a._rf_id"
        )
    alone = f"{records} p ANTI JOIN {pairs} c ON c._rf_entity = p._rf_id"
    database.note("no_candidates", node.place, alone, "entities left out at a cutoff, for having no candidate")
    return pairs
