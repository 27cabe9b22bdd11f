"""Runs a module that has the graph executor: reads its JSON, and calls a kernel for each node."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlfc.errors import ArchiveError
from mlfc.mlf import ALIGNMENT, Blob, Module, TensorInfo, read_params
from mlfc.mlf.graph import ExecutorGraph, graph_member, read_graph
from mlfc.mlf.params import params_member
from mlfc.runtime.code import Hook, load_code
from mlfc.runtime.memory import LoadedWeights, allocate
from mlfc.runtime.state import HostState

PackedFunction = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int32, *[c_void_p] * 3)
_TENSOR_CODE = 7


class DLTensor(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def _tensor(info: TensorInfo, data: int | None) -> DLTensor:
    code, rank = {"i": 0, "f": 2}.get(info.dtype.kind, 1), len(info.shape)
    shape = (c_int64 * rank)(*info.shape)
    return DLTensor(data, 1, 0, rank, code, info.dtype.itemsize * 8, 1, shape, None, 0)


def _hooked(function: Callable[..., int], hook: Callable[..., int], number: int, *args: Any) -> int:
    status = function(*args)
    hook(number)
    return status


class _Workspace(NamedTuple):
    """The memory of one run, with the tensors of each call laid out in it beforehand."""

    memory: NDArray[np.uint8]
    tensors: list[DLTensor]
    ports: list[list[DLTensor]]
    """A run points these at the caller's arrays."""
    calls: list[tuple[Callable[..., int], object, object, int]]


class GraphExecutor:
    """A module's kernels, loaded, with its state and a workspace for each run under way."""

    def __init__(self, module: Module, threads: int, after_call: int | None = None) -> None:
        self._graph = graph = read_graph(member(module, graph_member(module.name)))
        functions = dict.fromkeys(node.function for node in graph.nodes if node.function)
        self._code = load_code(module, list(functions), threads)
        self._hook = Hook(after_call) if after_call else None
        self._state = HostState(module)
        check_states(graph, module)
        offsets, _ = graph.workspace()
        states = {k: self._state.address + x for k, x in offsets.items() if x < module.state_bytes}
        self._shared = states | self._load_params(graph, module)
        self._ports = port_storages(graph, module)
        self._idle = [self._new_workspace()]

    def _new_workspace(self) -> _Workspace:
        offsets, size = self._graph.workspace()
        memory, entries = allocate(size), self._graph.entries
        places = {storage: memory.ctypes.data + at for storage, at in offsets.items()}
        places |= self._shared
        tensors = [_tensor(x.tensor, places.get(x.storage)) for x in entries]
        held: dict[int, list[DLTensor]] = {}
        for tensor, entry in zip(tensors, entries, strict=True):
            held.setdefault(entry.storage, []).append(tensor)

        calls: list[tuple[Callable[..., int], object, object, int]] = []
        first = 0
        for node in self._graph.nodes:
            numbers = (*node.inputs, *range(first, first := first + len(node.outputs)))
            if node.function:
                count = len(numbers)
                args = (c_void_p * count)(*(ctypes.addressof(tensors[n]) for n in numbers))
                codes = (c_int32 * count)(*[_TENSOR_CODE] * count)
                function: Callable[..., int] = PackedFunction(self._code[node.function])
                if self._hook:
                    function = partial(_hooked, function, self._hook, len(calls))
                calls.append((function, args, codes, count))
        return _Workspace(memory, tensors, [held[storage] for storage in self._ports], calls)

    def _load_params(self, graph: ExecutorGraph, module: Module) -> dict[int, int]:
        """The address of each storage that holds a parameter."""
        params = graph_params(graph, module)
        file = np.frombuffer(member(module, params_member(module.name)), np.uint8)
        self._weights = LoadedWeights(file, ALIGNMENT)
        places = {storage: x.ctypes.data - file.ctypes.data for storage, x in params.items()}
        if any(places.get(x.storage, 0) % x.tensor.dtype.itemsize for x in graph.arguments):
            # Another program wrote the file. The format does not align its tensors.
            places, size = graph.lay_out(params)
            aligned = allocate(size)
            for storage, data in params.items():
                aligned[places[storage] :][: data.size] = data
            self._weights = LoadedWeights(aligned, ALIGNMENT)
        return {storage: self._weights.address + at for storage, at in places.items()}

    def run(self, addresses: Sequence[int]) -> int:
        """Takes the addresses of the inputs and then of the outputs, and returns the status."""
        self._weights.check()
        self._code.prepare()
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            return self._run_in(workspace, addresses)
        finally:
            self._idle.append(workspace)

    def _run_in(self, workspace: _Workspace, addresses: Sequence[int]) -> int:
        for tensors, data in zip(workspace.ports, addresses, strict=True):
            for tensor in tensors:
                tensor.data = data
        for function, args, codes, count in workspace.calls:
            status = int(function(args, codes, count, None, None, None))
            if status < 0:
                message = self._code.last_error().decode(errors="replace")
                raise ArchiveError(f"the graph does not fit its code ({message}); build it again")
            if status:
                return status
        return 0

    def reset(self) -> None:
        self._state.reset()


def graph_params(graph: ExecutorGraph, module: Module) -> dict[int, NDArray[np.uint8]]:
    """The bytes of each storage that holds a parameter."""
    params, found = read_params(member(module, params_member(module.name))), {}
    # The first argument is never a parameter, not even in a model without inputs.
    for entry in graph.arguments[max(len(module.inputs), 1) :]:
        info, array = entry.tensor, params.get(entry.tensor.name)
        if array is None or (array.shape, array.dtype) != (info.shape, info.dtype):
            raise ArchiveError(
                f"the parameter file lacks {info.name!r} ({info.dtype}, shape {info.shape}), "
                "which the graph needs; copy or build the archive again"
            )
        found[entry.storage] = np.ravel(array).view(np.uint8)
    return found


def member(module: Module, name: str) -> Blob:
    """The contents of a file that the module must have. Raises `ArchiveError` if it lacks it."""
    if name not in module.files:
        raise ArchiveError(f"the module {module.name!r} lacks {name}; build it again")
    return module.files[name]


def check_states(graph: ExecutorGraph, module: Module) -> None:
    """Raise `ArchiveError` unless the graph's workspace starts with the states of the metadata."""
    offsets, size = graph.workspace()
    starts = [*offsets.values(), size + -size % ALIGNMENT][: len(module.states) + 1]
    if starts != [*(state.offset for state in module.states), module.state_bytes]:
        raise ArchiveError(
            f"the graph of {module.name!r} does not have the state that its metadata gives; copy "
            "or build the archive again"
        )


def port_storages(graph: ExecutorGraph, module: Module) -> list[int]:
    """The storage that holds each of the model's inputs, and then each of its outputs."""
    entries, sizes = graph.entries, graph.storage_sizes
    ports = (*graph.arguments[: len(module.inputs)], *(entries[head] for head in graph.heads))
    if [sizes[x.storage] for x in ports] != [x.nbytes for x in (*module.inputs, *module.outputs)]:
        raise ArchiveError(
            f"the graph of {module.name!r} does not have the inputs and outputs that its metadata "
            "states; copy or build the archive again"
        )
    return [entry.storage for entry in ports]
