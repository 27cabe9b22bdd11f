"""Describes a program's inputs and outputs as an archive does."""

from collections.abc import Iterable

from mlfc.mlf import Quantization, SizeInfo, TensorInfo
from mlfc.relay_ir.graph import Port


def tensor_infos(ports: Iterable[Port]) -> tuple[TensorInfo, ...]:
    """The model's own tensors, without the port that carries their sizes."""
    return tuple(_tensor_info(port) for port in ports if not port.sizes)


def _tensor_info(port: Port) -> TensorInfo:
    quantization = Quantization(*port.quantization) if port.quantization else None
    dtype = port.encodes or port.buffer.dtype
    return TensorInfo(
        port.name,
        port.shape,
        dtype.numpy,
        quantization,
        port.dims,
        port.labels,
        string_keys=tuple(key for key in port.keys if isinstance(key, str)),
        integer_keys=tuple(key for key in port.keys if isinstance(key, int)),
    )


def size_infos(ports: Iterable[Port]) -> tuple[SizeInfo, ...]:
    """The varying sizes that the ports carry, in order, each with its name and its range."""
    return tuple(SizeInfo(*size) for port in ports for size in port.sizes)
