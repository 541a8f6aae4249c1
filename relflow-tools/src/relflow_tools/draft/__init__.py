"""A spec for `nest`, drafted from a database and a question."""

from relflow_tools.draft.run import Draft, draft

__all__ = ["Draft", "draft"]
