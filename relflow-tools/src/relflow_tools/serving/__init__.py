"""A model behind HTTP."""

from relflow_tools.serving.app import create_app
from relflow_tools.serving.limits import Limits
from relflow_tools.serving.server import serve

__all__ = ["Limits", "create_app", "serve"]
