"""Live scoring: one entity's raw rows become its record, by the spec that a model remembers."""

from relflow_tools.live.builder import RecordBuilder
from relflow_tools.live.run import score

__all__ = ["RecordBuilder", "score"]
