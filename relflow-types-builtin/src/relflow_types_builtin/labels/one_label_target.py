"""The loss, the metrics and the output of a target that is one label of a vocabulary."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.labels.export import Logits
from relflow_types_builtin.labels.held_labels import Pointed
from relflow_types_builtin.labels.scores import GROUP, Best, Scorer, entries, entry_type, ranking_metrics


def _scorer(module: rf.ModelView, address: rf.Address) -> Scorer:
    return Scorer(module.embedder(address).vocabulary, module.decoder(address).keys, lambda counts: (counts + 1).log())


def _offset(module: rf.ModelView, address: rf.Address) -> float:
    """The priors of the other labels add up to the count of all exposures, so held ones start from that too."""
    return math.log1p(module.embedder(address).vocabulary.total)


def _scoring(module: rf.ModelView, prediction: rf.Prediction) -> tuple[Scorer, Tensor, Pointed]:
    """The scorer, and for every position, flat, its query and the labels that its record holds."""
    address = prediction.address
    scorer, queries = _scorer(module, address), prediction.payload["query"].flatten(0, -2)
    pointed = Pointed.of(prediction, module.schema.requests[address], _offset(module, address))
    if prediction.blend is None or pointed.excluded:
        return scorer, queries, pointed
    # A blend has few classes. Each query becomes its logits for all of them, and each key picks one out.
    size, known = len(scorer.vocabulary), pointed.held & (pointed.labels >= 0)
    own = scorer.logits(queries, torch.arange(size, device=queries.device))
    own[known.nonzero()[:, 0], pointed.labels[known]] = pointed.logits[known]
    # The known labels keep their joint chance, since only the network can name one that training never met.
    logits = prediction.blended(own).log_softmax(1) + own.logsumexp(1, keepdim=True)
    picker = Scorer(scorer.vocabulary, lambda slots: functional.one_hot(slots, size).float(), torch.zeros_like)
    unknown = replace(pointed, held=pointed.held & ~known, logits=pointed.logits.masked_fill(known, -torch.inf))
    return picker, logits, unknown


def log_odds(module: rf.ModelView, prediction: rf.Prediction, slot: int) -> Tensor:
    """Of one label against all others, for every position, flat."""
    scorer, queries, pointed = _scoring(module, prediction)
    own = others = queries.new_full((len(queries),), -torch.inf, dtype=torch.float32)
    for slots, logits in scorer.blocks(queries, pointed):
        own = torch.logaddexp(own, logits.masked_fill(slots != slot, -torch.inf).logsumexp(1))
        others = torch.logaddexp(others, logits.masked_fill(slots == slot, -torch.inf).logsumexp(1))
    # With `exclude_seen` there may be no label at all.
    return torch.where(own > -torch.inf, own - others, own)


def _survey(scorer: Scorer, queries: Tensor, pointed: Pointed, k: int) -> tuple[Tensor, Best]:
    """The exact log of each query's normaliser over all labels, and its best `k`."""
    best, normalizer = Best(queries, k), queries.new_full((len(queries),), -torch.inf, dtype=torch.float32)
    for slots, logits in scorer.blocks(queries, pointed):
        best.update(slots, logits)
        # Bounded, since the gradient of a block that has only -inf would be NaN.
        normalizer = torch.logaddexp(normalizer, logits.clamp(min=-1e30).logsumexp(1))
    return normalizer, best


