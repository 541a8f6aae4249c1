"""The best prediction that is the same for every row, for any datatype."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from relflow.runtime.batching.batch import Batch
from relflow.runtime.network.network import Network
from relflow.schema.tree import Schema

#: The rows to compute at once, and the most steps of L-BFGS, which has only one vector to fit for each target.
_CHUNK, _STEPS = 1024, 25


def beside_the_targets(schema: Schema) -> list[str]:
    """The addresses of the nodes that cannot reach a prediction once the decoders ignore the record."""
    needed = list(schema.targets)
    for leaf in needed:
        needed += [each for each in map(schema.leaf, leaf.references()) if all(each is not n for n in needed)]
    kept = {node.address for leaf in needed for node in (leaf, *leaf.ancestors)}
    return [node.address for node in schema.root.walk() if node.address not in kept]


def fit_constants(
    network: Network, rows: pa.Table, encode: Callable[[pa.Table], Batch[Any]], loss: Callable[[Batch[Any]], Tensor]
) -> None:
    """Give each target's decoder, in place of the record, the vector that has the least loss on `rows`."""
    chunks = [rows.slice(start, _CHUNK) for start in range(0, len(rows), _CHUNK)]
    batches = [(encode(chunk), len(chunk) / len(rows)) for chunk in chunks]
    constants = []
    for leaf in network.schema.targets:
        decoder, constant = network.leaves[leaf.address].decoder, _Constant(network.schema.d_model)
        # Not only its ancestor_pool, since a datatype may pool in its own way.
        vars(decoder)["pool"] = constant
        constants.append(constant.vector)
    optimizer = torch.optim.LBFGS(constants, max_iter=_STEPS, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def total() -> float:
        optimizer.zero_grad()
        summed = 0.0
        for batch, share in batches:
            part = loss(batch) * share
            summed += part.item()
            if part.requires_grad:
                torch.autograd.backward(part)
        return summed

    optimizer.step(total)


class _Constant(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Sequence[Tensor]) -> Tensor:
        return self.vector.expand(len(tokens[0]), -1)
