"""The rules that every datatype keeps, as tests that its author inherits."""

import importlib.util

if _missing := [name for name in ("hypothesis", "pytest") if importlib.util.find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"relflow.testing needs {' and '.join(_missing)}. Install relflow-core[testing].", name=_missing[0]
    )

from relflow.testing.rules import Violation
from relflow.testing.suite import Conformance

__all__ = ["Conformance", "Violation"]
