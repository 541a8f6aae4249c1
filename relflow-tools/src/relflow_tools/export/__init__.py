"""`export`: a model as an ONNX file, which is checked against it."""

from relflow_tools.export.run import export

__all__ = ["export"]
