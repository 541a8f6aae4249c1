"""Everything that a report measures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data import nested_paths
from relflow_data.dialect import Dialect
from relflow_data.provenance import weight_column, weights_in
from relflow_tools.evaluate.segments import Segments, scores_in
from relflow_tools.explain.samples import Progress, Rows, drawn, encoded
from relflow_tools.report import chances as cutting
from relflow_tools.report import survival
from relflow_tools.report.chances import Bin, Threshold, binned
from relflow_tools.report.guess import Shift, guessed, shift_of
from relflow_tools.report.importance import Importance, shuffles
from relflow_tools.rivals.contests import Contest, Outcome

#: Plots and thresholds count a weighted row as copies of it, with about this many copies in all at most.
_MAX_COPIES = 100_000


@dataclass(frozen=True)
class Segment:
    """One target, in the rows that have one value or range of a column. `outcome` is against the best rival there."""

    name: str
    metrics: dict[str, float]
    contest: Contest | None = None
    outcome: Outcome | None = None


@dataclass(frozen=True)
class Blend:
    """Each member's weight by its name, the greatest first, and the metrics of the `network` alone on the same rows."""

    weights: dict[str, float]
    network: dict[str, float]


@dataclass(frozen=True)
class Target:
    """`gain` is the share of the baseline's loss that the model removes, if there are answers to judge by.

    `baseline` is the constant guess. The rivals are in `contest`, and `outcome` is against the best of them.
    `uncontested` says why there is no contest although rivals were asked for. A time to an event has `curves` and
    `horizons`. `shift` is how far the answers have moved from training's, if that is far. `blend` is None if the
    network predicts alone.
    """

    address: str
    metrics: dict[str, float]
    baseline: dict[str, float]
    gain: float | None
    calibration: list[Bin]
    importance: list[Importance]
    contest: Contest | None = None
    outcome: Outcome | None = None
    uncontested: str | None = None
    thresholds: list[Threshold] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    curves: list[survival.Curve] = field(default_factory=list)
    horizons: list[survival.Horizon] = field(default_factory=list)
    shift: Shift | None = None
    blend: Blend | None = None


@dataclass(frozen=True)
class Coverage:
    """A field with a `shared` vocabulary can still match its `unknown` labels."""

    address: str
    count: int
    unknown: int
    shared: bool = False


@dataclass(frozen=True)
class Overflow:
    address: str
    length: int
    lists: int
    too_long: int
    total: int
    dropped: int
    longest: int


@dataclass(frozen=True)
class Epoch:
    train: float | None
    validate: float | None


@dataclass(frozen=True)
class Figures:
    """`rows` of the data's `all_rows` were judged, and fewer served for the importances.

    The guess was fitted on `baseline_rows` of the training rows. `sample_weight` is the column that weighted the judged
    rows. Calibration then counts `copies` answers for each one's worth of evidence.

    `untried_fields` have no importance. Of those, `screened_fields` moved the predictions less than the others did.
    The rivals were fitted on the columns `rival_inputs`, and `rival_notes` qualify the comparison with them.
    `overlap` is the one of those that says that some judged rows are training rows. With `refitted`, they are
    the validation rows that the model's trees were fitted again with. `history` is the network's.
    """

    all_rows: int
    rows: int
    baseline_rows: int
    importance_rows: int
    untried_fields: int
    targets: list[Target]
    history: list[Epoch]
    labels: list[Coverage]
    overflow: list[Overflow]
    screened_fields: int = 0
    by: str | None = None
    rival_inputs: tuple[str, ...] = ()
    rival_notes: tuple[str, ...] = ()
    sample_weight: str | None = None
    copies: float = 1.0
    overlap: str | None = None
    refitted: bool = False


@dataclass(frozen=True)
class Rivalry:
    """What `compete` needs besides the model and the rows."""

    train: Any
    baseline: Sequence[str]
    dialect: Dialect | None


Comparisons = Mapping[str, Mapping[str, pa.Table]]


