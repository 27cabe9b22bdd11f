"""Reads ONNX models into the graph IR. No other folder imports `onnx`."""
