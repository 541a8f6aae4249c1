"""The graph of a target of labels: what `scores` and `held_labels` compute, for all labels at once."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

import relflow as rf
from relflow_types_builtin.labels.held_labels import HELD_LOGIT_BIAS
from relflow_types_builtin.labels.scores import Scorer


@dataclass(frozen=True)
class Logits:
    """`(items, labels)`: the vocabulary's labels, and then those that the record holds, which take their place."""

    values: rf.Symbol
    vocabulary: rf.Vocabulary
    held: rf.Symbol | None = None  # (items, most) labels

    @classmethod
    def of(cls, export: rf.ExportBase, decoded: rf.Decoded, scorer: Scorer, offset: float = 0.0) -> Self:
        graph, size, pointer = decoded.pooled.graph, len(scorer.vocabulary), export.decoder.pointer
        queries = rf.through(export.decoder.head, decoded.pooled)
        if not size:
            return cls(graph.full([queries.size(), 1], -math.inf, np.float32), scorer.vocabulary)
        every = torch.arange(size, device=export.decoder.head.weight.device)
        values = queries @ scorer.keys(every).T + scorer.priors(every)
        if pointer is None:
            return cls(decoded.blended(values), scorer.vocabulary)
        features = torch.nn.functional.pad(pointer.features(every.cpu()), (0, 0, 0, 1))
        held, labels, scores = decoded.point(pointer.pointer, lambda pairs: graph.constant(features)[pairs.clamp(-1)])
        # Padding and unknown labels have no slot to give up, so they take a spare one at the end.
        spare, known = graph.full([queries.size(), 1], -math.inf, np.float32), held & (labels >= 0)
        values, places = graph.cat([values, spare]), known.where(labels, size)
        barred = graph.full([held.size(0), held.size(1)], -math.inf, np.float32)
        scores = barred if export.request.exclude_seen else held.where(scores + (HELD_LOGIT_BIAS + offset), barred)
        if decoded.blend is None:
            values = graph.op("ScatterElements", values, places, barred, axis=1)
            return cls(graph.cat([values, scores]), scorer.vocabulary, labels)
        # In a blend the known labels stay in their slots, and keep their joint chance.
        own = graph.op("ScatterElements", values, places, scores, axis=1).column(range(size))
        values = graph.op("LogSoftmax", decoded.blended(own)) + graph.op("ReduceLogSumExp", own, [1])
        return cls(graph.cat([values, spare, known.where(barred, scores)]), scorer.vocabulary, labels)

    def slots(self, places: rf.Symbol) -> rf.Symbol:
        """The labels at `(items, k)` places among the values."""
        if self.held is None:
            return places
        graph, first = places.graph, len(self.vocabulary)
        held = graph.cat([graph.full([places.size(), 1], -1, np.int64), self.held])
        known: rf.Symbol = places < first
        return known.where(places, graph.op("GatherElements", held, (places - first).clamp(0), axis=1))

    def best(self, k: Any) -> tuple[rf.Symbol, rf.Symbol, rf.Symbol]:
        """The `k` highest logits, their places, and where there is a label."""
        logits, places = self.values.topk(self.values.size(1).clamp(high=k))
        return logits, places, logits > -math.inf

    def entries(self, places: rf.Symbol, probabilities: rf.Symbol, kept: rf.Symbol) -> rf.Entries:
        return rf.Entries({"value": rf.Slots(self.slots(places), self.vocabulary), "probability": probabilities}, kept)
