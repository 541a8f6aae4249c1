"""The user's SQL expressions, which may see one row, or one group of rows, and nothing else."""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import duckdb

import relflow as rf
from relflow_data.misspelling import suggestion
from relflow_tools.nest.clock import CONVERT

_FORBIDDEN = {
    "WINDOW": "a window function",
    "SUBQUERY": "a subquery",
    "STAR": "* or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
_CLAUSES = ("where_clause", "group_expressions", "having", "qualify", "sample", "modifiers")
#: DuckDB calls these consistent, but they read the clock or the session, or run a query.
_OUTSIDE = re.compile(r"\b(select\b|current_|pg_|get_?(env|variable|current|block)|json_serialize|age\b|now\b)", re.I)
#: Where no column has such a name, it reads the clock or the session.
_KEYWORDS = re.compile(r"current_(date|time|timestamp|schema|catalog|role|user)|localtime(stamp)?", re.I)
_COLLECTING = {"list", "array_agg", "string_agg", "group_concat", "listagg"}
_ORDERED = {"first", "last", "any_value", "arbitrary", *_COLLECTING}
#: What these aggregates are of no rows. SQL makes them null, which would mean unknown.
_OF_NOTHING = {
    **dict.fromkeys(("sum", "fsum", "kahan_sum", "sumkahan", "count_if", "countif"), "0"),
    **dict.fromkeys(("list", "array_agg"), "[]"),
    "bool_or": "false",
}

#: A column and any members of it, in lower case.
Path = tuple[str, ...]


@dataclass(frozen=True)
class Expression:
    """`paths` are what it reads of its `columns`, as ("products", "price"). An `alias` is one path and nothing more."""

    sql: str
    aggregates: bool
    columns: frozenset[str]
    paths: frozenset[Path]
    alias: bool = False


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def column(name: str, columns: Collection[str], place: str) -> str:
    """The column as its table spells it. SQL ignores case."""
    for each in columns:
        if each.lower() == name.lower():
            return each
    if "time_ago" in columns and re.fullmatch(r"(?i)(days|hours|minutes|seconds)_ago", name):
        raise rf.SchemaError(
            f"{place}: {name} needs dates, but the time is a plain number. Write time_ago, or {CONVERT}."
        )
    raise rf.SchemaError(f"{place}: there is no column {name}. {suggestion(name, columns)}")


@functools.cache
def pure_functions() -> dict[str, bool]:
    """The functions whose result depends on their arguments alone, and whether each is an aggregate."""
    with duckdb.connect() as connection:
        rows = connection.execute(
            "SELECT function_name, function_type, stability, macro_definition FROM duckdb_functions() "
            "WHERE function_type IN ('scalar', 'aggregate', 'macro')"
        ).fetchall()
    # One consistent form is enough: `+` has others only because they depend on the time zone, which is fixed.
    steady = {name for name, _, stability, _ in rows if stability in (None, "CONSISTENT")}
    unsafe = {name for name, *_ in rows if name not in steady or _OUTSIDE.match(name)}
    for name, _, _, body in rows:
        if body and (_OUTSIDE.search(body) or unsafe & set(re.findall(r"(\w+)\"?\(", body))):
            unsafe.add(name)
    return {name: kind == "aggregate" for name, kind, _, _ in rows if name not in unsafe}


def nodes_of(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)


def tree_of(connection: duckdb.DuckDBPyConnection, text: str, place: str) -> Any:
    [(serialized,)] = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [f"SELECT {text}"]).fetchall()
    try:
        parsed = json.loads(serialized)
    except RecursionError:
        raise rf.SchemaError(f"{place}: the expression nests too deeply. Split it into derived columns.") from None
    node = parsed["statements"][0]["node"] if len(parsed.get("statements", ())) == 1 else {}
    if (
        len(node.get("select_list", ())) != 1
        or node["select_list"][0].get("alias")
        or node["from_table"]["type"] != "EMPTY"
        or any(node.get(clause) for clause in _CLAUSES)
    ):
        why = parsed.get("error_message", "it has more than an expression")
        raise rf.SchemaError(
            f"{place}: {text} is neither a column nor one SQL expression ({why}). "
            'Quote a name that has spaces, as in "Unit Price" * 2, and put an expression with commas on its own line.'
        )
    return parsed


def _sorted(connection: duckdb.DuckDBPyConnection, tree: Any, text: str) -> str:
    """`text`, with each `list(DISTINCT x)` ordered by `x`. DuckDB's own order differs between runs."""
    calls = [
        node
        for node in nodes_of(tree)
        if node.get("class") == "FUNCTION" and node["function_name"].lower() in _COLLECTING
        if node["distinct"] and not node["order_bys"].get("orders")
    ]
    for call in calls:
        given = [each["expression"] for each in call["arguments"]]
        call["order_bys"]["orders"] = [
            {"type": "ASCENDING", "null_order": "NULLS LAST", "expression": each} for each in given[:1]
        ]
    return text_of(connection, tree) if calls else text


def text_of(connection: duckdb.DuckDBPyConnection, tree: Any) -> str:
    [(query,)] = connection.execute("SELECT json_deserialize_sql(?::JSON)", [json.dumps(tree)]).fetchall()
    return str(query).removeprefix("SELECT ")


def _selected(tree: Any) -> Any:
    return tree["statements"][0]["node"]["select_list"][0]


def _graft(connection: duckdb.DuckDBPyConnection, node: dict[str, Any], sql: str) -> None:
    """Puts `sql` in the node's place. A member of a struct has its name there."""
    name = node["alias"]
    node.clear()
    node.update(_selected(tree_of(connection, sql, "records")), alias=name)


def _path(node: dict[str, Any]) -> Path:
    return tuple(name.lower() for name in node["column_names"])


