"""Describes archives, and compares their results with onnxruntime's."""