def loss(module: rf.ModelView, prediction: rf.Prediction, batch: rf.TensorFieldBase, strata: rf.Strata) -> Tensor:
    """Cross-entropy. An answer that the model cannot name adds nothing to it, and lowers `coverage`."""
    address, answered = prediction.address, batch.answered
    (scorer, queries, pointed), truths = _scoring(module, prediction), batch.targets["content"][answered]
    queries, pointed = queries[answered.flatten()], pointed[answered.flatten()]
    columns = pointed.find(torch.arange(len(truths), device=truths.device), truths)
    known = torch.where(columns >= 0, not pointed.excluded, truths >= 0)
    queries, truths, pointed, columns = queries[known], truths[known], pointed[known], columns[known]
    coverage, total = batch.weighted_mean(known)

    def track(name: str, value: Tensor, count: float) -> None:
        module.track((address, strata, name, "content"), value=value, count=count)

    if strata == rf.Strata.train:
        parts = []
        for start in range(0, max(len(queries), 1), GROUP):
            group = slice(start, start + GROUP)
            answers, held = truths[group], columns[group] >= 0
            slots, weights = scorer.candidates(answers[~held], module.schema.requests[address])
            logits = pointed[group].without_held(slots, scorer.logits(queries[group], slots) + weights.log())
            places = torch.where(held, len(slots) + columns[group], torch.searchsorted(slots, answers))
            parts.append(
                functional.cross_entropy(torch.cat([logits, pointed.logits[group]], 1), places, reduction="none")
            )
        losses = torch.cat(parts)
    else:
        k = module.schema.requests[address].topk
        normalizer, best = _survey(scorer, queries, pointed, k)
        losses = normalizer - scorer.answers(queries, pointed, torch.arange(len(truths), device=truths.device), truths)
        hits = best.named & (best.slots == truths[:, None])
        for name, values in {
            "accuracy": hits[:, :1].sum(1),
            **ranking_metrics(hits, torch.ones_like(truths), k),
        }.items():
            mean, count = batch.weighted_mean(values.double(), at=known)
            track(name, mean, count)
            track(f"all_{name}", mean * coverage, total)
        track("coverage", coverage, total)
    log_loss, count = batch.weighted_mean(losses, at=known)
    track("log_loss", log_loss, count)
    return log_loss * (count / total)


def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    entry = entry_type(module.embedder(address).vocabulary)
    return pa.struct([*entry, pa.field("topk", pa.list_(entry))])


def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    scorer, queries, pointed = _scoring(module, prediction)
    k = module.schema.requests[prediction.address].topk
    normalizer, best = _survey(scorer, queries, pointed, k)
    topk = entries(scorer.vocabulary, prediction, best.slots, (best.logits - normalizer[:, None]).exp(), best.named)
    offsets = topk.offsets.to_numpy()
    first = topk.values.take(pa.array(offsets[:-1], mask=offsets[:-1] == offsets[1:]))
    return pa.StructArray.from_arrays([*first.flatten(), topk], fields=list(datatype))


def exported(export: rf.ExportBase, decoded: rf.Decoded, positive: int | None = None) -> dict[str, Any]:
    """`write`, as a graph. With the slot of a `positive` label, also that label and its chance."""
    module, address, graph = export.module, export.address, decoded.pooled.graph
    logits = Logits.of(export, decoded, _scorer(module, address), _offset(module, address))
    asked = graph.ranking_length(address)
    _, places, named = logits.best((asked > 0).where(asked, export.request.topk))
    chances = logits.values.clamp(-1e30).softmax() * (logits.values > -math.inf).cast(np.float32)
    best = graph.op("GatherElements", chances, places, axis=1)
    first = named.column(0)
    members = {
        "value": rf.Slots(first.where(logits.slots(places).column(0), -1), logits.vocabulary),
        "probability": first.where(best.column(0), math.nan),
        "topk": logits.entries(places, best, named),
    }
    if positive is not None:
        every = graph.op("Expand", graph.arange(chances.size(1)), graph.shape(chances.size(0), 1))
        members["positive_value"] = rf.Slots(graph.full([first.size()], positive, np.int64), logits.vocabulary)
        members["positive_probability"] = logits.slots(every).eq(positive).where(chances, 0).sum()
    return members


def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    """The first choice beside the truth, and its probability beside whether it was right."""
    predicted, actual = spelled(output.field("value")), spelled(truth)
    probability = output.field("probability").cast(pa.float64()).fill_null(0.0)
    return {
        "calibration": pa.table({"predicted": probability, "actual": pc.equal(predicted, actual)}),
        "confusion": pa.table({"predicted": predicted, "actual": actual}),
    }


def spelled(labels: pa.Array) -> pa.Array:
    """Labels as text. A whole float is the integer that the vocabulary holds."""
    coded = (labels.cast(pa.int64()) if pa.types.is_floating(labels.type) else labels).dictionary_encode()
    names = pa.array([str(label) for label in coded.dictionary.to_pylist()], pa.string())
    return names.take(coded.indices).fill_null("")
