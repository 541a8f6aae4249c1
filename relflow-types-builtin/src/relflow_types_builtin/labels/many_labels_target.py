"""The loss, the metrics and the output of a target in which each label is present or not, independently."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.labels.export import Logits
from relflow_types_builtin.labels.held_labels import Pointed, keyed
from relflow_types_builtin.labels.scores import GROUP, Best, Scorer, entries, entry_type, ranking_metrics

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
    """Each set's log loss, summed over all known and held labels. Any other member only lowers `coverage`."""
    address, answered = prediction.address, batch.answered
    scorer, request = _scorer(module, address), module.schema.requests[address]
    queries, spans = prediction.payload["query"][answered], batch.targets["content"][answered]
    members, sets = expand(spans, batch.answers)
    pointed = Pointed.of(prediction, request)[answered.flatten()]
    columns = pointed.find(sets, members)
    if pointed.excluded:  # What the record holds is then no answer at all.
        members, sets, columns = members[columns < 0], sets[columns < 0], columns[columns < 0]
    named = (members >= 0) | (columns >= 0)
    truths, owners, columns = members[named], sets[named], columns[named]

    def track(name: str, values: Tensor, at: Tensor | None = None) -> None:
        module.track((address, strata, name, "content"), *batch.weighted_mean(values.double(), at))

    if strata == rf.Strata.train:
        parts = []
        for number, group in enumerate(queries.split(GROUP)):
            own, inside = pointed[number * GROUP : (number + 1) * GROUP], owners // GROUP == number
            answers, rows, held = truths[inside], owners[inside] % GROUP, columns[inside] >= 0
            slots, weights = scorer.candidates(answers[~held], request)
            logits = own.without_held(slots, scorer.logits(group, slots))
            absent = (functional.softplus(logits) * weights).sum(1) + functional.softplus(own.logits).sum(1)
            present = logits[rows[~held], torch.searchsorted(slots, answers[~held])]
            pointed_at = own.logits[rows[held], columns[inside][held]]
            parts.append(absent.float().index_add(0, rows[~held], -present).index_add(0, rows[held], -pointed_at))
        losses = torch.cat(parts)
    else:
        best = Best(queries, request.topk or _USUAL_K)
        losses = best.logits.new_zeros(len(queries)).index_add(
            0, owners, -scorer.answers(queries, pointed, owners, truths)
        )
        for slots, logits in scorer.blocks(queries, pointed):
            best.update(slots, logits)
            losses = losses + functional.softplus(logits).sum(1)
        hits = best.named & torch.isin(
            keyed(torch.arange(len(queries), device=queries.device)[:, None], best.slots), keyed(owners, truths)
        )
        for prefix, counted in (("", owners), ("all_", sets)):
            relevant = counted.bincount(minlength=len(queries))
            for name, values in ranking_metrics(hits[relevant > 0], relevant[relevant > 0], best.k).items():
                track(prefix + name, values, at=relevant > 0)
        track("coverage", named, at=sets)
    track("log_loss", losses.detach())
    log_loss: Tensor = batch.weighted_mean(losses)[0]
    return log_loss


def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    return pa.struct({"members": pa.list_(entry_type(module.embedder(address).vocabulary))})


def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    scorer, queries = _scorer(module, prediction.address), prediction.payload["query"].flatten(0, -2)
    request = module.schema.requests[prediction.address]
    best = Best(queries, request.topk or _USUAL_K)
    for slots, logits in scorer.blocks(queries, Pointed.of(prediction, request)):
        if request.topk is None and request.threshold is not None:
            # Wide enough for every query to keep all that passes.
            passing = (torch.cat([best.logits, logits], dim=1).sigmoid() >= request.threshold).sum(1)
            best.k = int(passing.max())
        best.update(slots, logits)
    probabilities = best.logits.sigmoid()
    kept = best.named & (probabilities >= (request.threshold or 0.0))
    members = entries(scorer.vocabulary, prediction, best.slots, probabilities, kept)
    return pa.StructArray.from_arrays([members], fields=list(datatype))


def exported(export: rf.ExportBase, decoded: rf.Decoded) -> dict[str, rf.Entries]:
    """`write`, as a graph."""
    logits, request = Logits.of(export, decoded, _scorer(export.module, export.address)), export.request
    k: Any = [request.topk or _USUAL_K]
    if request.topk is None and request.threshold is not None:
        k = (logits.values.sigmoid() >= request.threshold).cast(np.int64).sum().greatest()
    asked = decoded.pooled.graph.ranking_length(export.address)
    best, places, named = logits.best((asked > 0).where(asked, k))
    # onnxruntime's own sigmoid is a polynomial, which gives 0 for a small chance.
    chances = 1 / ((-best).exp() + 1)
    return {"members": logits.entries(places, chances, named & ((asked > 0) | (chances >= (request.threshold or 0.0))))}
