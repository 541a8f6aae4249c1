"""Brings an encoded batch and the model's learned state together, just before the forward pass."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from relflow.contracts import checks
from relflow.contracts.model import ModelView
from relflow.growth import ranks
from relflow.runtime.batching import layouts
from relflow.runtime.batching.batch import Bound, Encoded
from relflow.runtime.batching.columns import GroupColumns
from relflow.runtime.network.network import Network
from relflow.runtime.network.seeding import seeded
from relflow.tokens import Strata, Tokens


def bind(model: ModelView, network: Network, part: Encoded) -> Bound:
    """Resolve the labels. In training, admit the new ones and let each datatype learn."""
    device, training = network.device, part.strata == Strata.train
    placed: defaultdict[str, list[layouts.Placed]] = defaultdict(list)
    fields, groups = {}, []
    with torch.no_grad(), seeded(part.seed):
        for group in part.groups:
            bound, place = _bind_group(network, group, part.strata)
            groups.append(bound)
            placed[network.leaves[group.addresses[0]].leaf.parent.address].append(place)
        for address, encoded in part.fields.items():
            node, positions = network.leaves[address], part.positions[address]
            given = encoded if device.type == "cpu" else encoded.to(device)
            with checks.calling(node.leaf, "Embedder.bind"):
                fields[address] = field = node.embedder.bind(given, part.strata)
            if field is not given:
                checks.tensorfield(node.leaf, field, positions.shape, "Embedder.bind")
            parent = node.leaf.parent.address
            placed[parent].append(layouts.place_leaf(node, field, positions, len(part.items[parent].owner)))
        for address, observation in part.observations.items():
            leaf, moved = network.leaves[address].leaf, observation if device.type == "cpu" else observation.to(device)
            with checks.calling(leaf, "learn"):
                leaf.extension.components["learn"](model, moved, address=leaf.address, strata=part.strata)
        if training:
            _record(network, part)
    laid_out = {
        address: layouts.branch_layout(
            branch, part.items[address], placed[address], bool(network.schema.n_layers), training
        )
        for address, branch in network.schema.branches.items()
    }
    changed: dict[str, Any] = {"fields": fields, "groups": tuple(groups), "observations": {}, "layouts": laid_out}
    result = Bound(**vars(part) | changed)
    return result if device.type == "cpu" else result.to(device)


def _bind_group(network: Network, group: GroupColumns, strata: Strata) -> tuple[GroupColumns, layouts.Placed]:
    together = network.groups[group.addresses[0]]
    with checks.calling(together.first, "Group"):
        if group.labels is not None:
            return layouts.place_labels(group, together.group.bind(group.labels, strata))
        if strata == Strata.train:
            together.group.learn(group.content, group.valued)
    return group, layouts.place_values(group)


def _record(network: Network, part: Encoded) -> None:
    """What core itself learns: each leaf's source type, and how often each target is in each state."""
    fresh = {address: kind for address, kind in part.sources.items() if network.sources[address].datatype is None}
    tallies = {}
    for leaf in network.schema.targets:
        field = part.fields[leaf.address]
        states = field.targets["state"].numpy()[field.trainable.numpy()]
        tallies[str(leaf.address)] = np.bincount(states, minlength=len(Tokens)).tolist()
    for sources, counts in ranks.gather((fresh, tallies)):
        for address, kind in sources.items():
            source = network.sources[address]
            source.datatype = kind if source.datatype is None else source.datatype
        for address, tally in counts.items():
            head = network.leaves[address].state_head
            assert head is not None
            head.counts.add_(head.counts.new_tensor(tally))
