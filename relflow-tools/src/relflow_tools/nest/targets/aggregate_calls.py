"""Takes an expression over aggregates apart, so that each aggregate can be computed in the way that suits it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from relflow_data.duckdb_connection import Connection
from relflow_tools.nest.expressions import nodes_of, pure_functions, text_of, tree_of

#: The aggregates that pick the row with the least or greatest second argument, and the direction of each.
_EXTREMES = dict.fromkeys(("arg_min", "argmin", "min_by"), "ASC") | dict.fromkeys(
    ("arg_max", "argmax", "max_by"), "DESC"
)
#: The aggregates that pick a row by ORDER BY, and those that pick the same row by a sort key.
_PICKERS = {"first": "arg_min_null", "arbitrary": "arg_min_null", "last": "arg_max_null", "any_value": "arg_min"}


@dataclass(frozen=True)
class Call:
    """One aggregate, as SQL and in its parts. `condition` is its FILTER."""

    sql: str
    name: str
    arguments: list[str]
    condition: str
    distinct: bool = False
    ordered: bool = False

    @property
    def is_mode(self) -> bool:
        return self.name == "mode" and not self.distinct and not self.ordered


def calls_apart(connection: Connection, sql: str, columns: Collection[str]) -> tuple[str, list[Call]] | None:
    """`sql` over `_rf_aggregate0` and so on, and the calls that those stand for. None if a macro hides a call."""
    tree, single = tree_of(connection, sql, "targets"), tree_of(connection, "1", "targets")
    names = {name.lower() for name in columns}
    calls: list[Call] = []

    def text(node: dict[str, Any]) -> str:
        single["statements"][0]["node"]["select_list"] = [node]
        return text_of(connection, single)

    for node in nodes_of(tree["statements"][0]["node"]["select_list"]):
        if node.get("class") == "COLUMN_REF" and node["column_names"][0].lower() in names:
            return None
        if node.get("class") == "FUNCTION" and pure_functions().get(node["function_name"].lower()):
            orders = [(text(each["expression"]), _direction(each)) for each in node["order_bys"].get("orders", ())]
            call = Call(
                text(node | {"alias": ""}),
                node["function_name"].lower(),
                [text(each["expression"]) for each in node.get("arguments", ())],
                text(node["filter"]) if node.get("filter") else "true",
                node["distinct"],
                bool(orders),
            )
            if (call := _earliest_wins(call, orders)) not in calls:
                calls.append(call)
            [name] = tree_of(connection, f"_rf_aggregate{calls.index(call)}", "targets")["statements"][0]["node"][
                "select_list"
            ]
            name["alias"] = node.get("alias", "")
            node.clear()
            node.update(name)
    return text_of(connection, tree), calls


def _direction(order: dict[str, Any]) -> str:
    way = "DESC" if order["type"].startswith("DESC") else "ASC"
    return f"{way} NULLS {'FIRST' if 'FIRST' in order['null_order'] else 'LAST'}"


def _earliest_wins(call: Call, orders: list[tuple[str, str]]) -> Call:
    """A call that picks one value, with ties settled by the order of rows, and not by how DuckDB visits them."""
    name, condition = call.name, call.condition
    if call.is_mode:
        sql = f"mode({call.arguments[0]} ORDER BY _rf_seq) FILTER ({condition})"
        return Call(sql, name, call.arguments, condition)
    if name in _EXTREMES and len(call.arguments) == 2 and not call.distinct:
        orders = [(call.arguments[1], f"{_EXTREMES[name]} NULLS LAST"), *orders]
        name, condition = "arg_min", f"({condition}) AND ({call.arguments[1]}) IS NOT NULL"
    elif name in _PICKERS and not call.distinct:
        name = _PICKERS[name]
    else:
        return call
    key = "".join(f"{value}, '{direction}', " for value, direction in orders)
    arguments = [call.arguments[0], f"create_sort_key({key}_rf_seq, 'ASC NULLS LAST')"]
    return Call(f"{name}({', '.join(arguments)}) FILTER ({condition})", name, arguments, condition)
