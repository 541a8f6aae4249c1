"""Proposes a schema for a table, and reads one back from YAML."""

from relflow_tools.inferring.loading import load_schema
from relflow_tools.inferring.proposing import Proposal, infer

__all__ = ["Proposal", "infer", "load_schema"]