def _references(tree: Any) -> list[dict[str, Any]]:
    """The nodes that name a column, and not a lambda's parameter."""
    found: list[dict[str, Any]] = []
    pending: list[tuple[Any, frozenset[str]]] = [(tree, frozenset())]
    for node, local in pending:
        if isinstance(node, list):
            pending += [(each, local) for each in node]
        elif not isinstance(node, dict):
            continue
        elif node.get("class") == "COLUMN_REF":
            found += [] if _path(node)[0] in local else [node]
        # To the parser, JSON's arrow is a lambda too.
        elif node.get("class") == "LAMBDA" and node["expr"]["class"] != "CONSTANT":
            pending.append((node["expr"], local | {_path(each)[0] for each in _references(node["lhs"])}))
        else:
            pending += [(each, local) for each in node.values()]
    return found


def _unchained(connection: duckdb.DuckDBPyConnection, tree: Any, text: str, columns: Collection[str]) -> str:
    """`text`, with each `x.f()` as `f(x)`. The parser takes that `x` for a schema, which would hide that it is read."""
    names = set(map(str.lower, columns))
    calls = [(node, node["qualified_name"]["path"]) for node in nodes_of(tree) if node.get("class") == "FUNCTION"]
    chained = [(node, path) for node, path in calls if len(path) > 1 and path[0].lower() in names]
    for node, path in chained:
        first = _selected(tree_of(connection, ".".join(map(quote, path[:-1])), "records"))
        node.update(schema="", catalog="", qualified_name={"path": path[-1:]})
        node["arguments"].insert(0, {"name": "", "expression": first})
    return text_of(connection, tree) if chained else text


def substituted(
    connection: duckdb.DuckDBPyConnection, expression: Expression, instead: Callable[[Path], str | None]
) -> str | None:
    """The expression, with the SQL that `instead` gives for any of its paths. None if it gives none."""
    given = {path: sql for path in sorted(expression.paths) if (sql := instead(path))}
    if not given or expression.alias:
        return next(iter(given.values()), None)
    tree = tree_of(connection, expression.sql, "records")
    for node in _references(_selected(tree)):
        if sql := given.get(_path(node)):
            _graft(connection, node, sql)
    return f"({text_of(connection, tree)})"


def totalled(connection: duckdb.DuckDBPyConnection, sql: str, only: str | None = None) -> str:
    """`sql`, with each aggregate over `only` the rows that pass that condition, and with 0 for a sum of no rows."""
    tree = tree_of(connection, sql, "records")
    calls = [node for node in nodes_of(tree) if pure_functions().get(node.get("function_name", "").lower())]
    for call in calls:
        if only:
            both = _selected(tree_of(connection, f"true AND ({only})", "records"))
            both["children"][0] = call["filter"] or both["children"][0]
            call["filter"] = both
        if nothing := _OF_NOTHING.get(call["function_name"].lower()):
            total = call | {"alias": ""}
            _graft(connection, call, f"CASE WHEN count(*) = 0 THEN {nothing} END")
            call["case_checks"][0]["when_expr"]["left"]["filter"], call["else_expr"] = total["filter"], total
    return f"({text_of(connection, tree)})"


def parse(
    connection: duckdb.DuckDBPyConnection, text: str, columns: Collection[str], place: str, *, grouped: bool = False
) -> Expression:
    """Checks `text`, which is a column's name or an expression of `columns`. Only a group may be aggregated."""
    if text.lower() in map(str.lower, columns):
        return Expression(
            quote(text), False, frozenset([column(text, columns, place)]), frozenset([(text.lower(),)]), True
        )
    tree = tree_of(connection, text, place)
    text = _sorted(connection, tree, _unchained(connection, tree, text, columns))
    nodes = list(nodes_of(tree["statements"][0]["node"]["select_list"]))
    lambdas = nodes_of([node["lhs"] for node in nodes if node.get("class") == "LAMBDA"])
    local = {node["column_names"][0] for node in lambdas if "column_names" in node}
    for node in nodes:
        if node.get("class") in _FORBIDDEN:
            raise rf.SchemaError(
                f"{place}: {_FORBIDDEN[node['class']]} is not allowed, as it could see past the cutoff. "
                "Use the row's own columns, or a lookup, latest or group."
            )
    used, aggregates = set(), False
    for node in nodes:
        if node.get("class") == "COLUMN_REF":
            name = node["column_names"][0]
            # To the parser, the left of JSON's arrow is a lambda's parameter too.
            if name not in local or _KEYWORDS.fullmatch(name) or name.lower() in map(str.lower, columns):
                used.add(column(name, columns, place))
        elif node.get("class") == "FUNCTION":
            aggregates |= _check_call(node, place, grouped)
    top, read = _selected(tree), set(map(str.lower, used))
    paths = frozenset(path for path in map(_path, _references(top)) if path[0] in read)
    return Expression(f"({text}\n)", aggregates, frozenset(used), paths, top["class"] == "COLUMN_REF")


def _check_call(node: dict[str, Any], place: str, grouped: bool) -> bool:
    name, functions = node["function_name"].lower(), pure_functions()
    if name not in functions:
        raise rf.SchemaError(
            f"{place}: {name}() is unknown, or depends on more than its arguments. {suggestion(name, functions)}"
        )
    if functions[name] and not grouped:
        raise rf.SchemaError(f"{place}: {name}() aggregates rows. Use it in a level with group, or in a target.")
    if name in _ORDERED and not node["order_bys"].get("orders"):
        other = f", or {name}(DISTINCT value)" if name in _COLLECTING else ""
        raise rf.SchemaError(
            f"{place}: {name}() depends on the order of rows. Write {name}(value ORDER BY time){other}."
        )
    return functions[name]
