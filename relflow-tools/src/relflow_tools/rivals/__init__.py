"""What a data scientist would build instead of the model, and how the model does beside it."""

from relflow_tools.rivals.results import Results
from relflow_tools.rivals.run import compete

__all__ = ["Results", "compete"]
