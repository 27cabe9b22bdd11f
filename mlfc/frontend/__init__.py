"""Reads ONNX models into the graph IR. No other package imports `onnx`."""

from mlfc.frontend.importer import import_model
from mlfc.frontend.reader import ModelSource, read_model

__all__ = ["ModelSource", "import_model", "read_model"]
