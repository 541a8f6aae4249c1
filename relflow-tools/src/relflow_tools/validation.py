"""Which rows `fit` validates on when the user has not said, and whether they are apart from the training rows."""

import logging
from collections.abc import Container
from typing import Any

import pyarrow.compute as pc

import relflow as rf
from relflow_tools.reading import connect
from relflow_tools.reading.engine import identifier
from relflow_tools.roles import Roles

logger = logging.getLogger("relflow")

#: Holding out the latest cutoff costs too much of the training data if it has more than this share of the rows.
_LARGEST_SHARE = 1 / 3
#: Rows may be equal by chance. Past this share above training's own rate of repeats, they are the same rows.
_MARGIN = 0.1


def holdout_for(train: Any, roles: Roles) -> rf.Holdout:
    """By time if there are cutoffs to spare, or else by entity, since an entity's records are much alike."""
    if roles.cutoff in train.schema.names:
        times = train.to_table([roles.cutoff])[0]
        if not times.null_count and 0 < pc.equal(
            times, pc.max(times)
        ).combine_chunks().true_count <= _LARGEST_SHARE * len(times):
            return rf.Holdout(time=roles.cutoff)
    for key in (key for key in roles.keys if key in train.schema.names):
        entities = train.to_table([key])[0]
        if not entities.null_count and 1 / _LARGEST_SHARE <= pc.count_distinct(entities).as_py() < len(entities):
            return rf.Holdout(by=key)
    return rf.Holdout()


def warn_of_overlap(train: Any, validate: Any, roles: Roles | None, read: Container[str] | None) -> None:
    """Both are datasets. Records are the same if their keys and cutoffs are, or else if all that is `read` is."""
    shared = [name for name in train.schema.names if name in validate.schema.names]
    identity = [*roles.keys, *filter(None, [roles.cutoff])] if roles and roles.keys else []
    known = bool(identity) and set(identity) <= set(shared)
    if not (names := identity if known else [name for name in shared if read is None or name in read]):
        return
    columns = {f"c{number}": pc.field(name) for number, name in enumerate(names)}
    hashed = f"hash({', '.join(map(identifier, columns))}) h"
    with connect() as connection:
        for name, dataset in {"train": train, "validate": validate}.items():
            connection.register(name, dataset.scanner(columns, batch_readahead=1, fragment_readahead=1).to_reader())
        connection.execute(f"CREATE TEMP TABLE seen AS SELECT {hashed}, count(*) n FROM train GROUP BY h")
        [(repeated,)] = connection.execute("SELECT sum(n * (n > 1)::INT) / sum(n) FROM seen").fetchall()
        [(met, rows)] = connection.execute(
            f"SELECT count(n), count(*) FROM (SELECT {hashed} FROM validate) LEFT JOIN seen USING (h)"
        ).fetchall()
    if met and met / rows > (0 if known else repeated + _MARGIN):
        logger.warning(
            f"{met:,} of the {rows:,} validation rows are also training rows, so validation will flatter the model "
            "and stop it too late. Make both files in one run, or leave out --validate."
        )
