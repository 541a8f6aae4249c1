"""How far each field and item moved one prediction."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data import nested_paths
from relflow_data.dialect import Dialect
from relflow_data.nested_paths import Indices
from relflow_tools.explain.kinds import Kind, commonest
from relflow_tools.explain.record import Record
from relflow_tools.explain.samples import (
    Progress,
    Rows,
    Tally,
    drawn,
    encoded,
    loaded,
    without_repeats,
)
from relflow_tools.models.load import target_named

_TYPICAL_ROWS, _FEW_ROWS = 512, 20
_MAX_DRAWS, _MAX_FIELDS, _MAX_LEFT_OUT = 64, 300, 512
#: The items to predict on for the fields, and for each branch.
_BUDGET = 300_000
_SHOWN_VALUES = 5
#: The parts in which the fields' copies are predicted, each a step of the progress.
_FIELD_STEPS = 4


@dataclass(frozen=True)
class Effect:
    """`effect` is the prediction minus what it is with typical values in this place, or without this item."""

    address: str
    effect: float
    value: Any


@dataclass(frozen=True)
class Explanation:
    """`prediction` is the `measure` of `target`. The fields and the items come with the largest effect first.

    If the target ranks labels, `label` is the one explained. `holding` has the items with that label in a field of the
    target's vocabulary, and `without_holding` is the prediction once all of those are left out.
    """

    row: int
    target: str
    measure: str
    prediction: float
    fields: list[Effect]
    items: list[Effect]
    notes: list[str]
    label: Any = None
    holding: list[Effect] = field(default_factory=list)
    without_holding: float | None = None


@without_repeats()
def explain(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    row: int,
    *,
    target: str | None = None,
    item: int | None = None,
    label: Any = None,
    top: int | None = 10,
    against: Any = None,
    preprocess: Any = None,
    dialect: Dialect | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Explanation:
    """Which fields and items moved the prediction for one row.

    Args:
        model: A model, or the path of a saved one.
        data: A file or any data that the model takes. It need not have the target.
        row: The row to explain, counted from 0.
        target: The target's name or address, if the model has several.
        item: For a target in a list, the item's place there. By default, the last that is predicted.
        label: For a target that ranks labels, the one to explain. By default, the likeliest.
        top: How many fields and items to return, or None for all.
        against: Where typical values come from. By default, `data`.
        preprocess: The steps that the model was trained with.
        dialect: How a text file is written.
        seed: Decides which typical values are drawn.
        progress: Is called with the steps that are done, and their total.
    """
    model = loaded(model)
    leaf, rows = target_named(model.schema, target, "--target"), Rows(model, data, dialect, targets=False)
    if not 0 <= row < rows.count:
        raise rf.DataError(f"The data has no row {row:,}. Choose one from 0 to {rows.count - 1:,}.")
    if top is not None and top < 1:
        raise rf.SchemaError.of_option("top", "would show nothing. Ask for 1 or more.", top)
    others = rows if against is None else Rows(model, against, dialect, targets=False)
    try:
        [(table, batch)] = encoded(model, rows.take(np.array([row])), rf.Strata.predict, preprocess)
    except rf.DataError as error:
        raise rf.DataError(f"In row {row:,}, read alone as row 0: {error}") from error
    if len(table) != 1:
        raise rf.DataError(f"The preprocess steps turn row {row:,} into {len(table)} rows. Choose one that they keep.")
    # Only so that the model can warn of data unlike training's, which one row seldom shows. Other rows may be faulty.
    with contextlib.suppress(rf.DataError):
        model.predict(rows.take(drawn(rows.count, _TYPICAL_ROWS, seed)), preprocess=preprocess)
    record, notes = Record(model, table, batch, leaf, item, label), list[str]()
    tally = Tally(progress, _FIELD_STEPS + len(record.owner))
    typical = _typical(model, others, preprocess, seed) if others.count > 1 else None
    fields = [] if typical is None else _fields(record, typical, seed, notes, tally)
    if others.count < _FEW_ROWS:
        notes.append(f"Too few rows ({others.count}) say what is typical of a field. Name more with --against.")
    held = record.holding()
    items, without = _items(record, held, notes, tally), record.without_all(held) if held else None
    tally.step(tally.total - tally.done)
    places = {record.place(model.schema.branches[address], each) for address in held for each in held[address]}
    holding = [each for each in items if each.address in places]
    if record.bounded:
        notes.append("Where the label left the ranking, the least probability there stood in. Effects may be larger.")
    if record.unread:
        notes.append(
            f"The model does not read {record.unread:,} of this row's items. Effects are measured without them, "
            f"where the prediction is {record.baseline:.4g}."
        )
    address = f"{record.place(leaf.parent, record.position).rstrip('/')}{rf.Address(leaf.name)}"
    fields, items, holding = (sorted(each, key=lambda one: -abs(one.effect))[:top] for each in (fields, items, holding))
    if len(holding) < len(places):
        notes.append(f"{len(places):,} items hold the label, and {len(holding):,} of them are shown.")
    label = None if record.readout.label is None else record.readout.label.as_py()
    return Explanation(row, address, record.measure, record.prediction, fields, items, notes, label, holding, without)


def _typical(model: rf.Model, rows: Rows, preprocess: Any, seed: int) -> pa.Array:
    sample = rows.take(drawn(rows.count, _TYPICAL_ROWS, seed))
    try:
        tables = [table for table, _ in encoded(model, sample, rf.Strata.predict, preprocess)]
    except rf.DataError as error:
        raise rf.DataError(f"Among the rows drawn for typical values, which are numbered anew: {error}") from error
    return nested_paths.as_records(pa.concat_tables(tables, promote_options="permissive"))


def _fields(record: Record, typical: pa.Array, seed: int, notes: list[str], tally: Tally) -> list[Effect]:
    """Each field and branch against the mean prediction with other rows' values in its place.

    A field whose kind a label names gets values of the same label, and is also tried for each common label alone.
    """
    nodes = [
        node
        for node in list(record.model.schema.root.walk())[1:]
        if (places := nested_paths.inputs_of(node))
        and node.address != record.target.address
        and all(len(nested_paths.values_at(each, path)) for path in places for each in (record.values, typical))
    ]
    if len(nodes) > _MAX_FIELDS:
        notes.append(f"Only the first {_MAX_FIELDS} of {len(nodes):,} fields were tried.")
    if not (nodes := nodes[:_MAX_FIELDS]):
        return []
    wholes = {node.address: kind for node in nodes if (kind := Kind.of(record.model, node))}
    parts = commonest(list(wholes.values()), record.values)
    count = len(nodes) + len(parts)
    draws = int(np.clip(_BUDGET // (count * (record.size + len(nodes) // 10)), 2, _MAX_DRAWS))
    copies = []
    for node in nodes:
        changed = record.copies(draws)
        if node.address in wholes:
            copies.append(wholes[node.address].redrawn(changed, typical, seed))
            continue
        for path in nested_paths.inputs_of(node):
            pool = nested_paths.values_at(typical, path)
            # Without replacement while the pool lasts, and the same items for every path of a branch.
            order = np.random.default_rng(seed).permutation(len(pool))
            values = pool.take(np.resize(order, len(nested_paths.values_at(changed, path))))
            changed = nested_paths.rewritten(changed, path, lambda _, values=values: values)  # type: ignore[misc]
        copies.append(changed)
    copies += [each.redrawn(record.copies(draws), typical, seed) for each in parts]
    shown = [(str(node.address), _value(record, node)) for node in nodes]
    shown += [(each.address, _last(each.values(record.values).filter(each.chosen(record.values)))) for each in parts]
    means, size = list[float](), -(-count // _FIELD_STEPS)
    for first in range(0, count, size):
        means.extend(record.predictions(copies[first : first + size]).reshape(-1, draws).mean(axis=1))
        tally.step()
    return [
        Effect(address, record.baseline - float(mean), value)
        for (address, value), mean in zip(shown, means, strict=True)
    ]


def _last(values: pa.Array) -> dict[str, Any]:
    return {"values": len(values), "last": values[-_SHOWN_VALUES:].to_pylist()}


def _value(record: Record, node: Any) -> Any:
    if isinstance(node, rf.Branch) and node.length is not None:
        return {"items": len(record.owner.get(node.address, ()))}
    path = nested_paths.path_to(node)
    values = nested_paths.values_at(record.values, path)
    if isinstance(node, rf.Branch):
        read = [child for child in (*node.leaves, *node.branches) if nested_paths.inputs_of(child)]
        return {child.name: _value(record, child) for child in read} if values.null_count < len(values) else None
    return _last(values) if None in path else values[0].as_py()


def _items(record: Record, held: Mapping[str, Indices], notes: list[str], tally: Tally) -> list[Effect]:
    """Each item left out in turn. Of too many, the `held` come first, then those in weighty parents, then the last."""
    effects: list[Effect] = []
    weights, most = {"/": np.zeros(1)}, int(np.clip(_BUDGET // record.size, 4, _MAX_LEFT_OUT))
    for address in list(record.owner)[1:]:
        branch = record.model.schema.branches[address]
        weight = weights[address] = weights[branch.parent.address][record.owner[address]]
        items = np.lexsort((weight, np.isin(np.arange(len(weight)), held.get(address, ()))))[::-1]
        items = items[items != record.holders(branch)[record.position]]
        if branch.length is None or not len(items):
            continue
        if len(items) > most:
            notes.append(f"{most:,} of the {len(items):,} items of {address} were tried.")
        items = items[:most]
        moved = record.baseline - record.without(branch, items)
        weight[items] = np.abs(moved)
        tally.step()
        chosen = nested_paths.values_at(record.values, nested_paths.items_of(branch)).take(items)
        columns = {
            leaf.name: nested_paths.values_at(chosen, leaf.source_keys).to_pylist()
            for leaf in branch.leaves
            if not leaf.always_hidden
        }
        effects += [
            Effect(record.place(branch, item), float(moved[n]), {name: values[n] for name, values in columns.items()})
            for n, item in enumerate(items)
        ]
    return effects
