"""Rewrites a float ONNX model as a quantised one. `mlfc.quantize` chooses how, and measures it."""
