"""Loads an archive or a library, and gives its module the executor that it needs."""

import os

from mlfc.errors import ArchiveError, OptionError
from mlfc.library import Library
from mlfc.mlf import Module, module_name, read_archive
from mlfc.mlf.description import is_shared_library, read_description
from mlfc.mlf.names import pool_taking_symbol
from mlfc.runtime.aot import AotExecutor, pointer_count
from mlfc.runtime.calls import pointer_function
from mlfc.runtime.code import load_code
from mlfc.runtime.gpu.calls import DeviceCalls
from mlfc.runtime.gpu.executor import StreamExecutor, gpu_executor
from mlfc.runtime.graph import GraphExecutor
from mlfc.runtime.model import Executor, Model
from mlfc.runtime.shared import load_library
from mlfc.target import thread_count


def executor_for(module: Module, threads: int, after_call: int | None = None) -> Executor:
    """What runs a module, by its device and its executor. Bare kernels are refused."""
    if module.device:
        return gpu_executor(module, module.device)
    match module.executor:
        case "aot":
            code = load_code(module, [symbol := pool_taking_symbol(module)], threads, after_call)
            main = pointer_function(code[symbol], pointer_count(module))
            return AotExecutor(module, main, code.prepare)
        case "graph":
            return GraphExecutor(module, threads, after_call)
    raise ArchiveError(
        f"the module {module.name!r} holds bare kernels, and nothing that runs them in order; "
        "compile it again with the executor 'aot' or 'graph'"
    )


def load(
    source: str | os.PathLike[str] | Library, *, threads: int | None = None, name: str | None = None
) -> Model:
    """Load an archive, a shared library or what `build` gave. `name` picks one of its modules."""
    if not isinstance(source, Library) and is_shared_library(source):
        _chosen([read_description(source)[0]], name)
        return load_library(source, threads)
    count, module = thread_count(threads), read_module(source, name)
    executor = executor_for(module, count)
    calls = DeviceCalls(module, executor) if isinstance(executor, StreamExecutor) else None
    return Model(module, executor, calls)


def read_module(source: str | os.PathLike[str] | Library, name: str | None) -> Module:
    """The module called `name` in an archive or a library, or its only one."""
    if is_shared_library(source):
        raise ArchiveError(f"{source} is a shared library, and this needs an archive; export one")
    return _chosen([source.module] if isinstance(source, Library) else read_archive(source), name)


def _chosen(modules: list[Module], name: str | None) -> Module:
    chosen = [module for module in modules if name is None or module.name == module_name(name)]
    if len(chosen) != 1:
        names = ", ".join(repr(module.name) for module in modules)
        raise OptionError(
            f"the archive has the modules {names}; pick one with name= (--module-name)"
        )
    return chosen[0]
