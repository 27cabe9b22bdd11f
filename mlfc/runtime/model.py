"""A loaded model, which checks its inputs and runs."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlfc.errors import ArchiveError, InputError, OptionError
from mlfc.library import Library
from mlfc.mlf import Module, TensorInfo, module_name, read_archive
from mlfc.runtime.aot import AotExecutor
from mlfc.runtime.graph import GraphExecutor
from mlfc.target import thread_count


class Model:
    """What `mlfc.load` returns. `inputs` and `outputs` give each tensor's name, shape and dtype."""

    def __init__(self, module: Module, threads: int) -> None:
        self.inputs, self.outputs = module.inputs, module.outputs
        self._names = {info.name for info in module.inputs}
        self._faults = module.faults
        self._executor = _executor(module, threads)
        # There is one workspace, and the threads of one run already fill the cores.
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """The outputs by name, in new arrays. Calls from several threads take turns."""
        if not isinstance(inputs, Mapping) or inputs.keys() != self._names:
            raise self._wrong_names(inputs)
        arrays = [_checked(inputs[info.name], info) for info in self.inputs]
        results = {info.name: np.empty(info.shape, info.dtype) for info in self.outputs}
        addresses = [array.ctypes.data for array in (*arrays, *results.values())]
        with self._lock:
            status = self._executor.run(addresses)
        if status:
            raise InputError(self._faults.get(status, f"the model failed with status {status}"))
        return results

    def _wrong_names(self, inputs: object) -> InputError:
        expected = ", ".join(f"{x.name!r} ({x.dtype}, shape {x.shape})" for x in self.inputs)
        if not isinstance(inputs, Mapping):
            problem = f"run takes a dict of arrays by name, not a {type(inputs).__name__}"
        elif unknown := [name for name in inputs if name not in self._names]:
            problem = f"the model has no input {unknown[0]!r}"
        else:
            problem = f"the input {min(self._names - inputs.keys())!r} is missing"
        return InputError(f"{problem}; the model takes {expected or 'no inputs'}")


def _executor(module: Module, threads: int) -> AotExecutor | GraphExecutor:
    match module.executor:
        case "aot":
            return AotExecutor(module, threads)
        case "graph":
            return GraphExecutor(module, threads)
    raise ArchiveError(
        f"the module {module.name!r} holds bare kernels, and nothing that runs them in order; "
        "compile it again with the executor 'aot' or 'graph'"
    )


def _checked(value: ArrayLike, info: TensorInfo) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"the input {info.name!r} is not an array: {error}") from error
    if array.dtype != info.dtype and array.dtype != info.dtype.newbyteorder():
        raise InputError(
            f"the input {info.name!r} has dtype {array.dtype}, but the model takes {info.dtype}; "
            f"convert it with .astype({info.dtype.name!r})"
        )
    if array.shape != info.shape:
        raise InputError(
            f"the input {info.name!r} has shape {array.shape}, but the model was compiled for "
            f"{info.shape}; reshape it, or compile again with shapes= (--input-shapes)"
        )
    if array.flags.carray and array.dtype.isnative:
        return array
    return np.require(array, info.dtype, ["C", "A"])


def load(
    source: str | os.PathLike[str] | Library, *, threads: int | None = None, name: str | None = None
) -> Model:
    """Load an archive or a library. `name` picks one of an archive's several modules."""
    count = thread_count(threads)
    modules = [source.module] if isinstance(source, Library) else read_archive(source)
    chosen = [module for module in modules if name is None or module.name == module_name(name)]
    if len(chosen) != 1:
        names = ", ".join(repr(module.name) for module in modules)
        raise OptionError(
            f"the archive has the modules {names}; pick one with name= (--module-name)"
        )
    return Model(chosen[0], count)
