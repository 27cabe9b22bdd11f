"""Writes `metadata.json` at version 7, and reads it as mlfc or any version of TVM wrote it."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlfc.errors import ArchiveError
from mlfc.mlf.device import DEVICE_TYPES
from mlfc.mlf.graph import graph_member, read_graph
from mlfc.mlf.module import Blob, Module, TensorInfo
from mlfc.mlf.names import is_pool_name, module_name
from mlfc.mlf.records import decode, encode

VERSION = 7
OLDEST_VERSION = 5
FORMAT_VERSION = 1
"""Of the `mlfc` key and the members that it describes. It rises when older readers would err."""
GPU_FORMAT_VERSION = 2
"""The same for a GPU module. A reader of format 1 would miss every failed check but the first."""
STATE_FORMAT_VERSION = 3
"""The same for a module with state, for which older readers would set no memory aside."""
POOLS_FORMAT_VERSION = 4
"""The same for a module with pools, to which older readers would pass only one."""

_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class TensorSize:
    """An input or output as TVM describes it, which is without a shape."""

    dtype: str
    size: int


@dataclass(frozen=True)
class Summary:
    """What any producer's metadata says about a module. Sizes are summed over devices."""

    name: str
    version: int
    style: str
    executors: tuple[str, ...]
    targets: tuple[str, ...]
    export_datetime: str
    workspace_bytes: int
    constants_bytes: int
    io_bytes: int
    inputs: Mapping[str, TensorSize]
    """Empty, as is `outputs`, in archives from before TVM 0.11."""
    outputs: Mapping[str, TensorSize]
    operator_workspaces: Mapping[str, int]
    state_bytes: int = 0


def write_metadata(modules: Sequence[Module], timestamp: int) -> bytes:
    """The file's content, for modules exported at `timestamp` seconds after the epoch."""
    exported = time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(timestamp))
    entries = {module.name: _entry(module, exported) for module in modules}
    document: dict[str, Any] = {"modules": entries}
    if bare := [module.name for module in modules if module.executor == "none"]:
        if len(modules) > 1:
            raise ArchiveError(
                f"the module {bare[0]!r} has no executor, and the format holds such a module only "
                "alone; export it by itself"
            )
        document = entries[bare[0]]
    return json.dumps({"version": VERSION, **document}, indent=2, sort_keys=True).encode()


def _entry(module: Module, exported: str) -> dict[str, Any]:
    bare = module.executor == "none"
    members = {path: memoryview(data).nbytes for path, data in module.files.items()}
    version = _format(module.device, module.states, module.pools)
    entry = {
        "model_name": module.name,
        "export_datetime": exported,
        "style": "operator" if bare else "full-model",
        "executors": [] if bare else [module.executor],
        "target": [module.target, *module.fallbacks],
        "memory": _operator_memory(module) if bare else _model_memory(module),
        "mlfc": {"format_version": version, "members": members, **encode(module)},
    }
    return dict(encode(entry))


def _format(device: object, states: object, pools: object) -> int:
    if pools:
        return POOLS_FORMAT_VERSION
    if states:
        return STATE_FORMAT_VERSION
    return GPU_FORMAT_VERSION if device else FORMAT_VERSION


def _operator_memory(module: Module) -> dict[str, Any]:
    return {
        kernel.name: [
            {"input_binding": x.name, "shape": x.shape, "dtype": x.dtype, "size_bytes": x.nbytes}
            for x in kernel.arguments
        ]
        for kernel in module.kernels
    }


def _model_memory(module: Module) -> dict[str, Any]:
    device = DEVICE_TYPES[module.device.kind if module.device else "c"]
    main = {
        "device": device,
        "workspace_size_bytes": module.workspace_bytes,
        "constants_size_bytes": module.constants_bytes,
        "io_size_bytes": module.io_bytes,
        "inputs": _sizes(module.inputs),
        "outputs": _sizes(module.outputs),
    }
    if module.states:
        main["state_size_bytes"] = module.state_bytes
    operators = [
        {
            "function_name": kernel.name,
            "workspace": [{"device": device, "workspace_size_bytes": kernel.workspace_bytes}],
        }
        for kernel in module.kernels
    ]
    memory: dict[str, Any] = {"functions": {"main": [main], "operator_functions": operators}}
    if module.executor == "graph":
        memory["sids"] = _storages(module)
    return memory


def _sizes(tensors: Sequence[TensorInfo]) -> dict[str, TensorSize]:
    return {tensor.name: TensorSize(tensor.dtype.name, tensor.nbytes) for tensor in tensors}


