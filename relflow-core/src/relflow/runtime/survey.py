"""A look at the shape of a split before the first step, so that a fit that cannot work does not start."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from relflow.arrow.layouts import flags
from relflow.arrow.levels import Level
from relflow.errors import DataError, SchemaError, logger
from relflow.masking.selection import Selection, select
from relflow.runtime.rows import Rows
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow.tokens import Strata

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Survey:
    brought: Counter[str] = field(default_factory=Counter)
    kept: Counter[str] = field(default_factory=Counter)
    answered: set[str] = field(default_factory=set)  # targets with a value that a mask can select
    found: set[str] = field(default_factory=set)  # leaves with any value

    @classmethod
    def of(cls, rows: Rows, schema: Schema) -> Self:
        """Reads every list's size, but a leaf's values only until they have shown what is asked."""
        survey = cls()
        for number, root in enumerate(rows.batches(_ROWS_AT_ONCE)):
            for branch, level, selection in select(schema.root, root, Strata.validate, seed=0):
                survey.brought[branch.address] += int(level.sizes.clip(min=0).sum())
                survey.kept[branch.address] += len(level)
                for leaf in branch.leaves:
                    if number == 0 or leaf.address not in (survey.answered if leaf.reconstructed else survey.found):
                        survey._look(leaf, level, selection.masked(leaf, level, Strata.validate, seed=0))
        return survey

    def _look(self, leaf: RequestBase, level: Level, selection: Selection) -> None:
        valued = flags(leaf.extension.prepare(level.column(leaf.source_keys, leaf.address), leaf.address).is_valid())
        if valued.any():
            self.found.add(leaf.address)
        drawn = any(mask.reconstruct and mask.rate for mask in leaf.reaching_masks)
        if (valued & (~selection.removed if drawn else selection.reconstructed)).any():
            self.answered.add(leaf.address)


def check_splits(schema: Schema, train: Rows, validate: Rows | None) -> None:
    """Refuse splits that cannot teach or judge the model, and report what overflow drops."""
    if not schema.targets:
        raise SchemaError("The model has nothing to learn. Give a field mask=True, or a Mask with reconstruct=True.")
    if not len(train):
        raise DataError("The training data has no rows. Check the path or the filter that produced it.")
    survey = Survey.of(train, schema)
    for leaf in schema.targets:
        if leaf.address in survey.found - survey.answered:
            raise DataError(
                f"{leaf.address}: its masks select no value in the {len(train):,} training rows, so there is nothing "
                "to learn. Check their query and rate, or set active=False."
            )
        if leaf.address not in survey.answered:
            raise DataError(
                f"{leaf.address}: the target is null in all {len(train):,} training rows, so there is nothing to "
                "learn. Fill it in, or set active=False."
            )
    if validate is not None and not Survey.of(validate, schema).answered:
        raise DataError(
            f"{schema.targets[0].address}: no target has a value in the {len(validate):,} validation rows. "
            "Pass other data or a larger fraction as validate=, or None."
        )
    for leaf in schema.leaves:
        if leaf.address not in survey.found:
            logger.warning(f"{leaf.address} has no value in any training row. Check its source, {leaf.source_keys}.")
    for address, branch in schema.branches.items():
        if dropped := survey.brought[address] - survey.kept[address]:
            end = "last" if branch.overflow == "tail" else "first"
            logger.warning(
                f"{address}: {dropped / survey.brought[address]:.1%} of the items ({dropped:,} of "
                f"{survey.brought[address]:,}) are dropped. Only the {end} {branch.length:,} of a list are kept; "
                "raise length to keep more."
            )