def measure(
    model: rf.Model,
    source: Rows,
    rows: int | None,
    sample_weight: str | None,
    preprocess: Any,
    seed: int,
    progress: Progress | None,
    rivalry: Rivalry | None,
    by: str | None,
) -> tuple[Figures, Comparisons]:
    """The figures, and for each target the tables that its datatype's `compare` gives."""
    chosen = drawn(source.count, rows or source.count, seed)
    sample = source.take(chosen)
    segments = () if by is None else Segments.of(source.column(by, "--by").take(chosen), by, source.decimal)
    weight = trained_weight = weight_column(model, sample_weight)
    try:
        if weight is not None and (sample_weight is None or (rivalry and rivalry.train is not None)):
            # Judged rows without the column are taken to be the population itself.
            prepared = model.prepare(sample, rf.Strata.test, preprocess=preprocess, sample_weight=weight)
            weight = weight if weight in prepared.column_names else None
        scores = model.evaluate(sample, preprocess=preprocess, sample_weight=weight)
    except rf.DataError as error:
        if len(sample) == source.count:
            raise
        raise rf.DataError(f"Among {len(sample):,} rows drawn at random, and numbered anew: {error}") from error
    table, labels = _prepared(model, sample, preprocess, weight)
    answers = max(int(each["count"]) for each in scores.values())
    if not answers:
        raise rf.DataError(f"The data has no values of {', '.join(scores)} to judge by. Give rows with known answers.")
    stages, results = _Stages(progress), None
    if rivalry:
        from relflow_tools.rivals import compete  # Its learners are slow to import.

        options: dict[str, Any] = {"sample_weight": sample_weight, "preprocess": preprocess, "seed": seed}
        results = compete(model, sample, **vars(rivalry), **options, progress=stages.next())
    contests = _by_address(results.contests if results else ())
    parts = [
        (
            name,
            scores_in(model, name, sample.filter(inside), preprocess=preprocess, sample_weight=weight),
            _by_address(results.within(inside) if results else ()),
        )
        for name, inside in segments
    ]
    taught = results.training_sample if results else None
    constant, fitted_on = guessed(model, table, taught, answers, trained_weight, seed)
    records, (copies, per_answer) = nested_paths.as_records(table), _copies(table, weight, seed)
    comparisons = _comparisons(model, records, copies)
    blends = _blends(model, table, weight)
    shuffled = shuffles(model, table, seed, stages.next(), weight)
    targets = [
        Target(
            address,
            metrics,
            constant[address],
            _gain(metrics, constant[address]),
            binned(comparisons.get(address, {}).get("calibration")),
            shuffled.targets[address],
            *_judged(contests.get(address)),
            results.skipped.get(address) if results else None,
            cutting.table(comparisons.get(address, {}).get("ranking")),
            [Segment(name, found[address], *_judged(there.get(address))) for name, found, there in parts],
            survival.curves(comparisons.get(address, {}).get("waits")),
            survival.horizons(comparisons.get(address, {}).get("chances")),
            shift_of(constant[address], fitted_on or _answers_trained_on(model, address)),
            blends.get(address),
        )
        for address, metrics in scores.items()
    ]
    history = [Epoch(_training_loss(model.schema, each), each.get("validate_loss")) for each in model.history]
    overflow = [_overflow(records, branch) for branch in model.schema.branches.values() if _is_read_list(branch)]
    counts = source.count, len(sample), fitted_on, shuffled.rows, shuffled.untried
    inputs, notes, overlap = (results.inputs, results.notes, results.overlap) if results else ((), (), None)
    known = *counts, targets, history, labels, overflow, shuffled.screened, by, inputs, notes, weight, per_answer
    return Figures(*known, overlap, model.refitted_on(table, preprocess=False)), comparisons


def _blends(model: rf.Model, table: pa.Table, weight: str | None) -> dict[str, Blend]:
    if not (members := model.members):
        return {}
    alone = model.without_trees().evaluate(table, preprocess=False, sample_weight=weight, warn=False)
    return {
        address: Blend(dict(sorted(each["weights"].items(), key=lambda pair: -pair[1])), alone[address])
        for address, each in members.items()
    }


def _answers_trained_on(model: rf.Model, address: str) -> float:
    return max((epoch.get("train", {}).get(address, {}).get("count", 0) for epoch in model.history), default=0)


def _training_loss(schema: rf.Schema, epoch: Mapping[str, Any]) -> float | None:
    """In the unit of the validation loss. A datatype may train on another, and an older history has only that one."""
    loss: float | None = epoch.get("train_loss")
    for leaf in schema.targets:
        scores = epoch.get("train", {}).get(leaf.address, {})
        metric = leaf.extension.components["Decoder"].comparable_loss
        if loss is not None and metric is not None and "loss" in scores:
            loss = loss + leaf.weight * (scores[metric] - scores["loss"]) if metric in scores else None
    return loss