def _storages(module: Module) -> list[dict[str, Any]]:
    """The buffers of a graph module, taken from its graph so that the two cannot disagree."""
    member = graph_member(module_name(module.name))
    if member not in module.files:
        raise ArchiveError(f"the graph module {module.name!r} lacks {member}; build it again")
    graph = read_graph(module.files[member])
    bindings = {x.storage: {"input_binding": x.tensor.name} for x in graph.arguments}
    return [
        {"storage_id": storage, "size_bytes": size, **bindings.get(storage, {})}
        for storage, size in graph.storage_sizes.items()
    ]


def read_modules(data: Blob) -> list[tuple[Module, Mapping[str, int]]]:
    """Each module that mlfc wrote, without its files, and the size of each of its members."""
    with _checking():
        _, entries = _entries(data)
        return [_module(name, entry) for name, entry in entries.items()]


def _module(name: str, entry: dict[str, Any]) -> tuple[Module, Mapping[str, int]]:
    if "mlfc" not in entry:
        raise ArchiveError(
            f"the module {name!r} was not written by mlfc, which runs only its own archives; "
            "compile its ONNX or TFLite model with mlfc"
        )
    own = entry["mlfc"]
    version = decode(int, own["format_version"], "mlfc.format_version")
    if version > (known := _format(own.get("device"), own.get("states"), own.get("pools"))):
        raise ArchiveError(
            f"a newer mlfc wrote it (format {version}; this one reads up to {known}); "
            "upgrade mlfc, or compile the model again"
        )
    module: Module = decode(Module, own, "mlfc")
    sizes = [module.workspace_bytes, module.constants_bytes, module.threads]
    sizes += [size for tensor in (*module.inputs, *module.outputs) for size in tensor.shape]
    sizes += [module.linkage.constants_offset] if module.linkage else []
    sizes += [pool.size for pool in module.pools]
    if min(sizes) < 0 or module.alignment < 1:
        raise ValueError("a size is out of range")
    named = all(is_pool_name(pool.name) for pool in module.pools)
    if not named or sum(pool.size for pool in module.blocks) != module.workspace_bytes:
        raise ValueError("its pools are not those of its workspace")
    end = 0
    for state in module.states:
        least = max(state.tensor.nbytes, len(bytes.fromhex(state.initial)), 1)
        if state.offset != end or state.size < least:
            raise ValueError("its states overlap")
        end += state.size
    return module, decode(Mapping[str, int], own["members"], "mlfc.members")


def summarize(data: Blob) -> list[Summary]:
    """What metadata of version 5, 6 or 7 says about each module, whoever wrote it."""
    with _checking():
        version, entries = _entries(data)
        return [_summary(name, version, entry) for name, entry in entries.items()]


def _summary(name: str, version: int, entry: dict[str, Any]) -> Summary:
    if entry["style"] == "operator":
        main, operators = [], dict.fromkeys(entry["memory"], 0)
    else:
        functions = entry["memory"]["functions"]
        main = functions["main"]
        operators = {
            function["function_name"]: sum(w["workspace_size_bytes"] for w in function["workspace"])
            for function in functions["operator_functions"]
        }
    targets = entry["target"]
    values = {
        "name": name,
        "version": version,
        "style": entry["style"],
        "executors": entry["executors"],
        "targets": list(targets.values()) if isinstance(targets, dict) else targets,
        "export_datetime": entry["export_datetime"],
        "operator_workspaces": operators,
    }
    for part in ("workspace", "constants", "io"):
        values[f"{part}_bytes"] = sum(device[f"{part}_size_bytes"] for device in main)
    values["state_bytes"] = sum(device.get("state_size_bytes", 0) for device in main)
    for part in ("inputs", "outputs"):
        values[part] = {k: v for device in main for k, v in device.get(part, {}).items()}
    summary: Summary = decode(Summary, values, name)
    return summary


def _entries(data: Blob) -> tuple[int, dict[str, Any]]:
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is {len(data)} bytes long")
    document = json.loads(bytes(data))
    version = decode(int, document["version"], "version")
    if not OLDEST_VERSION <= version <= VERSION:
        remedy = "upgrade mlfc" if version > VERSION else "compile the model again"
        raise ArchiveError(
            f"its format is version {version}, and mlfc reads versions {OLDEST_VERSION} to "
            f"{VERSION}; {remedy}"
        )
    entries = document["modules"] if "modules" in document else {document["model_name"]: document}
    if not entries:
        raise ValueError("it lists no module")
    return version, entries


@contextmanager
def _checking() -> Iterator[None]:
    """Reports a document of the wrong shape, which shows as one of these errors on indexing it."""
    try:
        yield
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise ArchiveError(
            f"its metadata.json does not describe a model library ({cause}); "
            "copy or build the archive again"
        ) from None
