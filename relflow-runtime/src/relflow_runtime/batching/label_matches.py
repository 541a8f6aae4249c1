"""Compares the labels that a microbatch's fields hold, for matching and pointing.

It is given only what the model may see, and compares labels within the batch, so unknown ones work as known ones do.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from relflow.arrow.layouts import Indices, ranks_within
from relflow.datatype.pointer import COUNT_FEATURES, Candidates, Tally
from relflow.errors import DataError
from relflow.growth.labels import Labels
from relflow.schema.nodes import Branch, RequestBase
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Encoded
from relflow_runtime.batching.layouts import Placed
from relflow_runtime.network.layout import HeldInput, MatchInput, PointingInput
from relflow_runtime.network.network import Network
from relflow_runtime.network.segments import Segments

#: For one target in one microbatch. Each takes about 2 kB in training.
MAX_PAIRS = 2**22
#: Slots and the numbers of unknown labels lie within half of this on either side of zero.
LABEL_KEY_RANGE = 2**34


@dataclass(frozen=True, eq=False)
class Holding:
    """One field's visible labels."""

    leaf: RequestBase
    items: Indices  # ascending
    labels: Indices

    def beneath(self, scope: Branch, part: Encoded) -> Indices:
        """The item of `scope` that each label lies in."""
        return _climb(self.leaf, self.items, scope, part)


def number_unknown(network: Network, part: Encoded) -> dict[str | None, dict[Any, int]]:
    """For each shared vocabulary, the number of each label of the microbatch that it lacks. Training lacks none."""
    if part.strata == Strata.train or not network.schema.vocabularies:
        return {}
    found = {address: getattr(field, "labels", None) for address, field in part.fields.items()}
    for group in part.groups:
        found.update(zip(group.addresses, group.labels or (), strict=False))
    return {
        name: vocabulary.number_unknown(each for leaf in leaves if isinstance(each := found.get(leaf.address), Labels))
        for name, leaves in network.schema.vocabularies.items()
        if (vocabulary := network.leaves[leaves[0].address].vocabulary) is not None
    }


def nameable(network: Network, target: RequestBase, holdings: Mapping[str, Holding]) -> dict[str, Holding]:
    """The holdings that `target` may point at.

    An empty vocabulary has no type to write labels in, and a new field changes nothing while its gate is closed.
    """
    if not network.leaves[target.address].vocabulary:
        return {}
    addresses = (leaf.address for leaf in target.label_holders if leaf.address in holdings)
    return {address: holdings[address] for address in addresses if network.leaves[address].gate.any()}


def seen_keys(network: Network, target: RequestBase, unknown: dict[Any, int], part: Encoded) -> Indices:
    """A key for each record and each label that `target` must not give it, from the fields that lost items.

    `unknown` numbers the microbatch's unknown labels. No other unknown label can be given, or be an answer.
    """
    keys = [np.zeros(0, np.int64)]
    for leaf in network.schema.uncut_holders(target):
        node, seen = network.leaves[leaf.address], part.seen.get(leaf.address)
        if seen is not None and node.vocabulary and node.gate.any():
            labels = node.vocabulary.find(seen.labels.with_unknown_numbers(dict(unknown)))[seen.ids]
            keys.append(_keys(seen.records, labels)[labels >= -1 - len(unknown)])
    return np.concatenate(keys)


def _climb(leaf: RequestBase, items: Indices, scope: Branch, part: Encoded) -> Indices:
    for branch in leaf.ancestors:
        if branch.address == scope.address:
            break
        items = part.nesting[branch.address].owner[items]
    return items


