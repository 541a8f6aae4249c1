"""An entity with no time of its own begins with its first timed row.

A table of sellers that was saved last week has those who joined after a cutoff too. If they had records at that cutoff,
an empty history would foretell a first sale.
"""

from collections.abc import Mapping

from relflow_tools.nest.clock import ALWAYS
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.levels import Node
from relflow_tools.nest.links import Joined, join
from relflow_tools.nest.spec import Period
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import row_times
from relflow_tools.nest.tables.sources import Source, matching


def begun_items(database: Database, root: Node, node: Node) -> str:
    """The items of the entities' level or of the candidates', with the time of their first row as `_rf_known`."""
    line, level, cutoffs = node.line, database.spec.records, database.spec.cutoffs
    # A table of cutoffs says itself that the entity is there.
    if not (cutoffs and database.delays_values) or line.link.time or (cutoffs.table and node is root):
        return line.items
    names = {name.lower() for name in node.key or line.group or line.source.spec.key}

    def firsts(link: Period, place: str, below: Node | None) -> list[str]:
        joined: Joined = join(database, root, link, place, target=below is None)
        pairs = joined.by if node is root else joined.offered
        pairs = {left: right for left, right in pairs.items() if right.lower() in names}
        if names != {name.lower() for name in pairs.values()}:
            return []
        return _firsts(database, joined.source, joined.link.time, pairs, below, place)

    children, links = root.latest | root.lists, level.latest | level.lists
    inputs = [each for name, child in children.items() for each in firsts(links[name], child.place, child)]
    targets = [
        each
        for name, target in database.spec.targets.items()
        if target.has_rows and database.can_read(target.table or root.line.source.name)
        for each in firsts(target, f"targets.{name}", None)
    ]
    queries = list(dict.fromkeys([*inputs, *targets]))
    seen = " UNION ALL BY NAME ".join(queries)
    any_row = f"SELECT EXISTS ({seen})" if queries else "SELECT false"
    # One entity's rows show when it began only if no other table, and no other entity, has a say.
    shown = database.fact(
        f"{node.place} begin in their inputs",
        any_row if node is root and set(targets) <= set(inputs) else "SELECT false",
    )
    if not (database.value(any_row) if database.advises else shown and queries):
        return line.items
    pairs = {name: name for name in names}
    first = f"(SELECT {', '.join(map(quote, sorted(names)))}, min(_rf_known) AS _rf_known FROM ({seen}) GROUP BY ALL)"
    message = (
        f"rows of {line.source.name} left out, as no row with a time shows that they existed. "
        f"To keep them, give {line.source.name} the time: at which each began"
    )
    database.note("never_seen", node.place, f"{line.items} a ANTI JOIN {first} b ON {matching(pairs)}", message)
    return database.store(
        f"SELECT a.* REPLACE (b._rf_known AS _rf_known) FROM {line.items} a JOIN {first} b ON {matching(pairs)}"
    )


def _firsts(
    database: Database, source: Source, time: str | None, pairs: Mapping[str, str], node: Node | None, place: str
) -> list[str]:
    """Queries for when rows of `source` name a parent, whose columns are those that `pairs` maps to.

    Rows without a time do so through the timed rows under them, in `node`.
    """
    keys = "".join(f"a.{quote(left)} AS {quote(right)}, " for left, right in pairs.items())
    if time:
        known = row_times(database, source, time, place).known
        since = f"greatest({known}, {'_rf_from' if source.corrected else ALWAYS})"
        return [f"SELECT {keys}min({since}) AS _rf_known FROM {source.sql} a WHERE {known} IS NOT NULL GROUP BY ALL"]
    queries = []
    for child in (node.latest | node.lists).values() if node else ():
        link = child.line.link
        same = matching({name: name for name in link.by.values()})
        for inner in _firsts(database, child.line.source, link.time, link.by, child, child.place):
            queries.append(f"SELECT {keys}b._rf_known FROM {source.sql} a JOIN ({inner}) b ON {same}")
    return queries
