"""Takes what a caller gives a CUDA or ROCm model, on the host or the device, to its executor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlfc.errors import InputError
from mlfc.mlf import Module, TensorInfo
from mlfc.runtime.gpu.arrays import ArrayReader, DeviceArray, DeviceView, stream_handle
from mlfc.runtime.gpu.executor import StreamExecutor
from mlfc.runtime.inputs import check_names, checked_input
from mlfc.runtime.sizes import input_sizes, trimmed


class DeviceCalls:
    """`Model.run_tensors` and `Model.synchronize` for a CUDA or ROCm module."""

    def __init__(self, module: Module, executor: StreamExecutor) -> None:
        self._module, self._executor = module, executor
        self._inputs = [(x.name, x, ArrayReader(x, "input").read) for x in module.inputs]
        self._outputs = [(x.name, x, ArrayReader(x, "output").read) for x in module.outputs]
        self._input_names = {x.name for x in module.inputs}
        self._output_names = {x.name for x in module.outputs}
        self._varies = bool(module.input_sizes or module.output_sizes)

    def run(self, inputs: Any, given: Any, stream: object) -> dict[str, Any]:
        if type(inputs) is not dict or inputs.keys() != self._input_names:
            check_names(inputs, self._module.inputs)
        if given is None:
            given = {}
        elif not (isinstance(given, (dict, Mapping)) and given.keys() <= self._output_names):
            names = [x.name for x in self._module.outputs]
            raise InputError(f"outputs= takes a dict of device arrays, with keys among {names}")
        arrays: list[Any] = []
        results, on_host = {}, None
        for name, info, read in self._inputs:
            if (array := read(inputs[name])) is None:
                on_host = f"the input {name!r} is not one"
            arrays.append(array or checked_input(inputs[name], info))
        for name, info, read in self._outputs:
            if name in given:
                results[name] = given[name]
                arrays.append(read(given[name]))
            else:
                results[name] = np.empty(info.shape, info.dtype)
                arrays.append(results[name])
                on_host = f"outputs= lacks {name!r}"
        if stream is not None and on_host:
            raise InputError(
                f"a run with stream= takes only device arrays, and {on_host}; give one, or leave "
                "stream= out"
            )
        if self._varies:
            return self._run_with_sizes(arrays, results, stream)
        self._start(_places(arrays) if on_host else arrays, stream)
        return results

    def _start(self, places: list[Any], stream: object) -> None:
        if stream is not None:
            self._executor.enqueue(places, stream_handle(stream))
        elif status := self._executor.run(places):
            raise InputError(self._module.fault(status))

    def _run_with_sizes(
        self, arrays: list[Any], results: dict[str, Any], stream: object
    ) -> dict[str, Any]:
        module = self._module
        inputs, outputs = arrays[: len(module.inputs)], arrays[len(module.inputs) :]
        sizes = input_sizes(module, inputs)
        for info, array in zip(module.outputs, outputs, strict=True):
            if array.shape not in (info.shape, shape := _shape(info, sizes)):
                actual = f", or of this run's, {shape}" if shape else ""
                raise InputError(
                    f"the output {info.name!r} has shape {array.shape}; give an array of its "
                    f"largest shape, {info.shape}{actual}"
                )
        given = np.array([sizes[size.name] for size in module.input_sizes], np.int64)
        found = np.zeros(len(module.output_sizes), np.int64)
        ports = [*inputs, *[given][: given.size], *outputs, *[found][: found.size]]
        self._start(_places(ports), stream)
        if stream is None:
            sizes |= zip((size.name for size in module.output_sizes), found.tolist(), strict=True)
        for info, array in zip(module.outputs, outputs, strict=True):
            if not isinstance(array, DeviceArray):
                results[info.name] = trimmed(array, info, sizes)
            elif (shape := _shape(info, sizes)) and shape != array.shape:
                results[info.name] = DeviceView(results[info.name], shape)
        return results

    def synchronize(self) -> dict[str, int]:
        names = (size.name for size in self._module.output_sizes)
        return dict(zip(names, self._executor.synchronize(), strict=False))


def _places(arrays: list[Any]) -> list[Any]:
    return [x if type(x) is DeviceArray else x.ctypes.data for x in arrays]


def _shape(info: TensorInfo, sizes: Mapping[str, int]) -> tuple[int, ...] | None:
    """A tensor's actual shape, if it has sizes that vary and all of them are known."""
    if not info.dims or any(name and name not in sizes for name in info.dims):
        return None
    return tuple(sizes[name] if name else n for name, n in zip(info.dims, info.shape, strict=True))
