"""Sorts a run's inputs and outputs into those that are copied and those that are used in place."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlfc.mlf import Module
from mlfc.mlf.device import Plan
from mlfc.runtime.gpu.arrays import DeviceArray, check_apart
from mlfc.runtime.gpu.driver_api import LEGACY_STREAM

SIZE_BYTES = 8
"""Of each size that varies."""


class BlockPort(NamedTuple):
    """An input or an output, or the sizes of either, with its room in the block."""

    number: int
    offset: int
    room: int
    is_output: bool
    unit: int
    """Its bytes where all of `sizes` are 1."""
    sizes: tuple[tuple[int, int], ...]
    """For each axis that varies, the number of the port that has its size, and the index there."""

    def needed(self, places: Sequence[Any]) -> int:
        """Its bytes in a run with these places, of which those of the sizes are on the host."""
        size = self.unit
        for port, index in self.sizes:
            size *= ctypes.c_int64.from_address(places[port] + SIZE_BYTES * index).value
        return max(0, min(size, self.room))


def ports_of(module: Module, plan: Plan) -> list[BlockPort]:
    """The inputs and then the outputs, each followed by their sizes if any vary."""
    inputs, outputs = module.port_bytes
    where = {x.name: (len(inputs) - 1, n) for n, x in enumerate(module.input_sizes)}
    where |= {x.name: (len(plan.ports) - 1, n) for n, x in enumerate(module.output_sizes)}
    infos = dict([*enumerate(module.inputs), *enumerate(module.outputs, len(inputs))])
    ports = []
    for number, (offset, room) in enumerate(zip(plan.ports, inputs + outputs, strict=True)):
        info = infos.get(number)
        sizes = tuple(where[name] for name in info.dims if name) if info else ()
        unit = info.unit_bytes if info else room
        ports.append(BlockPort(number, offset, room, number >= len(inputs), unit, sizes))
    return ports


class Route(NamedTuple):
    """How data goes in and out, in every run with one set of device arrays."""

    arrays: list[DeviceArray]
    moved: dict[int, int]
    """The device addresses that kernels get in place of some offsets."""
    writes: list[BlockPort]
    reads: list[BlockPort]
    """The sizes come first, since they tell how much there is of the others."""
    copies: list[tuple[int, int, int]]
    """Into arrays that are smaller than their room, all of which kernels may write."""
    streams: tuple[int, ...]
    """Those of the arrays. One that names none is taken to be on the default stream."""
    named_streams: tuple[int, ...]


def route(ports: Sequence[BlockPort], arrays: Sequence[DeviceArray | None]) -> Route:
    """The route for a device array at each port, or None where it is in host memory."""
    on_host = [port for port, x in zip(ports, arrays, strict=True) if port.room and not x]
    given = [(port, x) for port, x in zip(ports, arrays, strict=True) if x and x.nbytes]
    used = [x for _, x in given]
    check_apart([x for port, x in given if port.is_output], used)
    copied = [(port, x) for port, x in given if port.is_output and x.nbytes < port.room]
    return Route(
        arrays=used,
        moved={port.offset: x.address for port, x in given if (port, x) not in copied},
        writes=[port for port in on_host if not port.is_output],
        reads=[port for port in reversed(on_host) if port.is_output],
        copies=[(port.offset, x.address, x.nbytes) for port, x in copied],
        streams=tuple(dict.fromkeys(x.stream or LEGACY_STREAM for x in used)),
        named_streams=tuple(dict.fromkeys(x.stream for x in used if x.stream)),
    )
