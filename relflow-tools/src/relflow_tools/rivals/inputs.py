"""Which columns the rivals read, and why the others are kept from them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_tools.explaining.paths import path_to
from relflow_tools.explaining.samples import drawn
from relflow_tools.inferring import screening
from relflow_tools.inferring.columns import Column, root_of
from relflow_tools.inferring.leaks import Leaks
from relflow_tools.rivals.levels import Layout, Place, flattened
from relflow_tools.rivals.questions import Material
from relflow_tools.roles import Roles

#: Identifiers and leaks show in this many rows.
_SCREENED_ROWS = 10_000
_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Inputs:
    material: Material
    used: tuple[str, ...]
    left_out: dict[str, str]
    notes: list[str]


def chosen(
    schema: rf.Schema, tables: Sequence[pa.Table], roles: Sequence[Roles], baselines: Iterable[str], seed: int
) -> Inputs:
    """`tables` are the training, validation and judged rows. A column that any of the `roles` bars is barred."""
    train, ages = tables[0], {place for each in roles for name in each.ages for place in _places_named(name)}
    read = {_place_of(leaf) for leaf in schema.leaves if leaf.active}
    lacking = (name for name in train.column_names if not all(name in table.column_names for table in tables))
    banned: dict[Place, str] = {(name,): "not in all the data" for name in lacking}
    banned |= _forbidden(schema, roles, baselines)
    banned |= _screened(schema, train, {*read, *ages}, banned, seed)
    orders = {_place_of(each): _order_of(each) for each in schema.branches.values() if each.order_by is not None}
    # A field that could rank its values as a target takes them for labels.
    labelled = {_place_of(leaf) for leaf in schema.leaves if "topk" in type(leaf).model_fields}
    records = flattened(tables, Layout(banned, orders, labelled))
    used = records.all_columns()
    present = {name for table in tables for name in table.column_names}
    left_out = {"/".join(place): why for place, why in banned.items() if place[0] in present}
    extra = ["/".join(place) for place in used if not any(_meet(place, each) for each in read)]
    note = (
        f"The rivals also read columns that the model does not: {', '.join(extra[:_NAMES_SHOWN])}"
        f"{' and more' * (len(extra) > _NAMES_SHOWN)}. If one is known only after the answer, take it out of the "
        "training rows."
    )
    return Inputs(Material(tables, records, ages, seed), tuple(map("/".join, used)), left_out, [note] if extra else [])


def _place_of(node: Any) -> Place:
    return tuple(str(key) for key in path_to(node) if key is not None)


def _order_of(branch: rf.Branch) -> tuple[Place, bool]:
    keys = branch.order_by if isinstance(branch.order_by, tuple) else (branch.order_by,)
    return tuple(map(str, keys)), branch.descending


def _places_named(name: str) -> set[Place]:
    """Roles write a nested column with slashes, but a column's own name may have one too."""
    return {(name,), tuple(name.split("/"))}


def _meet(one: Place, other: Place) -> bool:
    """Whether one is the other, or lies in it."""
    return one[: len(other)] == other[: len(one)]


def _forbidden(schema: rf.Schema, roles: Iterable[Roles], baselines: Iterable[str]) -> dict[Place, str]:
    """What no rival may read, whatever it holds. A field that only training masks is an input like any other."""
    reasons: dict[Place, str] = {(name,): "a baseline" for name in baselines}
    for each in roles:
        named = {"a key": each.keys, "the cutoff": filter(None, [each.cutoff]), "a target": each.targets}
        reasons |= {place: why for why, names in named.items() for name in names for place in _places_named(name)}
    for leaf in schema.leaves:
        if any(mask.applies(rf.Strata.predict) for mask in leaf.reaching_masks):
            reasons[_place_of(leaf)] = "a target" if leaf.reconstructed else "hidden from the model"
    return reasons


def _screened(
    schema: rf.Schema, train: pa.Table, trusted: set[Place], banned: dict[Place, str], seed: int
) -> dict[Place, str]:
    """Of the columns that the model does not read, those that `infer` would take for identifiers or leaks."""
    sample = train.take(drawn(len(train), _SCREENED_ROWS, seed))
    columns, reasons = dict(_walk(root_of(sample), ())), dict[Place, str]()
    answers = (columns.get(_place_of(leaf)) for leaf in schema.targets if _place_of(leaf) in banned)
    judges = [Leaks(each) for each in answers if each is not None and not screening.is_empty(each)]
    for place, column in columns.items():
        gone = any(place[:depth] in banned or place[:depth] in reasons for depth in range(1, len(place) + 1))
        if gone or any(_meet(place, each) for each in trusted) or screening.is_empty(column):
            continue
        objections = screening.objection(column, len(sample) / len(train)), *(each.reason(column) for each in judges)
        if reason := next(filter(None, objections), None):
            reasons[place] = reason
    return reasons


def _walk(parent: Column, place: Place) -> Iterator[tuple[Place, Column]]:
    """A list of single values stands for them."""
    for column in parent.children:
        if column.query == ():
            yield from _walk(column, place)
        else:
            yield (*place, column.title), column
            yield from _walk(column, (*place, column.title))
