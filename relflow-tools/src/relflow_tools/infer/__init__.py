"""Proposes a schema for a table, and reads one back from YAML."""

from relflow_tools.infer.proposal import Proposal, infer
from relflow_tools.infer.schema_file import load_schema

__all__ = ["Proposal", "infer", "load_schema"]
