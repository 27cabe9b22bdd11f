"""Turns the float arithmetic between dequantise and quantise nodes into integer arithmetic."""

from mlfc.relay_ir.quantization.requantize import ROUNDINGS
from mlfc.relay_ir.quantization.rewrite import fuse_quantization

__all__ = ["ROUNDINGS", "fuse_quantization"]
