"""Opens the data of a fit, and divides it into the rows to train on and those to validate on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from relflow.errors import DataError, SchemaError, logger
from relflow.schema.nodes import source_path
from relflow_data.opener import split_file
from relflow_data.provenance import training_data_for, validation_data_for
from relflow_data.source import Data, Source
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.splits import by_roles
from relflow_runtime.splits.entities import groups_of
from relflow_runtime.splits.holdout import Holdout
from relflow_runtime.splits.streamed import Split, open_split
from relflow_runtime.training.classes import rows_of_lost_classes


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Open data. `validate` is other data, the way to hold out a part of `train`, or None."""

    feed: Feed  # It also reads the holdout's column.
    train: Source
    validate: Source | Holdout | None

    @classmethod
    def of(cls, model: Any, feed: Feed, train: Data, validate: Data | Holdout | float | None) -> Self:
        """The arguments are those of `Model.fit`."""
        _refuse_answers(validate, feed)
        if isinstance(validate, str) and validate == "auto":
            if file := split_file(train, "validate"):
                logger.info(f"Validating on {file}.")
            validate = file or Holdout().fraction
        if isinstance(validate, float | int) and not 0 < validate < 1:
            raise SchemaError(f"validate={validate!r} is not a fraction between 0 and 1. For no validation, pass None.")
        if isinstance(validate, Holdout):
            feed = replace(feed, also=frozenset(validate.columns))
        source = training_data_for(model, train, feed.columns, preprocessed=bool(feed.steps))
        if (roles := source.roles) is not None:
            by_roles.refuse_answers_as_inputs(feed.schema, roles)
        if not isinstance(validate, Holdout | float):
            other = None if validate is None else validation_data_for(source, validate)
            if other is not None and roles is not None:
                from relflow_data.overlap import refuse_overlap  # It imports DuckDB, which is slow.

                refuse_overlap(source, other, feed.columns)
            return cls(feed, source, other)
        if roles is None:
            return cls(feed, source, validate if isinstance(validate, Holdout) else Holdout(fraction=validate))
        # Preprocess steps may read any of the targets.
        read = [name for name in roles.targets if (feed.steps or name in feed.schema.columns) and name != feed.weight]
        targets = roles.derived_from or read
        holdout = validate if isinstance(validate, Holdout) else by_roles.holdout_for(source, roles, targets, validate)
        source, holdout = by_roles.purged(source, holdout, roles, targets)
        feed = replace(feed, also=frozenset(holdout.columns))
        return cls(feed, source.select(feed.columns), holdout)

    def split(self, model: Any, seed: int, buffer_mb: float) -> tuple[Split, Split | None]:
        feed, validate = self.feed, self.validate
        rows = open_split(self.train, feed.columns, buffer_mb)
        if not isinstance(validate, Holdout):
            return rows, None if validate is None else open_split(validate, feed.columns, buffer_mb)
        shown = {source_path(leaf)[:1] for leaf in feed.schema.leaves if not leaf.always_hidden}
        hidden = {source_path(leaf)[:1] for leaf in feed.schema.leaves} - shown
        answers = {str(name) for path in hidden for name in path}
        read = {name for name in rows.names if name in feed.columns and name != feed.weight}
        groups = partial(groups_of, self.train, rows, read, answers)
        lost = partial(rows_of_lost_classes, model.network, feed.knowing(model.network))
        return validate.split(rows, seed, groups, lost)


def _refuse_answers(validate: Any, feed: Feed) -> None:
    """As in scikit-learn's fit(X, y)."""
    listed = isinstance(validate, list | tuple) and len(validate) and not isinstance(validate[0], Mapping)
    column = isinstance(validate, pa.Array | pa.ChunkedArray | np.ndarray) or hasattr(validate, "to_frame")
    if listed or column:
        target = next((leaf.name for leaf in feed.schema.targets), "y")
        raise DataError(
            "The second argument of fit is the data to validate on, and this looks like the answers. They are a column "
            f"of the training data: add them as {target!r}, as in X.assign({target}=y), and call fit with that alone."
        )
