"""What relflow tells the user about the health of a model."""

import math

import torch

from relflow.errors import logger
from relflow.growth.vocabulary import Vocabulary
from relflow.growth.watch import unwatched
from relflow.schema.nodes import RequestBase
from relflow_runtime.batching.batch import Bound
from relflow_runtime.metrics.collector import Scores
from relflow_runtime.network.network import Network

FEW_EXPOSURES = 10
_REMEDY = "Lower the learning rate, or look for extreme values in that field."


def warn_of_rare_labels(network: Network) -> None:
    """One warning for each field that has labels which training has barely met. It names no label."""
    for address, leaf in network.leaves.items():
        vocabularies = [module for module in leaf.modules() if isinstance(module, Vocabulary)]
        # A shared vocabulary is judged once, by all its fields together.
        vocabularies = [each for each in vocabularies if each.fields[0] is each]
        if not vocabularies:
            continue
        exposures = torch.cat([torch.stack([field.exposures for field in each.fields]).sum(0) for each in vocabularies])
        if rare := int((exposures < FEW_EXPOSURES).sum()):
            logger.warning(
                f"{address}: {rare:,} of {len(exposures):,} labels have fewer than {FEW_EXPOSURES} training "
                f"observations (the lowest count is {int(exposures.min())}).",
                extra={"rare_labels_of": address},
            )


def broken_weights(network: Network) -> str | None:
    """A sentence that names the nodes whose weights are not finite, if any."""
    broken = [
        address
        for address, module in (*network.leaves.items(), *network.branches.items())
        if not all(_finite(unwatched(parameter)) for parameter in module.parameters())
    ]
    return f"{', '.join(broken[:8])}: the weights are no longer finite. {_REMEDY}" if broken else None


def _finite(values: torch.Tensor) -> bool:
    # A sum is several times faster, and is finite unless a value is not, or they overflow together.
    return bool(values.sum().isfinite() or values.isfinite().all())


def nonfinite_validation(network: Network, scores: Scores) -> str | None:
    """Why a validation loss is not finite, if one is not. No model could be chosen by it."""
    for address, named in scores.items():
        if not math.isfinite(named.get("loss", 0.0) + named.get("state_loss", 0.0)):
            return broken_weights(network) or (
                f"{address}: the fit stopped, because its validation loss is not finite. "
                "Look for extreme values in the validation rows."
            )
    return None


def diverged(network: Network, part: Bound, target: RequestBase) -> str:
    """Why the loss of `target` is not finite, traced to the field where that began."""
    stopped = f"The fit stopped, because the loss of {target.address} is not finite."
    if weights := broken_weights(network):
        return f"{stopped} {weights}"
    for address, leaf in network.leaves.items():
        if not leaf.embedder.embed(part[address]).payload.isfinite().all():
            return f"{address}: the embedding is not finite. {stopped} {_REMEDY}"
    return f"{target.address}: the fit stopped, because its loss is not finite. {_REMEDY}"
