"""`export`: a model as an ONNX file, which is checked against it."""

from relflow_tools.exporting.checked_file import export

__all__ = ["export"]
