"""The rules that every datatype keeps, as tests that its author inherits. Use them as `relflow.testing`."""

from relflow_conformance.rule import Violation
from relflow_conformance.suite import Conformance

__all__ = ["Conformance", "Violation"]
