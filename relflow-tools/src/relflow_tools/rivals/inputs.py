"""Rivals read the columns that the model reads when it predicts, and no others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data.nested_paths import path_to
from relflow_data.provenance import weights_in
from relflow_data.roles import Roles
from relflow_tools.rivals.levels import Layout, Place, flattened
from relflow_tools.rivals.questions import Incomparable, Material


@dataclass(frozen=True)
class Inputs:
    material: Material
    used: tuple[str, ...]
    left_out: dict[str, str]


@dataclass(frozen=True)
class _Barred:
    """The places that are kept from the rivals. `hidden` are the model's own, with the reason for each."""

    read: set[Place]
    hidden: dict[Place, str]

    def __contains__(self, place: Any) -> bool:
        return place in self.hidden or not any(_meet(place, each) for each in self.read)


def chosen(
    schema: rf.Schema, tables: Sequence[pa.Table], roles: Sequence[Roles], weight: str | None, seed: int
) -> Inputs:
    """`tables` are the training, validation and judged rows. Rows of weight 0 teach nothing, and are dropped."""
    *taught, judged = tables
    barred, weights = _barred(schema), None
    trained, wanted = (dict.fromkeys(_places(pa.struct(table.schema), ())) for table in (tables[0], judged))
    for place in (place for place in wanted if place not in barred and place not in trained):
        if len(place) == 1 or any(each[:-1] == place[:-1] for each in trained):
            raise Incomparable(
                f"The training rows lack {'/'.join(place)}, which the model reads. Give --train the model's own rows."
            )
    if weight is not None:
        if any(weight not in table.column_names for table in taught):
            raise Incomparable(
                f"The model was trained with the sample weights in {weight!r}, which the training rows lack. "
                "Add that column, or name another with --sample-weight."
            )
        taught = [table.filter(weights_in(table, weight) > 0) for table in taught]
        weights = np.concatenate([weights_in(table, weight) for table in taught])
        weights = np.append(weights * len(weights) / (weights.sum() or 1), np.ones(len(judged)))
    ages = {place for each in roles for name in each.ages for place in _places_named(name)}
    orders = {_place_of(each): _order_of(each) for each in schema.branches.values() if each.order_by is not None}
    # A field that could rank its values as a target takes them for labels.
    labelled = {_place_of(leaf) for leaf in schema.leaves if leaf.option_for(rf.Role.ranking_length)}
    records = flattened([*taught, judged], Layout(barred, orders, labelled))
    left_out = {
        "/".join(place): barred.hidden.get(place, "the model does not read it")
        for place in trained
        if place in barred and (len(place) == 1 or place[:-1] not in barred)
    }
    material = Material([*taught, judged], records, ages, seed, weights)
    return Inputs(material, tuple(map("/".join, records.all_columns())), left_out)


def _barred(schema: rf.Schema) -> _Barred:
    """A field that only training masks is an input like any other."""
    hidden = {
        _place_of(leaf): "a target" if leaf.reconstructed else "hidden from the model"
        for leaf in schema.leaves
        if any(mask.applies(rf.Strata.predict) for mask in leaf.reaching_masks)
    }
    active = [leaf for leaf in schema.leaves if leaf.active]
    referred = [schema.leaf(address) for leaf in active for address in leaf.references()]
    return _Barred({_place_of(leaf) for leaf in (*active, *referred)} - hidden.keys(), hidden)


def _place_of(node: Any) -> Place:
    return tuple(key for key in path_to(node) if isinstance(key, str))


def _places(kind: pa.DataType, place: Place) -> Iterator[Place]:
    """Of every member of a struct, at any depth."""
    if pa.types.is_struct(kind):
        for member in kind:
            yield (*place, member.name)
            yield from _places(member.type, (*place, member.name))
    elif hasattr(kind, "value_type"):
        yield from _places(kind.value_type, place)


def _order_of(branch: rf.Branch) -> tuple[Place, bool]:
    keys = branch.order_by if isinstance(branch.order_by, tuple) else (branch.order_by,)
    return tuple(map(str, keys)), branch.descending


def _places_named(name: str) -> set[Place]:
    """Roles write a nested column with slashes, but a column's own name may have one too."""
    return {(name,), tuple(name.split("/"))}


def _meet(one: Place, other: Place) -> bool:
    """Whether one is the other, or lies in it."""
    return one[: len(other)] == other[: len(one)]
