"""`export`: a model as an ONNX file, which is checked against it."""

from relflow_tools.export.checked_file import export

__all__ = ["export"]
