"""A stand-in for onnxruntime's `InferenceSession`, which compiles for the inputs that it meets."""

from mlfc.session.interface import InferenceSession

__all__ = ["InferenceSession"]
