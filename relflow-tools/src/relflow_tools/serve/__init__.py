"""A model behind HTTP."""

from relflow_tools.serve.app import create_app
from relflow_tools.serve.limits import Limits
from relflow_tools.serve.server import serve

__all__ = ["Limits", "create_app", "serve"]
