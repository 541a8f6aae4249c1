"""How far each field and item moved one prediction."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data import nested_paths
from relflow_data.dialect import Dialect
from relflow_data.nested_paths import Indices
from relflow_tools.explain.fields import Field
from relflow_tools.explain.record import Record
from relflow_tools.explain.reference import Reference
from relflow_tools.explain.samples import (
    TYPICAL_ROWS,
    Progress,
    Rows,
    Tally,
    check_explainable,
    drawn,
    encoded,
    typical_records,
    without_repeats,
)
from relflow_tools.models.exported import as_model
from relflow_tools.models.load import AnyModel, predicting_model, target_named

_MAX_LEFT_OUT = 512
#: The items to predict on for each branch.
_BUDGET = 300_000
_SHOWN_VALUES = 5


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
    model: AnyModel,
    data: Any,
    row: int,
    *,
    target: str | None = None,
    item: int | None = None,
    label: Any = None,
    top: int | None = 10,
    against: Any = None,
    thorough: bool = False,
    preprocess: Any = None,
    dialect: Dialect | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Explanation:
    """Which fields and items moved the prediction for one row.

    Args:
        model: A model, or the path of a saved or exported one.
        data: A file or any data that the model takes. It need not have the target.
        row: The row to explain, counted from 0.
        target: The target's name or address, if the model has several.
        item: For a target in a list, the item's place there. By default, the last that is predicted.
        label: For a target that ranks labels, the one to explain. By default, the likeliest.
        top: How many fields and items to return, or None for all.
        against: Where typical values come from. By default, `data`.
        thorough: Average up to 64 draws of typical values for each field, in place of the few that stand in for them.
            The effects are then more exact, and differ a little from the reasons that `predict` gives.
        preprocess: The steps that the model was trained with.
        dialect: How a text file is written.
        seed: Decides which typical values are drawn.
        progress: Is called with the steps that are done, and their total.
    """
    model = cast("rf.Model", as_model(predicting_model(model)))
    check_explainable(model)
    leaf, rows = target_named(model.schema, target, "--target"), Rows(model, data, dialect, targets=False)
    if not 0 <= row < rows.count:
        raise rf.DataError(f"The data has no row {row:,}. Choose one from 0 to {rows.count - 1:,}.")
    if top is not None and top < 1:
        raise rf.SchemaError.of_option("top", "would show nothing. Ask for 1 or more.", top)
    others = rows if against is None else Rows(model, against, dialect, targets=False)
    try:
        [(table, _)] = encoded(model, rows.take(np.array([row])), rf.Strata.predict, preprocess)
    except rf.DataError as error:
        raise rf.DataError(f"In row {row:,}, read alone as row 0: {error}") from error
    if len(table) != 1:
        raise rf.DataError(f"The preprocess steps turn row {row:,} into {len(table)} rows. Choose one that they keep.")
    # Only so that the model can warn of data unlike training's, which one row seldom shows. Other rows may be faulty.
    with contextlib.suppress(rf.DataError):
        model.predict(rows.take(drawn(rows.count, TYPICAL_ROWS, seed)), preprocess=preprocess)
    record, notes, fields = Record(model, table, leaf, item, label), list[str](), list[Effect]()
    tally = Tally(progress, 1 + len(record.owner))
    if (typical := typical_records(model, others, preprocess, seed, notes)) is not None:
        if thorough:
            reference = Reference.thorough(record, typical, seed, notes)
        else:
            reference = Reference.of(model, leaf, typical, seed, notes)
        moved = zip(reference.fields, reference.effects(record, record.followed)[0].tolist(), strict=True)
        fields = [Effect(each.address, effect, _shown(record, each)) for each, effect in moved if not np.isnan(effect)]
    tally.step()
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
            f"where the prediction is {record.cut_prediction:.4g}."
        )
    address = f"{record.place(leaf.parent, record.position).rstrip('/')}{rf.Address(leaf.name)}"
    fields, items, holding = (sorted(each, key=lambda one: -abs(one.effect))[:top] for each in (fields, items, holding))
    if len(holding) < len(places):
        notes.append(f"{len(places):,} items hold the label, and {len(holding):,} of them are shown.")
    label = None if record.readout.label is None else record.readout.label.as_py()
    return Explanation(row, address, record.measure, record.prediction, fields, items, notes, label, holding, without)


def _shown(record: Record, field: Field) -> Any:
    if field.kind and field.kind.label is not None:
        return _last(field.kind.values(record.values).filter(field.kind.chosen(record.values)))
    return _value(record, field.node)


def _last(values: pa.Array) -> dict[str, Any]:
    return {"values": len(values), "last": values[-_SHOWN_VALUES:].to_pylist()}


def _value(record: Record, node: Any) -> Any:
    if nested_paths.is_branch(node) and node.length is not None:
        return {"items": len(record.owner.get(node.address, ()))}
    path = nested_paths.path_to(node)
    values = nested_paths.values_at(record.values, path)
    if nested_paths.is_branch(node):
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
        moved = record.cut_prediction - record.without(branch, items)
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
