"""What a data scientist would build instead of the model, and how the model does beside it."""

from relflow_tools.rivals.competing import compete
from relflow_tools.rivals.results import Results

__all__ = ["Results", "compete"]
