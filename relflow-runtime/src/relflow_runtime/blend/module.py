"""The members as a part of the model: in its `state_dict`, in each prediction, and gone once they are stale."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relflow.arrow.layouts import Indices
from relflow.errors import logger
from relflow.growth.labels import Labels
from relflow.schema.tree import Schema
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Encoded
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.blend import layout
from relflow_runtime.blend.levels import BatchReading, level_of
from relflow_runtime.blend.members import NETWORK, Members, padded
from relflow_runtime.blend.staleness import harmful_changes
from relflow_runtime.network.network import Network
from relflow_runtime.splits.in_memory import Rows


class Blend(nn.Module):
    """Holds the `members`, or None. They are NumPy's, and run on the CPU wherever the network does."""

    def __init__(self) -> None:
        super().__init__()
        self.members: Members | None = None
        #: Rises whenever the network learns or is given other weights.
        self.revision = 0

    def of(self, network: Network, part: Encoded) -> dict[str, Callable[[Tensor], Tensor]]:
        """For each target that has members, what blends the network's scores for this microbatch with theirs."""
        assert self.members is not None
        blends = {}
        for address, scores in scores_of(self.members, network, part).items():
            target = self.members.targets[address]
            blends[address] = blender(target.weights[NETWORK], target.weighted(scores))
        return blends

    def drop_for_training(self) -> None:
        """The network is about to learn, so the members' weights will no longer suit it."""
        if self.members is not None:
            logger.info("Training drops the model's trees, which were weighed against the network as it was.")
        self.members, self.revision = None, self.revision + 1

    def drop_if_stale(self, before: Schema, after: Schema, discarded: Collection[str]) -> None:
        """Keep the members through a change of the schema only if that leaves every score as it was."""
        if self.members is not None and (changed := [*discarded, *harmful_changes(before, after)]):
            self.members = None
            logger.warning(
                f"The model's trees were fitted before {min(changed)} changed, so the network now predicts alone. "
                "To blend them in again, call fit_trees."
            )

    def check_against(self, network: Network) -> None:
        """Raise a ValueError unless members from a file suit its network. Scoring no records tries every index."""
        if self.members is None:
            return
        try:
            scores_of(self.members, network, Encoder.of(network)(Rows.none().level(), Strata.predict, Draw(0, 0)))
            for address, target in self.members.targets.items():
                if getattr(network.leaves[address].decoder, "task", None) != target.task:
                    raise TypeError(f"{address} has another task")
        except (ArithmeticError, AssertionError, LookupError, TypeError) as error:
            raise ValueError(f"its trees do not suit its fields: {error!r}") from error

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.members is not None:
            destination.update({prefix + name: each for name, each in layout.to_tensors(self.members).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        # The network gets other weights too. That is how training in child processes comes back.
        self.members, self.revision = None, self.revision + 1
        own = {name.removeprefix(prefix): each for name, each in state_dict.items() if name.startswith(prefix)}
        self.members = layout.from_tensors(own)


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
    """What turns the network's scores into the blend's.

    `weight` is the network's, for all positions or for each. `others` is the `(scores, positions)` weighted sum of the
    other members.
    """

    def blend(own: Tensor) -> Tensor:
        flat = own.reshape(others.shape[1], -1)
        theirs = padded(others, flat.shape[1], 1 - float(np.mean(weight)))
        share = torch.as_tensor(weight, dtype=own.dtype).reshape(-1, 1).to(own)
        return (flat * share + torch.from_numpy(theirs.T).to(own)).view(own.shape)

    return blend
