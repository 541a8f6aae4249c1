"""A model as one ONNX file, which docs/onnx.md describes."""