def _copies(table: pa.Table, weight: str | None, seed: int) -> tuple[nested_paths.Indices | None, float]:
    """Each row's number, as often as its weight says, and how many of those there are for each row's worth."""
    if weight is None:
        return None, 1.0
    weights = weights_in(table, weight)
    count = min(weights.sum() / weights[weights > 0].min(), max(len(table), _MAX_COPIES))
    # Rounding the running total gives each row its due, to within one copy.
    ends = np.floor(np.append(0, weights.cumsum()) * count / weights.sum() + np.random.default_rng(seed).random())
    worth = weights.sum() ** 2 / np.square(weights).sum()
    return np.repeat(np.arange(len(table)), np.diff(ends).astype(np.int64)), float(count / worth)


@dataclass
class _Stages:
    """Stages that each count from zero, told as one count that never falls."""

    progress: Progress | None
    done: int = 0

    def next(self) -> Progress:
        return partial(self._tell, self.done)

    def _tell(self, before: int, done: int, total: int | None) -> None:
        self.done = before + done
        if self.progress:
            self.progress(self.done, None if total is None else before + total)


def _by_address(contests: Sequence[Contest]) -> dict[str, Contest]:
    return {str(contest.address): contest for contest in contests if contest.standings}


def _judged(contest: Contest | None) -> tuple[Contest | None, Outcome | None]:
    return contest, contest.standings[0].outcome if contest else None


def _prepared(
    model: rf.Model, sample: pa.Table, preprocess: Any, weight: str | None
) -> tuple[pa.Table, list[Coverage]]:
    tables, values, unknown = [], Counter[str](), Counter[str]()
    labelled = [str(leaf.address) for leaf in model.schema.leaves]
    for table, batch in encoded(model, sample, rf.Strata.test, preprocess, weight):
        tables.append(table)
        # Building a field takes time, so those without labels are built only for the first batch.
        for part in batch.parts:
            fields = {address: part[address] for address in labelled}
            labelled = [address for address, each in fields.items() if each.unseen is not None]
            for address in labelled:
                values[address] += int((fields[address].state == rf.Tokens.valued).sum())
                unknown[address] += int(fields[address].unseen.sum())
    labels = [
        Coverage(address, count, unknown[address], model.schema.leaf(address).vocabulary_name is not None)
        for address, count in values.items()
        if count
    ]
    return pa.concat_tables(tables, promote_options="permissive"), labels


def _gain(metrics: Mapping[str, float], constant: Mapping[str, float]) -> float | None:
    if not np.isfinite([metrics.get("loss", np.nan), constant.get("loss", np.nan)]).all():
        return None
    return (constant["loss"] - metrics["loss"]) / max(abs(constant["loss"]), 1e-9)


def _comparisons(model: rf.Model, records: pa.Array, copies: nested_paths.Indices | None) -> Comparisons:
    leaves = [leaf for leaf in model.schema.targets if "compare" in leaf.extension.components]
    if not leaves:
        return {}
    predictions = nested_paths.as_records(model.predict(nested_paths.as_table(records), preprocess=False, warn=False))
    if copies is not None:
        records, predictions = records.take(copies), predictions.take(copies)
    found = {}
    for leaf in leaves:
        output, items = nested_paths.outputs_of(leaf, predictions, records)
        truth = nested_paths.values_at(items, leaf.source_keys)
        judged = pc.and_(pc.invert(truth.is_null(nan_is_null=True)), nested_paths.values_at(output, ("inferred",)))
        if pc.any(judged).as_py():
            found[str(leaf.address)] = leaf.extension.components["compare"](truth.filter(judged), output.filter(judged))
    return found


def _is_read_list(branch: rf.Branch) -> bool:
    return branch.length is not None and any(getattr(node, "active", False) for node in branch.walk())


def _overflow(records: pa.Array, branch: rf.Branch) -> Overflow:
    sizes, length = (
        nested_paths.unnest(nested_paths.values_at(records, nested_paths.path_to(branch)))[1],
        branch.length or 0,
    )
    excess = (sizes - length).clip(min=0)
    counts = len(sizes), (excess > 0).sum(), sizes.sum(), excess.sum(), sizes.max(initial=0)
    return Overflow(str(branch.address), length, *map(int, counts))
