"""`Model.prepare`: the rows as a model's preprocess steps leave them."""

import pyarrow as pa

from relflow.errors import DataError
from relflow.runtime.batching.pipeline import Feed
from relflow.runtime.data import sources
from relflow.runtime.data.rows import Rows
from relflow.tokens import Strata


def prepare(data: sources.Data, feed: Feed, strata: Strata) -> pa.Table:
    """The columns that the schema reads, and any weights. The steps run a batch at a time, as in any other call."""
    size, wanted, tables = feed.schema.batch_size, {*feed.schema.columns, feed.weight}, []
    whole = Rows.read(data, feed.columns)
    for rows in whole.dealt(size) if feed.steps else [whole]:
        left = feed.prepared(rows, strata)
        # Selecting keeps the number of rows even if no column is left.
        table = pa.table({name: left.column(name) for name in left.names})
        tables.append(table.select([name for name in left.names if name in wanted]))
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"The batches that the preprocess steps return do not make one table ({error}). "
            "Give each column the same type in all."
        ) from error
