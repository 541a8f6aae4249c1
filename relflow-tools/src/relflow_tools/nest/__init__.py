"""Nested records from flat tables, each holding only what was known before its cutoff."""

from relflow_tools.nest.run import Summary, Written, nest
from relflow_tools.nest.workspace import Note

__all__ = ["Note", "Summary", "Written", "nest"]
