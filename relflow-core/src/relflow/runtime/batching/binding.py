"""Brings an encoded batch and the model's learned state together, just before the forward pass."""

from typing import TYPE_CHECKING

import torch

from relflow.contracts import checks
from relflow.growth import ranks
from relflow.runtime.batching.batch import Batch
from relflow.runtime.network.network import Network
from relflow.runtime.network.seeding import seeded
from relflow.tokens import Strata, Tokens

if TYPE_CHECKING:
    from relflow.runtime.training.module import Module


def bind(model: "Module", batch: Batch) -> Batch:
    """Resolve the batch's labels. In training, admit the new ones and let each datatype learn."""
    if batch.bound:
        return batch
    batch.to(model.device)
    with torch.no_grad(), seeded(batch.seed):
        for address, node in model.network.leaves.items():
            with checks.calling(node.leaf, "Embedder.bind"):
                field = node.embedder.bind(batch.fields[address], batch.strata)
            if field is not batch.fields[address]:
                checks.tensorfield(node.leaf, field, batch.positions[address].shape, "Embedder.bind")
                batch.fields[address] = field
        for address, observation in batch.observations.items():
            leaf = model.network.leaves[address].leaf
            with checks.calling(leaf, "learn"):
                leaf.extension.components["learn"](model, observation, address=leaf.address, strata=batch.strata)
        if batch.strata == Strata.train:
            _record(model.network, batch)
    batch.bound = True
    return batch


def _record(network: Network, batch: Batch) -> None:
    """What core itself learns: each leaf's source type, and how often each target is in each state."""
    fresh = {
        address: source for address, source in batch.sources.items() if network.leaves[address].source.datatype is None
    }
    tallies: dict[str, list[int]] = {}
    for leaf in network.schema.targets:
        field = batch.fields[leaf.address]
        tallies[leaf.address] = field.targets["state"][field.trainable].long().bincount(minlength=len(Tokens)).tolist()
    for sources, states in ranks.gather((fresh, tallies)):
        for address, node in network.leaves.items():
            if node.source.datatype is None:
                node.source.datatype = sources.get(address)
            if node.state_head is not None:
                node.state_head.counts += node.state_head.counts.new_tensor(states[address])
