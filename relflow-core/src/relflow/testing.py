"""The rules that every datatype keeps, as tests that its author inherits. They are in `relflow-conformance`."""

from relflow.errors import requiring

with requiring("relflow.testing"):
    from relflow_conformance import Conformance, Violation

__all__ = ["Conformance", "Violation"]
