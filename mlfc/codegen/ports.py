"""Describes a program's inputs and outputs as an archive does."""

from collections.abc import Iterable
from dataclasses import replace

from mlfc.codegen.program import tensor_info
from mlfc.mlf import SizeInfo, TensorInfo
from mlfc.relay_ir.graph import Port


def tensor_infos(ports: Iterable[Port]) -> tuple[TensorInfo, ...]:
    """The model's own tensors, without the port that carries their sizes."""
    return tuple(replace(tensor_info(port), dims=port.dims) for port in ports if not port.sizes)


def size_infos(ports: Iterable[Port]) -> tuple[SizeInfo, ...]:
    return tuple(SizeInfo(*size) for port in ports for size in port.sizes)
