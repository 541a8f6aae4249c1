"""The best prediction that is the same for every row, for any datatype."""

import copy
from collections.abc import Sequence

import pyarrow as pa
import torch
from torch import Tensor

import relflow as rf
from relflow_tools.explaining.samples import already_run

_CHUNK, _STEPS = 1024, 25


def baseline(model: rf.Model, fitted_on: pa.Table, table: pa.Table) -> dict[str, dict[str, float]]:
    """The metrics on `table` when each decoder is given one fitted vector in place of the record.

    The copy keeps the model's vocabularies and scales. A new model would learn its own, and its loss would then
    be in other units, or over other labels.
    """
    blind, steps = _without_inputs(model), already_run(model)
    constants = [_blindfold(blind, leaf.address) for leaf in blind.schema.targets]
    chunks = [fitted_on.slice(start, _CHUNK) for start in range(0, len(fitted_on), _CHUNK)]
    batches = [blind.encode(chunk, rf.Strata.test, preprocess=steps) for chunk in chunks]
    optimizer = torch.optim.LBFGS(constants, max_iter=_STEPS, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        total = 0.0
        for chunk, batch in zip(chunks, batches, strict=True):
            part = blind.test_step(batch) * (len(chunk) / len(fitted_on))
            total += part.item()
            if part.requires_grad:
                torch.autograd.backward(part)
        blind.tracker.discard(rf.Strata.test)
        return total

    optimizer.step(loss)
    return blind.evaluate(table, preprocess=steps)


def _without_inputs(model: rf.Model) -> rf.Model:
    """A copy that spends no time on fields that cannot reach its predictions."""
    blind, needed = copy.deepcopy(model), list(model.schema.targets)
    for leaf in needed:
        needed += [each for each in map(model.schema.leaf, leaf.references()) if all(each is not n for n in needed)]
    kept = {node.address for leaf in needed for node in (leaf, *leaf.ancestors)}
    if spare := [node.address for node in model.select() if node.address not in kept]:
        blind.delete(spare)
    return blind.cpu().eval().requires_grad_(False)


def _blindfold(model: rf.Model, address: str) -> Tensor:
    constant = torch.zeros(model.schema.d_model, requires_grad=True)

    def pool(tokens: Sequence[Tensor]) -> Tensor:
        return constant.expand(len(tokens[0]), -1)

    model.decoder(address).pool = pool
    return constant
