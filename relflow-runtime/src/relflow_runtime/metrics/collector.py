"""Collects what `module.track` is given, and reduces it over batches and ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from relflow.datatype.metric import Metric
from relflow.errors import PluginError
from relflow.growth import ranks
from relflow.schema.tree import Schema
from relflow.tokens import Strata
from relflow_runtime.metrics.torchmetrics_internals import TorchMetric

#: Metrics by address, then by name.
Scores = dict[str, dict[str, float]]


@dataclass
class _Totals:
    """One stage's figures since they were last closed. Keys are an address and a name."""

    sums: dict[tuple[str, str], tuple[Any, float]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[tuple[str, str], list[Metric]] = field(default_factory=dict)
    unweighted: set[tuple[str, str]] = field(default_factory=set)  # the metrics that sample weights did not reach


class Tracker:
    """The running metrics of each stage."""

    def __init__(self) -> None:
        self._totals: defaultdict[Strata, _Totals] = defaultdict(_Totals)
        self._group: tuple[float, float] | None = None

    @contextmanager
    def weighing(self, weight: float, share: float) -> Iterator[None]:
        """Inside, what is tracked concerns the `share` of a batch's answers that have this sample weight."""
        self._group = weight, share
        try:
            yield
        finally:
            self._group = None

    def track(
        self, strata: Strata, address: str, name: str, value: Tensor | float | Metric | nn.Module, count: float | None
    ) -> None:
        """Record a mean over `count` things. Without a count, each batch counts once."""
        totals, key = self._totals[strata], (str(address), name)
        scale, share = self._group or (1.0, 1.0)
        count = scale * (share if count is None else float(count))
        if isinstance(value, Metric | nn.Module):
            metric = value if isinstance(value, Metric) else TorchMetric(value)
            if self._group is not None:
                totals.unweighted.add(key)
            known = totals.metrics.setdefault(key, [])
            if not any(value is _tracked(each) for each in reversed(known)):
                known.append(metric)
        elif isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"track() takes a scalar or a Metric, and {name!r} has the shape {tuple(value.shape)}.")
        elif count:
            total, weight = totals.sums.get(key, (0.0, 0.0))
            number = value.detach().double() if isinstance(value, Tensor) and not value.is_cpu else _number(value)
            totals.sums[key] = (total + number * count, weight + count)

    def objective(self, strata: Strata, address: str, loss: Tensor, count: float) -> None:
        """Record a datatype's loss, under a name that it cannot overwrite by tracking one of its own."""
        self.track(strata, address, "", loss, count)

    def count(self, strata: Strata, address: str, answers: int) -> None:
        counts = self._totals[strata].counts
        counts[str(address)] = counts.get(address, 0) + answers

    def set_aside(self, strata: Strata) -> None:
        """Take over the state of the stage's Metric objects, so that another stage can use them."""
        metrics = self._totals[strata].metrics
        copies = {key: [parts[0].merged(parts[1:])] for key, parts in metrics.items()}
        _reset(metrics.values())
        metrics.update(copies)

    def discard(self, strata: Strata) -> None:
        _reset(self._totals.pop(strata, _Totals()).metrics.values())

    def close(self, strata: Strata) -> Scores:
        """The stage's figures over all ranks, which then start again."""
        totals = self._gathered(strata)
        scores: Scores = {address: {} for address in totals.counts}
        for (address, name), (total, weight) in totals.sums.items():
            if name:
                scores.setdefault(address, {})[name] = total / weight
        for (address, name), parts in totals.metrics.items():
            prefix = "unweighted_" if (address, name) in totals.unweighted else ""
            computed = _computed(address, name, parts)
            scores.setdefault(address, {}).update({prefix + each: value for each, value in computed.items()})
        for address, count in totals.counts.items():
            if (address, "") in totals.sums:
                total, weight = totals.sums[address, ""]
                scores[address]["loss"] = total / weight
            scores[address]["count"] = count
        self.discard(strata)
        return scores

    def state(self) -> dict[str, Any]:
        """The running means of an unfinished epoch, for a checkpoint."""
        totals = self._gathered(Strata.train)
        return {"sums": totals.sums, "counts": totals.counts}

    def restore(self, state: dict[str, Any]) -> None:
        self._totals[Strata.train] = _Totals(**state)

    def _gathered(self, strata: Strata) -> _Totals:
        own = self._totals[strata]
        sums = {key: (float(total), weight) for key, (total, weight) in own.sums.items()}
        whole = _Totals()
        for part in ranks.gather(_Totals(sums, own.counts, own.metrics, own.unweighted)):
            whole.unweighted |= part.unweighted
            for key, (total, weight) in part.sums.items():
                before = whole.sums.get(key, (0.0, 0.0))
                whole.sums[key] = (before[0] + total, before[1] + weight)
            for address, count in part.counts.items():
                whole.counts[address] = whole.counts.get(address, 0) + count
            for key, metrics in part.metrics.items():
                whole.metrics.setdefault(key, []).extend(metrics)
        return whole


def _number(value: Tensor | float) -> float:
    return value.item() if isinstance(value, Tensor) else float(value)


def _reset(groups: Iterable[list[Metric]]) -> None:
    # A Trainer tests in inference mode, and a state that is made there cannot be updated anywhere else.
    with torch.inference_mode(False):
        for metric in itertools.chain(*groups):
            metric.reset()


def _tracked(metric: Metric) -> object:
    """The object that the datatype passed."""
    return metric.wrapped if isinstance(metric, TorchMetric) else metric


def _computed(address: str, name: str, parts: list[Metric]) -> dict[str, float]:
    try:
        result = parts[0].merged(parts[1:]).compute()
        named = result if isinstance(result, Mapping) else {name: result}
        return {each: float(value) for each, value in named.items()}
    except Exception as error:
        raise PluginError.at(
            address,
            f"the metric {name!r} ({type(_tracked(parts[0])).__name__}) failed with {type(error).__name__}: {error}. "
            "Its datatype must track a Metric that computes a scalar, or a dict of them.",
        ) from error


def total_loss(schema: Schema, scores: Scores) -> float | None:
    """The objective over a whole stage, or None if it selected no target."""
    parts = [
        leaf.weight * (scores[leaf.address].get("loss", 0.0) + scores[leaf.address]["state_loss"])
        for leaf in schema.targets
        if leaf.address in scores
    ]
    return sum(parts) if parts else None
