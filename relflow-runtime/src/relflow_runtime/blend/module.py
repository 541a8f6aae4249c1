"""The members as a part of the model: in its `state_dict`, in each prediction, and gone once they are stale."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relflow.arrow.layouts import Indices
from relflow.errors import logger
from relflow.growth.labels import Labels
from relflow.plugins.advice import Role
from relflow.schema.nodes import Node, RequestBase
from relflow.schema.tree import Schema
from relflow_data.tabular.aggregates import Plan
from relflow_data.tabular.forest import Forest
from relflow_data.tabular.regression import Regression
from relflow_runtime.batching.batch import Encoded
from relflow_runtime.blend.levels import BatchReading, level_of
from relflow_runtime.blend.members import NETWORK, Members, Target, padded
from relflow_runtime.network.network import Network

#: The key of the JSON that says how the other tensors make up the members.
_LAYOUT = "layout"
_STORED: dict[str, Any] = {kind.__name__: kind for kind in (Members, Target, Plan, Forest, Regression)}
#: Options that change neither what the members read nor what the network's scores mean.
_HARMLESS = {"description", "embed", "weight", "batch_size", "batch_items", "dropout", "fields"}
_HARMLESS_ROLES = (Role.ranking_length, Role.ranking_filter, Role.horizons, Role.label_dropout)


class Blend(nn.Module):
    """Holds the `members`, or None. They are NumPy's, and run on the CPU wherever the network does."""

    def __init__(self) -> None:
        super().__init__()
        self.members: Members | None = None
        self.batches_taught = 0

    def of(self, network: Network, part: Encoded) -> dict[str, Callable[[Tensor], Tensor]]:
        """For each target that has members, what blends the network's scores for this microbatch with theirs."""
        assert self.members is not None
        blends = {}
        for address, scores in scores_of(self.members, network, part).items():
            target = self.members.targets[address]
            blends[address] = blender(target.weights[NETWORK], target.weighted(scores))
        return blends

    def retire(self) -> None:
        """The network is about to learn, so the members' weights will no longer suit it."""
        if self.members is not None:
            logger.info("Training drops the model's trees. To blend them in again afterwards, call fit_trees.")
        self.members, self.batches_taught = None, self.batches_taught + 1

    def follow(self, before: Schema, after: Schema, discarded: Collection[str]) -> None:
        """Keep the members through a change of the schema only if that leaves every score as it was."""
        if self.members is None:
            return
        old, new = _options(before), _options(after)
        if changed := [*discarded, *(address for address in old if old[address] != new.get(address))]:
            self.members = None
            logger.warning(
                f"The model's trees were fitted before {min(changed)} changed, so the network now predicts alone. "
                "To blend them in again, call fit_trees."
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        arrays: list[np.ndarray] = []
        if self.members is not None:
            layout = json.dumps(self.members, default=partial(_as_json, arrays)).encode()
            named = {_LAYOUT: np.frombuffer(layout, np.uint8), **{str(at): each for at, each in enumerate(arrays)}}
            destination.update({f"{prefix}{name}": torch.tensor(each) for name, each in named.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        self.members = None
        if prefix + _LAYOUT in state_dict:
            layout = state_dict[prefix + _LAYOUT].cpu().numpy().tobytes()
            self.members = json.loads(layout, object_hook=partial(_from_json, state_dict, prefix))


def scores_of(members: Members, network: Network, part: Encoded) -> dict[str, dict[str, np.ndarray]]:
    """By the target's address and the member's name, the scores of the positions that the network decodes."""

    def coder(address: str, labels: Labels) -> Indices:
        vocabulary, codes = network.leaves[address].vocabulary, members.codes[address]
        assert vocabulary is not None
        slots = vocabulary.find(labels)
        known = (slots >= 0) & (slots < len(codes))
        found = np.full(len(slots), -1)
        found[known] = codes[slots[known]]
        return found

    scores = members.scores(level_of(network.schema.root, set(members.fields), BatchReading(part, coder)))
    for address, own in scores.items():
        if (positions := part.positions[address]).slots is None:
            scores[address] = {name: each[:, positions.selected.numpy()] for name, each in own.items()}
    return scores


def blender(weight: float | np.ndarray, others: np.ndarray) -> Callable[[Tensor], Tensor]:
    """From the network's weight, and the `(scores, positions)` weighted sum of the other members."""

    def blend(own: Tensor) -> Tensor:
        flat = own.reshape(others.shape[1], -1)
        theirs = padded(others, flat.shape[1], 1 - float(np.mean(weight)))
        mixed = flat * torch.as_tensor(weight, dtype=own.dtype).reshape(-1, 1).to(own) + torch.from_numpy(theirs.T).to(
            own
        )
        return mixed.view(own.shape)

    return blend


def _options(schema: Schema) -> dict[str, dict[str, Any]]:
    nodes = {str(node.address): node.model_dump(exclude=_harmless(node)) for node in schema.root.walk()}
    return nodes | {"/": schema.model_dump(exclude=_HARMLESS)}


def _harmless(node: Node) -> set[str]:
    if not isinstance(node, RequestBase):
        return _HARMLESS
    options = {node.option_for(role) or "" for role in _HARMLESS_ROLES}
    if node.always_hidden and (structural := node.extension.structural) is not None:
        # Members do not read a target, and such options only say how its scores are written.
        options |= type(node).model_fields.keys() - RequestBase.model_fields.keys() - structural.keys()
    return _HARMLESS | options - {node.option_for(Role.excludes_held) or ""}


def _as_json(arrays: list[np.ndarray], value: Any) -> dict[str, Any]:
    if is_dataclass(value):
        return {"$type": type(value).__name__, **{each.name: getattr(value, each.name) for each in fields(value)}}
    arrays.append(value)
    return {"$tensor": len(arrays) - 1}


def _from_json(state: Mapping[str, Tensor], prefix: str, value: dict[str, Any]) -> Any:
    if "$tensor" in value:
        return state[f"{prefix}{value['$tensor']}"].cpu().numpy().copy()
    if "$type" in value:
        kind = _STORED[value.pop("$type")]
        return kind(**{name: tuple(each) if isinstance(each, list) else each for name, each in value.items()})
    return value
