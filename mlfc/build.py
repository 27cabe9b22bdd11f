"""The whole pipeline, from an ONNX model to a library."""

from collections.abc import Mapping, Sequence
from functools import partial

from numpy.typing import ArrayLike

from mlfc.codegen.backend import Dump
from mlfc.codegen.backends import backend_for
from mlfc.codegen.options import settle_options
from mlfc.codegen.package import package
from mlfc.codegen.program import Program, make_program
from mlfc.frontend import ModelSource, import_model
from mlfc.library import Library
from mlfc.relay_ir.graph import FusedGraph
from mlfc.relay_ir.passes import optimize
from mlfc.relay_ir.quantization import fuse_quantization
from mlfc.tir.passes import generic_passes
from mlfc.tir.schedule import Schedule
from mlfc.tir.stage import Kernel
from mlfc.tuning.default import default_schedule
from mlfc.tuning.sketch import Task


def build(
    model: ModelSource,
    *,
    target: str = "llvm",
    executor: str = "aot",
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | range] | None = None,
    name: str = "default",
    threads: int | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    interface: str = "c",
    workspace: str = "static",
    io_in_workspace: bool = False,
    rounding: str = "onnx",
    dump: Dump | None = None,
) -> Library:
    """Compile a model, given as a path, as bytes or as an `onnx.ModelProto`.

    docs/python.md describes the arguments.
    """
    options = settle_options(target, name, threads, executor, interface, workspace, io_in_workspace)
    backend = backend_for(options, dump)

    graph = fuse_quantization(import_model(model, shapes, dims, constants), rounding)

    def scheduler(kernel: Kernel) -> Schedule:
        return default_schedule(Task(kernel, options.target.machine, options.threads))

    def to_program(kernels: FusedGraph) -> Program:
        passes = [*generic_passes(), *backend.passes()]
        return make_program(
            kernels, scheduler, passes, options.prefix, dump and partial(dump, "tir")
        )

    program = to_program(optimize(graph, dump and partial(dump, "relay")))
    module = package(program, backend, options)
    if dump:
        dump(
            "relay", "as archived", lambda: bytes(module.files[f"src/{module.name}.relay"]).decode()
        )
    return Library(module)
