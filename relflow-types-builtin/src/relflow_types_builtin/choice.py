"""The loss, the metrics and the output of a target that is one label of a vocabulary."""

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.scoring import GROUP, Best, Scorer, entries, entry_type, ranking_metrics


def _scorer(module: rf.ModelView, address: rf.Address) -> Scorer:
    return Scorer(module.embedder(address).vocabulary, module.decoder(address).keys, lambda counts: (counts + 1).log())


def _survey(scorer: Scorer, queries: Tensor, k: int) -> tuple[Tensor, Best]:
    """The exact log of each query's normaliser over all labels, and its best `k`."""
    best, normalizer = Best(queries, k), queries.new_full((len(queries),), -torch.inf, dtype=torch.float32)
    for slots, logits in scorer.blocks(queries):
        best.update(slots, logits)
        normalizer = torch.logaddexp(normalizer, logits.logsumexp(1))
    return normalizer, best


def loss(module: rf.ModelView, prediction: rf.Prediction, batch: rf.TensorFieldBase, strata: rf.Strata) -> Tensor:
    """Cross-entropy. A target that the vocabulary lacks adds nothing to it, and lowers `coverage`."""
    address, answered = prediction.address, batch.answered
    scorer, truths = _scorer(module, address), batch.targets["content"][answered]
    known = truths >= 0
    queries, truths = prediction.payload["query"][answered][known], truths[known]
    coverage, total = batch.weighted_mean(known)

    def track(name: str, value: Tensor, count: float) -> None:
        module.track((address, strata, name, "content"), value=value, count=count)

    if strata == rf.Strata.train:
        parts = []
        for group, answers in zip(queries.split(GROUP), truths.split(GROUP), strict=True):
            slots, weights = scorer.candidates(answers, module.schema.requests[address])
            logits = scorer.logits(group, slots) + weights.log()
            parts.append(functional.cross_entropy(logits, torch.searchsorted(slots, answers), reduction="none"))
        losses = torch.cat(parts)
    else:
        k = module.schema.requests[address].topk
        normalizer, best = _survey(scorer, queries, k)
        losses = normalizer - scorer.paired(queries, truths)
        hits = best.slots == truths[:, None]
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
    scorer, queries = _scorer(module, prediction.address), prediction.payload["query"].flatten(0, -2)
    normalizer, best = _survey(scorer, queries, module.schema.requests[prediction.address].topk)
    probabilities = (best.logits - normalizer[:, None]).exp()
    topk = entries(scorer.vocabulary, best.slots, probabilities, torch.full((len(queries),), best.slots.shape[1]))
    first = (
        topk.values.take(topk.offsets[:-1]) if len(scorer.vocabulary) else pa.nulls(len(queries), topk.type.value_type)
    )
    return pa.StructArray.from_arrays([*first.flatten(), topk], fields=list(datatype))


def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    """The first choice beside the truth, and its probability beside whether it was right."""
    predicted, actual = _spelled(output.field("value")), _spelled(truth)
    probability = output.field("probability").cast(pa.float64()).fill_null(0.0)
    return {
        "calibration": pa.table({"predicted": probability, "actual": pc.equal(predicted, actual)}),
        "confusion": pa.table({"predicted": predicted, "actual": actual}),
    }


def _spelled(labels: pa.Array) -> pa.Array:
    """Labels as text. A whole float is the integer that the vocabulary holds."""
    coded = (labels.cast(pa.int64()) if pa.types.is_floating(labels.type) else labels).dictionary_encode()
    names = pa.array([str(label) for label in coded.dictionary.to_pylist()], pa.string())
    return names.take(coded.indices).fill_null("")
