"""The members as tensors: one for each array, and one of JSON, the layout, that says how they fit together."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relflow_data.tabular.aggregates import MAX_LABEL_CODES, Plan
from relflow_data.tabular.forest import Forest
from relflow_data.tabular.linear import Linear
from relflow_data.tabular.regression import Regression
from relflow_runtime.blend.members import NETWORK, Members, Target
from relflow_runtime.blend.refitted_rows import RefittedRows
from relflow_runtime.blend.validation import checked_members

_LAYOUT = "layout"
#: A layout can name only these classes, which hold data and nothing else.
_CLASSES: dict[str, Any] = {
    kind.__name__: kind for kind in (Members, Target, Plan, Forest, Linear, Regression, RefittedRows)
}
#: Far above what a fit gives. They keep a small file from making a prediction take hours or all memory.
_MAX_SPLITS, _MAX_WINDOWS, _MAX_PRODUCTS = 62, 64, 4_096


def to_tensors(members: Members) -> dict[str, Tensor]:
    arrays: dict[str, np.ndarray] = {}

    def as_json(value: Any) -> dict[str, Any]:
        if is_dataclass(value):
            return {"$type": type(value).__name__, **{each.name: getattr(value, each.name) for each in fields(value)}}
        arrays[str(len(arrays))] = value
        return {"$tensor": len(arrays) - 1}

    layout = np.frombuffer(json.dumps(members, default=as_json).encode(), np.uint8)
    return {name: torch.tensor(each) for name, each in {_LAYOUT: layout, **arrays}.items()}


def from_tensors(tensors: Mapping[str, Tensor]) -> Members | None:
    """What `to_tensors` was given, or None if there are no tensors. Anything else raises one of Python's errors."""
    if not tensors:
        return None
    unread = dict(tensors)

    def from_json(value: dict[str, Any]) -> Any:
        if "$tensor" in value:
            return unread.pop(str(value["$tensor"])).cpu().numpy().copy()
        if "$type" in value:
            kind = _CLASSES[value.pop("$type")]
            return kind(**{name: tuple(each) if isinstance(each, list) else each for name, each in value.items()})
        return value

    members: Members = json.loads(unread.pop(_LAYOUT).cpu().numpy().tobytes(), object_hook=from_json)
    if not isinstance(members, Members) or not all(_soundness(members)):
        raise ValueError("the parts of its trees do not fit together")
    return members


def _soundness(members: Members) -> Iterator[Any]:
    """All true, unless a prediction would index out of bounds, allocate without bound, or come out as NaN."""
    yield checked_members(members.validation).keys() == members.targets.keys()
    yield from (codes.ndim == 1 and codes.dtype.kind == "i" and (codes >= -1).all() for codes in members.codes.values())
    yield from _plan_soundness(members.plan)
    if (rows := members.refitted_on) is not None:
        yield rows.bits.dtype == np.uint8 and rows.bits.size and rows.count >= 0 and 0 <= rows.repeated <= 1
    for target in members.targets.values():
        yield target.members and target.weights.keys() == {NETWORK, *target.members}
        yield min(target.weights.values()) >= 0 and math.isclose(sum(target.weights.values()), 1, abs_tol=1e-6)
        yield math.isfinite(target.centre + target.spread) and (target.task == "classes") == (
            target.classes is not None
        )
        for member in target.members.values():
            yield member.outputs == 1 or (target.task == "classes" and member.outputs > 1)
            if isinstance(member, Forest):
                yield from _forest_soundness(member, max(len(members.plan.labelled()), 1))
            elif isinstance(member, Linear):
                yield member.features.ndim == 1 and np.isin(member.features, range(len(members.plan.labelled()))).all()
                yield member.features.dtype.kind == "i" and member.scales.shape == (4, len(member.features), 1)
                yield member.weights.shape == (member.outputs, len(member.features)) and member.intercepts.ndim == 1
                yield all(np.isfinite(each).all() for each in (member.weights, member.scales, member.intercepts))
                yield (member.scales[1] > 0).all() and 0 <= member.bend <= 1
            else:
                yield min(member.known) >= 0 and member.rarity.shape == (sum(member.known),)
                yield member.weights.shape == (*member.intercepts.shape, *member.rarity.shape)
                yield all(np.isfinite(each).all() for each in (member.weights, member.rarity, member.intercepts))


def _plan_soundness(plan: Plan) -> Iterator[Any]:
    yield len(plan.windows) + len(plan.half_lives) <= _MAX_WINDOWS
    yield plan.products is None or plan.products.size <= _MAX_PRODUCTS
    yield all(plan.known[column] <= MAX_LABEL_CODES for column in plan.kinds)
    yield all(rows.ndim == 1 and rows.dtype.kind == "i" for rows in plan.rows.values())
    for each in plan.lists:
        yield from _plan_soundness(each)


def _forest_soundness(forest: Forest, features: int) -> Iterator[Any]:
    splits, trees = shape = forest.features.shape
    yield 0 < splits <= _MAX_SPLITS and trees and trees % forest.outputs == 0
    yield shape == forest.thresholds.shape == forest.missing_right.shape == forest.subsets.shape
    yield forest.children.shape == (2, *shape) and forest.leaves.shape == (splits + 1, trees)
    yield all(each.dtype.kind == "i" for each in (forest.features, forest.children, forest.subsets))
    yield forest.missing_right.dtype == np.bool_ and np.isfinite(forest.leaves).all()
    yield ((forest.features >= 0) & (forest.features < features)).all() and (forest.subsets < len(forest.members)).all()
    # In a tree, each child is a leaf or a later split, and has one parent.
    children, own = forest.children.astype(np.int64), np.arange(splits)[:, None]
    inside = (children >= -splits - 1) & (children < splits)
    yield (inside & np.where(forest.real, (children < 0) | (children > own), children == own)).all()
    numbered = (children + np.arange(trees) * 2 * (splits + 1))[:, forest.real]
    yield len(np.unique(numbered)) == numbered.size
