"""Scoring and nesting on a Spark session that the caller has started."""

from relflow_tools.spark.records import nest
from relflow_tools.spark.scores import predict

__all__ = ["nest", "predict"]