def _keys(owners: Indices, labels: Indices) -> Indices:
    return owners * LABEL_KEY_RANGE + (labels + LABEL_KEY_RANGE // 2)


def place_match(own: Holding, above: Holding, part: Encoded) -> Placed:
    """The items of `own` that hold a label which their ancestor holds in `above`."""
    scope, count = above.leaf.enclosing_scopes[-1], len(part.nesting[own.leaf.parent.address].owner)
    wanted = np.append(np.sort(_keys(above.beneath(scope, part), above.labels)), -1)
    keys = _keys(own.beneath(scope, part), own.labels)
    marks = np.ones(count, dtype=np.int64)
    marks[own.items[wanted[wanted[:-1].searchsorted(keys)] == keys]] = 0
    (items,) = (marks == 0).nonzero()
    owners = _climb(own.leaf, items, scope, part)
    counts = np.bincount(owners, minlength=len(part.nesting[scope.address].owner))
    ends = counts.cumsum()
    found, sizes, last = map(torch.from_numpy, (items, counts, np.where(counts, ends - 1, len(items))))
    match = MatchInput(own.leaf.address, above.leaf.address, found, Segments.of(owners, ends - counts), sizes, last)
    return match, (marks, 2)


def pointing(target: RequestBase, holdings: Mapping[str, Holding], seen: Indices, part: Encoded) -> PointingInput:
    """Each decoded position of `target` beside each label that its record holds, or has among the `seen_keys`."""
    held = [holdings[leaf.address] for leaf in target.label_holders if leaf.address in holdings]
    root, none = target.enclosing_scopes[0], np.zeros(0, np.int64)
    selected = part.positions[target.address].selected.numpy()
    owners, records = [each.beneath(root, part) for each in held], _climb(target, selected, root, part)
    labels = np.concatenate([none, *(each.labels for each in held)])
    bundled, whole = _bundled(_keys(np.concatenate([none, *owners]), labels))
    keys = np.union1d(bundled, seen) if len(seen) else bundled
    distinct = np.bincount(keys // LABEL_KEY_RANGE, minlength=len(part.rows))
    sizes = distinct[records]
    if sizes.sum() > MAX_PAIRS:
        raise DataError.at(
            target.address,
            f"its {len(selected):,} positions and the labels that their records hold make "
            f"{sizes.sum():,} pairs to score, and the limit is {MAX_PAIRS:,}. Lower batch_items or the lists' lengths.",
        )
    positions, columns = np.arange(len(selected)).repeat(sizes), ranks_within(sizes)
    pairs = (distinct.cumsum() - distinct)[records][positions] + columns
    candidates = keys[pairs] % LABEL_KEY_RANGE - LABEL_KEY_RANGE // 2
    tallies = [Tally(None, *whole, torch.from_numpy(_bundle_of(keys, bundled)[pairs] if len(seen) else pairs))]
    for scope in target.enclosing_scopes[1:]:
        inside = [any(branch.address == scope.address for branch in each.leaf.enclosing_scopes) for each in held]
        (members,) = np.repeat(np.array(inside, np.bool_), [len(each.items) for each in held]).nonzero()
        parents = [each.beneath(scope, part) for each, within in zip(held, inside, strict=True) if within]
        near, bundles = _bundled(_keys(np.concatenate([none, *parents]), labels[members]))
        wanted = _keys(_climb(target, selected, scope, part)[positions], candidates)
        tallies.append(Tally(torch.from_numpy(members), *bundles, torch.from_numpy(_bundle_of(wanted, near))))
    return PointingInput(
        fields=tuple(_input(each, own, part) for each, own in zip(held, owners, strict=True)),
        records=torch.from_numpy(records),
        candidates=Candidates(
            torch.from_numpy(positions),
            torch.from_numpy(candidates),
            torch.from_numpy(columns),
            (len(selected), int(sizes.max(initial=0))),
            tuple(tallies),
        ),
    )


def _bundle_of(wanted: Indices, distinct: Indices) -> Indices:
    """The place of each key among the `distinct` ones. One that is not there gets the last bundle, which is empty."""
    found = distinct.searchsorted(wanted)
    found[np.append(distinct, -1)[found] != wanted] = len(distinct)
    return found


def _input(holding: Holding, owners: Indices, part: Encoded) -> HeldInput:
    every = np.array_equal(holding.items, np.arange(len(part.nesting[holding.leaf.parent.address].owner)))
    items = None if every else torch.from_numpy(holding.items)
    return HeldInput(holding.leaf.address, items, torch.from_numpy(holding.labels), torch.from_numpy(owners))


def _bundled(keys: Indices) -> tuple[Indices, tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The distinct keys, and a Tally's bundles, last members and counts."""
    distinct, bundles, counts = np.unique(keys, return_inverse=True, return_counts=True)
    last = np.zeros(len(distinct), dtype=np.int64)
    np.maximum.at(last, bundles, np.arange(len(keys)))
    features = np.zeros((len(distinct) + 1, COUNT_FEATURES), dtype=np.float32)
    features[:-1, 0], features[:-1, 1] = np.log(counts), 1 / counts
    return distinct, (torch.from_numpy(bundles), torch.from_numpy(last), torch.from_numpy(features))
