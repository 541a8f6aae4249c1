"""`report`: one page that says how far a model can be trusted."""

from relflow_tools.reporting.page import Report, report

__all__ = ["Report", "report"]
