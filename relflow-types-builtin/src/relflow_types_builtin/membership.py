"""The loss, the metrics and the output of a target in which each label is present or not, independently."""

from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.scoring import GROUP, Best, Scorer, entries, entry_type, ranking_metrics

_USUAL_K = 10


def expand(spans: Tensor, flat: Tensor) -> tuple[Tensor, Tensor]:
    """The members that `(sets, 2)` starts and counts point to, and the set that each belongs to."""
    starts, counts = spans.unbind(1)
    owners = torch.repeat_interleave(counts)
    within = torch.arange(len(owners), device=spans.device) - (counts.cumsum(0) - counts)[owners]
    return flat[starts[owners] + within], owners


def _scorer(module: rf.ModelView, address: rf.Address) -> Scorer:
    embedder = module.embedder(address)
    sets = int(embedder.sets)
    return Scorer(
        embedder.vocabulary, module.decoder(address).keys, lambda counts: ((counts + 0.5) / (sets - counts + 0.5)).log()
    )


def loss(module: rf.ModelView, prediction: rf.Prediction, batch: Any, strata: rf.Strata) -> Tensor:
    """Each set's log loss, summed over all known labels. An unknown member only lowers `coverage`."""
    address, answered = prediction.address, batch.answered
    scorer, request = _scorer(module, address), module.schema.requests[address]
    queries, spans = prediction.payload["query"][answered], batch.targets["content"][answered]
    members, sets = expand(spans, batch.answers)
    truths, owners = members[members >= 0], sets[members >= 0]

    def track(name: str, values: Tensor, at: Tensor | None = None) -> None:
        module.track((address, strata, name, "content"), *batch.weighted_mean(values.double(), at))

    if strata == rf.Strata.train:
        parts = []
        for number, group in enumerate(queries.split(GROUP)):
            inside = owners // GROUP == number
            slots, weights = scorer.candidates(truths[inside], request)
            logits, rows = scorer.logits(group, slots), owners[inside] % GROUP
            present = logits[rows, torch.searchsorted(slots, truths[inside])]
            parts.append((functional.softplus(logits) * weights).sum(1).index_add(0, rows, -present))
        losses = torch.cat(parts)
    else:
        best = Best(queries, request.topk or _USUAL_K)
        losses = best.logits.new_zeros(len(queries)).index_add(0, owners, -scorer.paired(queries[owners], truths))
        for slots, logits in scorer.blocks(queries):
            best.update(slots, logits)
            losses = losses + functional.softplus(logits).sum(1)
        places = torch.arange(len(queries), device=queries.device)[:, None] * len(scorer.vocabulary)
        hits = torch.isin(places + best.slots, owners * len(scorer.vocabulary) + truths)
        for prefix, relevant in (("", owners.bincount(minlength=len(queries))), ("all_", spans[:, 1])):
            for name, values in ranking_metrics(hits[relevant > 0], relevant[relevant > 0], best.k).items():
                track(prefix + name, values, at=relevant > 0)
        track("coverage", members >= 0, at=sets)
    track("log_loss", losses.detach())
    log_loss: Tensor = batch.weighted_mean(losses)[0]
    return log_loss


def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    return pa.struct({"members": pa.list_(entry_type(module.embedder(address).vocabulary))})


def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    scorer, queries = _scorer(module, prediction.address), prediction.payload["query"].flatten(0, -2)
    request = module.schema.requests[prediction.address]
    best = Best(queries, request.topk or _USUAL_K)
    for slots, logits in scorer.blocks(queries):
        if request.topk is None and request.threshold is not None:
            # Wide enough for every query to keep all that passes.
            passing = (torch.cat([best.logits, logits], dim=1).sigmoid() >= request.threshold).sum(1)
            best.k = int(passing.max())
        best.update(slots, logits)
    probabilities = best.logits.sigmoid()
    kept = probabilities >= (request.threshold or 0.0)
    members = entries(scorer.vocabulary, best.slots[kept], probabilities[kept], kept.sum(1))
    return pa.StructArray.from_arrays([members], fields=list(datatype))
