"""Reads models into the graph IR, with a folder for each file format."""

from mlfc.frontend.onnx.importer import import_model
from mlfc.frontend.onnx.reader import ModelSource, read_model

__all__ = ["ModelSource", "import_model", "read_model"]
