"""The best prediction that is the same for every row, for any datatype."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from relflow.datatype.pointer import Held, Pointer
from relflow.plugins.advice import Role
from relflow.schema import edits
from relflow.schema.tree import Schema
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Batch, Bound
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.inference.executor import Executor
from relflow_runtime.network.layout import Layout
from relflow_runtime.network.network import Network
from relflow_runtime.splits.in_memory import Rows

#: The rows to compute at once, and the most steps of L-BFGS, which has only one vector to fit for each target.
_ROWS_AT_ONCE, _LBFGS_STEPS = 1024, 25
#: Where the score of a new label starts, and stays if the rows to fit on hold none.
_NEW_LABEL_SCORE = -5.0


def beside_the_targets(network: Network) -> list[str]:
    """The addresses of the nodes that cannot reach a prediction once the decoders ignore the record."""
    schema = network.schema
    needed = list(schema.targets)
    pointed_at = {leaf.vocabulary_name for leaf in schema.targets if _points(network, leaf.address)}
    needed += [leaf for name, sharing in schema.vocabularies.items() if name in pointed_at for leaf in sharing]
    for leaf in needed:
        needed += [each for each in map(schema.leaf, leaf.references()) if all(each is not n for n in needed)]
    kept = {node.address for leaf in needed for node in (leaf, *leaf.ancestors)}
    return [node.address for node in schema.root.walk() if node.address not in kept]


def _points(network: Network, address: str) -> bool:
    decoder = network.leaves[address].decoder
    return decoder is not None and any(isinstance(each, Pointer) for each in decoder.modules())


def _batches(model: Executor, rows: pa.Table, weight: str | None) -> Iterator[tuple[Batch[Bound], float]]:
    """Each with its share of the rows."""
    feed, encoder, draw = Feed.of(model.schema, None, weight), Encoder.of(model.network), Draw.fixed(model.schema)
    if weight is not None:
        weights = feed.weights(Rows.read(rows, {weight}))
        feed = replace(feed, mean_weight=1.0 if weights is None else float(weights.mean()) or 1.0)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        chunk = Rows.read(rows.slice(start, _ROWS_AT_ONCE), feed.columns)
        yield model._bound(feed.encoded(chunk, chunk, encoder, Strata.test, draw)), len(chunk) / len(rows)


def make_constant(
    model: Executor, become: Callable[[Schema], object], rows: pa.Table, weight: str | None, from_rows: bool
) -> None:
    """Make the model give every record one prediction: the best for `rows`, or else what it knows of its training.

    `become` gives the model another schema.
    """
    model.blend.members = None
    model.cpu().eval().requires_grad_(False)
    means = {} if from_rows else mean_vectors(model, rows, weighted=weight is not None)
    if spare := beside_the_targets(model.network):
        become(edits.without(model.schema, spare))
    model.cpu().eval().requires_grad_(False)
    constants = ignore_records(model.network)
    if from_rows:
        fit_constants(model, constants, rows, weight if weight in rows.column_names else None)
    else:
        recall_constants(model.network, means)


def mean_vectors(model: Executor, rows: pa.Table, weighted: bool) -> dict[str, Tensor]:
    """For each target whose datatype has no prior, the mean of what its decoder is given for some of the rows.

    A prior comes from counts, which know nothing of weights, and in a shared vocabulary count other fields' labels too.
    """
    decoders: dict[str, Any] = {leaf.address: model.decoder(leaf.address) for leaf in model.schema.targets}
    pooled = {
        address: [torch.zeros(0, model.schema.d_model)]
        for address, decoder in decoders.items()
        if weighted or not decoder.zero_is_prior or decoder.request.vocabulary_name is not None
    }

    def recorded(pool: Callable[[Any], Tensor], found: list[Tensor], tokens: Any) -> Tensor:
        found.append(pool(tokens))
        return found[-1]

    for address, found in pooled.items():
        vars(decoders[address])["pool"] = partial(recorded, decoders[address].pool, found)
    if pooled:
        spread = rows.take(list(range(0, len(rows), -(-len(rows) // _ROWS_AT_ONCE))))
        for batch, _ in _batches(model, spread, None):
            for part in batch.parts:
                model._run(part)
    for address in pooled:
        del vars(decoders[address])["pool"]
    return {address: torch.cat(found).mean(0).nan_to_num() for address, found in pooled.items()}


def recall_constants(network: Network, means: Mapping[str, Tensor]) -> None:
    """After `ignore_records`: each target predicts from its mean vector, or else its datatype's prior."""
    for leaf in network.schema.targets:
        decoder: Any = network.leaves[leaf.address].decoder
        if leaf.address in means:
            decoder.pool.vector.data = means[leaf.address]
        else:
            vars(decoder)["decode"] = partial(_zeros, decoder.decode)


def _zeros(decode: Callable[[Tensor], TensorDict], pooled: Tensor) -> Any:
    return decode(pooled).apply(torch.zeros_like)


def ignore_records(network: Network) -> list[nn.Parameter]:
    """Give each target's decoder one vector in place of the record, and return what can be fitted."""
    constants = []
    vars(network)["forward"] = partial(_no_tokens, network.schema.d_model)
    for each in network.leaves.values():
        each.counts = None
    for leaf in network.schema.targets:
        decoder, constant = network.leaves[leaf.address].decoder, _Constant(network.schema.d_model)
        # Not only its ancestor_pool, since a datatype may pool in its own way.
        vars(decoder)["pool"] = constant
        constants.append(constant.vector)
        if _points(network, leaf.address):
            alike = _Alike(bool(leaf.value_for(Role.excludes_held)))
            alike.stand_in(decoder)
            constants.append(alike.score)
    return constants


def fit_constants(model: Executor, constants: list[nn.Parameter], rows: pa.Table, weight: str | None) -> None:
    """Find those that have the least loss on `rows`."""
    batches = list(_batches(model, rows, weight))
    optimizer = torch.optim.LBFGS(
        constants, max_iter=_LBFGS_STEPS, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def total() -> float:
        optimizer.zero_grad()
        summed = 0.0
        for batch, share in batches:
            part = model._loss(batch) * share
            summed += part.item()
            if part.requires_grad:
                torch.autograd.backward(part)
        return summed

    optimizer.step(total)
    model.tracker.discard(Strata.test)


def _no_tokens(width: int, layouts: Mapping[str, Layout]) -> dict[str, Tensor]:
    return {address: torch.zeros(width).expand(len(layout.owner), -1) for address, layout in layouts.items()}


class _Alike(nn.Module):
    """Points only so that the baseline is judged on the same answers as the model.

    What the model excludes stays excluded. Otherwise a known label is scored as if the record did not hold it, and
    those that training never met all get one score.
    """

    def __init__(self, excludes: bool) -> None:
        super().__init__()
        self.excludes = excludes
        self.score = nn.Parameter(torch.tensor(_NEW_LABEL_SCORE))

    def stand_in(self, decoder: Any) -> None:
        """Become this one decoder's `point`, which is a method of its class."""
        own = type(decoder)
        decoder.__class__ = type(own.__name__, (own,), {"point": lambda _, pooled, held: self(pooled, held)})

    def forward(self, pooled: Tensor, held: Held) -> TensorDict:
        pointed = held.candidates.padded(self.score.expand(len(held.candidates.labels)))
        if not self.excludes:
            pointed["held"] = pointed["held"] & (pointed["held_labels"] < 0)
        return pointed


class _Constant(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Sequence[Tensor]) -> Tensor:
        return self.vector.expand(len(tokens[0]), -1)
