"""Nested records from flat tables, each holding only what was known before its cutoff."""

from relflow_tools.nesting.workspace import Note
from relflow_tools.nesting.writing import Summary, Written, nest

__all__ = ["Note", "Summary", "Written", "nest"]
