"""Brings an encoded batch and the model's learned state together, just before the forward pass."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from relflow.datatype import checks
from relflow.datatype.model_view import ModelView
from relflow.datatype.tensorfield import TensorFieldBase
from relflow.growth import ranks
from relflow.growth.labels import Labels
from relflow.schema.nodes import RequestBase
from relflow.tokens import STATES, Strata
from relflow_runtime.batching import layouts
from relflow_runtime.batching.batch import Bound, Encoded
from relflow_runtime.batching.grouped_fields import GroupColumns
from relflow_runtime.batching.label_counts import counted, kinds, learn_mean, measured
from relflow_runtime.batching.label_matches import (
    Holding,
    nameable,
    number_unknown,
    place_match,
    pointing,
    seen_keys,
)
from relflow_runtime.network.label_layers import LabelCounts
from relflow_runtime.network.layout import BlankInput, CountInput, PointingInput
from relflow_runtime.network.network import Network
from relflow_runtime.network.torch_state import seeded


def bind(model: ModelView, network: Network, part: Encoded) -> Bound:
    """Resolve the labels. In training, admit the new ones and let each datatype learn."""
    binding, training = _Binding(network, part), part.strata == Strata.train
    with torch.no_grad() if torch.is_grad_enabled() else nullcontext(), seeded(part.seed):
        groups = tuple(map(binding.group, part.groups))
        fields = binding.fields()
        for address, observation in part.observations.items():
            leaf = network.leaves[address].leaf
            with checks.calling(leaf, "learn"):
                moved = binding.moved(observation)
                leaf.extension.components["learn"](model, moved, address=leaf.address, strata=part.strata)
        counts = binding.counts(fields)
        if training:
            _record(network, part)
    binding.match()
    attends = bool(network.schema.n_layers)
    decoded = [
        leaf
        for leaves in network.schema.vocabularies.values()
        for leaf in leaves
        if leaf.address in part.positions and len(part.positions[leaf.address].selected)
    ]
    changed: dict[str, Any] = {
        "fields": fields,
        "groups": groups,
        "observations": {},
        "layouts": {
            address: layouts.branch_layout(branch, part.nesting[address], binding.placed[address], attends, training)
            for address, branch in network.schema.branches.items()
        },
        "counts": counts,
        "pointing": {leaf.address: binding.pointing(leaf) for leaf in decoded},
        "new_labels": {leaf.address: list(binding.unknown_numbers[leaf.vocabulary_name]) for leaf in decoded},
    }
    bound: Bound = binding.moved(Bound(**vars(part) | changed))
    return bound


class _Binding:
    """Binds a microbatch's fields one by one, and collects what the network will need of them."""

    def __init__(self, network: Network, part: Encoded) -> None:
        self.network, self.part, self.device = network, part, network.device
        self.placed: defaultdict[str, list[layouts.Placed]] = defaultdict(list)
        self.holdings: dict[str, Holding] = {}
        self.unknown_numbers: defaultdict[str | None, dict[Any, int]] = defaultdict(dict, number_unknown(network, part))

    def moved(self, value: Any) -> Any:
        return value if self.device.type == "cpu" else value.to(self.device)

    def group(self, group: GroupColumns) -> GroupColumns:
        together, strata = self.network.groups[group.addresses[0]], self.part.strata
        placed = self.placed[together.first.parent.address]
        if group.labels is None:
            if strata == Strata.train:
                with checks.calling(together.first, "Group.learn"):
                    together.group.learn(group.content, group.valued)
            placed.append(layouts.place_values(group))
            return group
        labels = list(group.labels)
        sharing = (
            []
            if group.held is None
            else [(at, each.leaf) for at, each in enumerate(together.leaves) if self.network.schema.holds(each.leaf)]
        )
        for at, leaf in sharing:
            if leaf.vocabulary_name is not None:
                labels[at] = labels[at].with_unknown_numbers(self.unknown_numbers[leaf.vocabulary_name])
        with checks.calling(together.first, "Group.bind"):
            slots = together.group.bind(labels, strata)
        for at, leaf in sharing:
            assert group.held is not None
            (items,) = group.valued[at].nonzero()
            self.holdings[leaf.address] = Holding(leaf, items, slots[at][group.held[at, items]])
        bound, place = layouts.place_labels(group, slots, strata == Strata.train)
        placed.append(place)
        return bound

    def fields(self) -> dict[str, TensorFieldBase]:
        """Those in no group. A blank one has a place even if it was not encoded."""
        bound = {}
        for address, positions in self.part.positions.items():
            node = self.network.leaves[address]
            if address in self.part.fields:
                bound[address] = self._field(address)
            parent = node.leaf.parent.address
            self.placed[parent].append(
                (BlankInput(address), None)
                if address in self.network.blank
                else layouts.place_leaf(node, bound[address], positions, len(self.part.nesting[parent].owner))
            )
        return bound

    def _field(self, address: str) -> TensorFieldBase:
        node, positions = self.network.leaves[address], self.part.positions[address]
        leaf, given = node.leaf, self.moved(self.part.fields[address])
        if leaf.vocabulary_name is not None and isinstance(getattr(given, "labels", None), Labels):
            given = given.replace(labels=given.labels.with_unknown_numbers(self.unknown_numbers[leaf.vocabulary_name]))
        with checks.calling(leaf, "Embedder.bind"):
            field = node.embedder.bind(given, self.part.strata)
        if field is not given:
            checks.tensorfield(leaf, field, positions.shape, "Embedder.bind")
        if node.vocabulary is not None and not leaf.always_hidden and given.held is not None:
            places, ids = given.held
            items = places if positions.slots is None else positions.slots.numpy().searchsorted(places)
            checks.held(leaf, self.part.fields[address], places)
            self.holdings[address] = Holding(leaf, items, node.vocabulary.find(given.labels)[ids])
        return field

    def match(self) -> None:
        for own in self.holdings.values():
            if self.network.leaves[own.leaf.address].kinds is not None:
                self.placed[own.leaf.parent.address].append((kinds(own, self.part), None))
            for above in own.leaf.matched_leaves:
                if above.address in self.holdings:
                    match = place_match(own, self.holdings[above.address], self.part)
                    self.placed[own.leaf.parent.address].append(match)

    def pointing(self, target: RequestBase) -> PointingInput:
        seen = seen_keys(self.network, target, self.unknown_numbers[target.vocabulary_name], self.part)
        return pointing(target, nameable(self.network, target, self.holdings), seen, self.part)

    def counts(self, fields: Mapping[str, TensorFieldBase]) -> dict[str, CountInput]:
        found = {}
        for address in self.network.schema.counted:
            node = self.network.leaves[address]
            if node.counts is None:
                continue
            measures = fields[address].measures if node.embedder.binds_measures and address in fields else None
            if measures is not None:
                found[address] = measured(node.leaf, measures, self.part)
            elif address in self.holdings:
                found[address] = counted(self.holdings[address], self.part)
            for path in node.counts.values() if address in found and self.part.strata == Strata.train else ():
                assert isinstance(path, LabelCounts)
                learn_mean(path, found[address])
        return found


def _record(network: Network, part: Encoded) -> None:
    """What core itself learns: each leaf's source type, and how often each target is in each state."""
    fresh = {address: kind for address, kind in part.sources.items() if network.sources[address].datatype is None}
    tallies = {}
    for leaf in network.schema.targets:
        field = part.fields[leaf.address]
        states = field.targets["state"].numpy()[field.trainable.numpy()]
        tallies[str(leaf.address)] = np.bincount(states, minlength=STATES).tolist()
    for sources, counts in ranks.gather((fresh, tallies)):
        for address, kind in sources.items():
            source = network.sources[address]
            source.datatype = kind if source.datatype is None else source.datatype
        for address, tally in counts.items():
            head = network.leaves[address].state_head
            assert head is not None
            head.counts.add_(head.counts.new_tensor(tally))
