"""The whole pipeline, from an ONNX model to a library."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from numpy.typing import ArrayLike

from mlfc.codegen.lowering import to_program
from mlfc.codegen.memory.fitting import fit_in_ram
from mlfc.codegen.options import settle_options
from mlfc.codegen.package import package
from mlfc.codegen.protocol import Dump
from mlfc.codegen.registry import backend_for
from mlfc.frontend import ModelSource, import_model, read_model
from mlfc.library import Library
from mlfc.relay_ir.quantization import fuse_quantization
from mlfc.tuning.tasks.database import Database
from mlfc.tuning.tasks.records import record_scheduler


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Compiling makes millions of small objects. Searching them for cycles can take 20%."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, 1_000_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@_collecting_rarely()
def build(
    model: ModelSource,
    *,
    target: str = "llvm",
    executor: str = "aot",
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | range] | None = None,
    name: str = "default",
    records: str | os.PathLike[str] | Database | None = None,
    threads: int | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    bounds: Mapping[str, Sequence[int]] | None = None,
    interface: str = "c",
    workspace: str = "static",
    io_in_workspace: bool = False,
    max_ram: int | None = None,
    rounding: str = "onnx",
    dump: Dump | None = None,
) -> Library:
    """Compile a model, given as a path, as bytes or as an `onnx.ModelProto`.

    docs/python.md describes the arguments.
    """
    options = settle_options(target, name, threads, executor, interface, workspace, io_in_workspace)
    backend = backend_for(options, dump)
    scheduler = record_scheduler(records, options.target, options.threads)
    scheduled = partial(to_program, scheduler=scheduler, options=options, dump=dump)
    show_graph = dump and partial(dump, "relay")
    file = read_model(model)
    sources = file.sources.union(scheduler.files)
    graph = fuse_quantization(import_model(file, shapes, dims, constants, bounds), rounding)
    del file  # It holds a copy of the weights.
    program = fit_in_ram(graph, scheduled, options, max_ram, show_graph)
    scheduler.report()
    module = package(program, backend, options)
    if show_graph:
        show_graph("as archived", bytes(module.files[f"src/{module.name}.relay"]).decode)
    return Library(module, sources)
