"""An exported model's predictions for a Spark DataFrame."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

import relflow as rf
from relflow_data.predictions import Retain, absent_column, retained_columns
from relflow_tools.models.load import as_relflow_errors, is_exported, is_scorer, predicting_model, refuse_absent
from relflow_tools.spark.arrow_types import as_spark_types, spark_schema

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from relflow_scoring import Scorer


def predict(model: "Scorer | str | os.PathLike[str]", frame: "DataFrame", *, retain: Retain = ()) -> "DataFrame":
    """A DataFrame of `predict`'s columns. The model and the columns are checked at once, and rows when Spark runs.

    Args:
        model: A file that `relflow export` wrote, which only the driver reads, or a `relflow_scoring.Scorer`.
        frame: The records.
        retain: The columns to copy into the result. A mapping is from their names there to their names in `frame`.
    """
    scorer = _scorer(model)
    if not hasattr(frame, "mapInArrow"):
        raise rf.DataError(f"A {type(frame).__name__} is not a Spark DataFrame. Use relflow_tools.predict for it.")
    from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
    from pyspark.sql.types import StructField, StructType

    retained = retained_columns(retain, scorer.output_schema().names)
    for source in retained.values():
        if source not in frame.columns:
            raise absent_column(source, frame.columns)
    wanted = {*scorer.input_schema().names, *retained.values()}
    for name in wanted:
        if frame.columns.count(name) > 1:
            raise rf.DataError(f"The data has several columns called {name!r}. Rename or drop all but one.")
    read = frame.select(*("`" + name.replace("`", "``") + "`" for name in frame.columns if name in wanted))
    empty = to_arrow_schema(read.schema, timezone="UTC").empty_table()
    with as_relflow_errors():
        # The other names are there for an error to suggest.
        scorer.predict(pa.table({name: empty[name] if name in wanted else pa.nulls(0) for name in frame.columns}))
    kept = [StructField(name, frame.schema[source].dataType) for name, source in retained.items()]
    outputs = from_arrow_schema(spark_schema(scorer.output_schema()), prefer_timestamp_ntz=True)
    return read.mapInArrow(partial(scored, scorer, retained), StructType([*kept, *outputs.fields]))


def scored(
    scorer: "Scorer", retained: Mapping[str, str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """The predictions for one partition, within which an error counts rows."""
    first = 0
    for batch in batches:
        table = pa.table(batch)
        with as_relflow_errors():
            output = as_spark_types(scorer.predict(table, warn=False, first_row=first))
        columns = [*(table[source] for source in retained.values()), *output.columns]
        yield from pa.table(columns, [*retained, *output.column_names]).to_batches()
        first += len(table)


def _scorer(model: "Scorer | str | os.PathLike[str]") -> "Scorer":
    refuse_absent(model)
    is_path = isinstance(model, str | os.PathLike)
    found = predicting_model(model) if isinstance(model, str | os.PathLike) and is_exported(model) else model
    if not is_scorer(found):
        raise rf.ModelFileError(
            f"{model if is_path else 'This'} is not an exported model, which is what Spark's executors score with. "
            "Run relflow export MODEL --out model.onnx, and give that file."
        )
    return found
