"""A look at the shape of a split before the first step, so that a fit that cannot work does not start."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from relflow.arrow.layouts import flags
from relflow.arrow.levels import Level
from relflow.errors import DataError, SchemaError, logger
from relflow.masking.selection import Selection, select
from relflow.schema.leaks import refuse_visible_targets
from relflow.schema.nodes import RequestBase
from relflow.tokens import Strata
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.splits.in_memory import Rows
from relflow_runtime.splits.streamed import Split, Stream

_ROWS_AT_ONCE = 2048


@dataclass
class Survey:
    brought: Counter[str] = field(default_factory=Counter)
    kept: Counter[str] = field(default_factory=Counter)
    answered: set[str] = field(default_factory=set)  # targets with a value that a mask can select
    found: set[str] = field(default_factory=set)  # leaves with any value
    read: int = 0
    rows: int = 0  # after preprocessing
    weight: float = 0.0

    @classmethod
    def of(cls, split: Split, feed: Feed, strata: Strata) -> Self:
        """Reads all rows that are at hand. Of a stream, or through steps, it reads until it has found every target."""
        survey, costly = cls(), bool(feed.steps) or isinstance(split, Stream)
        for rows in split.dealt(feed.schema.batch_size if feed.steps else _ROWS_AT_ONCE):
            try:
                survey._add(feed.prepared(rows, strata), feed)
            except DataError:
                # Once more, so that the error has the row's number in the user's data.
                survey._add(feed.prepared(rows, strata, trace=True), feed)
                raise
            survey.read += len(rows)
            if costly and survey.weight and len(survey.answered) == len(feed.schema.targets):
                break
        return survey

    def _add(self, rows: Rows, feed: Feed) -> None:
        """Reads every list's size, but a leaf's values only until they have shown what is asked."""
        weights = feed.weights(rows)
        for branch, level, selection in select(feed.schema.root, rows.level(), Strata.validate, seed=0):
            self.brought[branch.address] += int(level.sizes.clip(min=0).sum())
            self.kept[branch.address] += len(level)
            for leaf in branch.leaves:
                if not self.rows or leaf.address not in (self.answered if leaf.reconstructed else self.found):
                    self._look(leaf, level, selection.masked(leaf, level, Strata.validate, seed=0))
        self.rows += len(rows)
        self.weight += len(rows) if weights is None else float(weights.sum())

    def _look(self, leaf: RequestBase, level: Level, selection: Selection) -> None:
        valued = flags(leaf.extension.prepare(level.column(leaf.source_keys, leaf.address), leaf.address).is_valid())
        if valued.any():
            self.found.add(leaf.address)
        drawn = any(mask.reconstruct and mask.rate for mask in leaf.reaching_masks)
        if (valued & (~selection.removed if drawn else selection.reconstructed)).any():
            self.answered.add(leaf.address)


def check_splits(feed: Feed, train: Split, validate: Split | None) -> float:
    """Refuse splits that cannot teach or judge the model, report what overflow drops, and give the mean weight."""
    schema = feed.schema
    if not schema.targets:
        raise SchemaError("The model has nothing to learn. Give a field mask=True, or a Mask with reconstruct=True.")
    refuse_visible_targets(schema)
    if not len(train):
        raise DataError("The training data has no rows. Check the path or the filter that produced it.")
    survey = _usable(Survey.of(train, feed, Strata.train), "training", feed)
    whole = survey.read == len(train)
    for leaf in schema.targets:
        if leaf.address in survey.found - survey.answered:
            raise DataError.at(
                leaf.address,
                f"its masks select no value in the {len(train):,} training rows, so there is nothing "
                "to learn. Check their query and rate, or set active=False.",
            )
        if leaf.address not in survey.answered:
            raise DataError.at(
                leaf.address,
                f"the target is null in all {len(train):,} training rows, so there is nothing to "
                "learn. Fill it in, or set active=False.",
            )
    if validate is not None and not _usable(Survey.of(validate, feed, Strata.validate), "validation", feed).answered:
        raise DataError.at(
            schema.targets[0].address,
            f"no target has a value in the {len(validate):,} validation rows. Validate on other rows, or on more.",
            option="validate",
        )
    for leaf in schema.leaves:
        if whole and leaf.address not in survey.found:
            logger.warning(f"{leaf.address} has no value in any training row. Check its source, {leaf.source_keys}.")
    for address, branch in schema.branches.items():
        if dropped := survey.brought[address] - survey.kept[address]:
            end = "last" if branch.overflow == "tail" else "first"
            logger.warning(
                f"{address}: {dropped / survey.brought[address]:.1%} of the items ({dropped:,} of "
                f"{survey.brought[address]:,}) are dropped{'' if whole else f' in the first {survey.read:,} rows'}. "
                f"Only the {end} {branch.length:,} of a list are kept; raise length to keep more."
            )
    return survey.weight / survey.rows


def _usable(survey: Survey, name: str, feed: Feed) -> Survey:
    if not survey.rows:
        raise DataError(f"The preprocess steps leave none of the {survey.read:,} {name} rows. Check their filters.")
    if not survey.weight:
        raise DataError(f"Every {name} row has 0 in {feed.weight!r}. Give some a weight.", option="sample_weight")
    return survey
