"""`explain`: which fields and items moved one row's prediction."""

from relflow_tools.explaining.effects import Effect, Explanation, explain

__all__ = ["Effect", "Explanation", "explain"]
