"""A compiler from ONNX models to Model Library Format archives."""
