"""The whole pipeline, from a model to a library.

Each step imports the part of the compiler that it needs. That takes seconds, and a model that is in
the cache needs none of it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from mlfc.codegen.gpu.hiprtc import hiprtc_version
from mlfc.codegen.gpu.nvrtc import nvrtc_version
from mlfc.codegen.options import Options, settle_options
from mlfc.codegen.provenance import mlfc_version, recorded_options
from mlfc.frontend import AnyModel, Binding, import_model, read_model
from mlfc.frontend.common.binding import Shapes
from mlfc.frontend.common.model_entry import ModelEntry
from mlfc.library import Library
from mlfc.mlf import Module
from mlfc.mlf.module import Provenance
from mlfc.support.cache import Cache, open_cache
from mlfc.support.collecting import collecting_rarely
from mlfc.support.forking import fork_waits
from mlfc.tuning.tasks.database import Database, as_database, contents

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from mlfc.codegen.lowering import Scheduler
    from mlfc.codegen.protocol import Dump
    from mlfc.relay_ir.graph import FusedGraph
    from mlfc.tuning.tasks.records import RecordScheduler


@collecting_rarely()
def build(
    model: AnyModel,
    *,
    target: str | Sequence[str] = "llvm",
    executor: str = "aot",
    shapes: Shapes | None = None,
    dims: Mapping[str, int | range] | None = None,
    name: str = "default",
    records: str | os.PathLike[str] | Database | None = None,
    threads: int | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    bounds: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    interface: str = "c",
    workspace: str | None = None,
    pools: Mapping[str, int | None] | None = None,
    io_in_workspace: bool = False,
    max_ram: int | None = None,
    rounding: str | None = None,
    precision: str | None = None,
    output_names: str = "model",
    link_params: bool = False,
    dump: Dump | None = None,
) -> Library:
    """Compile a model, given as a path, as bytes or as an `onnx.ModelProto`.

    docs/python.md describes the arguments.
    """
    options = settle_options(
        target,
        name=name,
        threads=threads,
        executor=executor,
        interface=interface,
        workspace=workspace,
        pools=pools,
        io_in_workspace=io_in_workspace,
        max_ram=max_ram,
        rounding=rounding,
        precision=precision,
        output_names=output_names,
        link_params=link_params,
    )
    binding = Binding(shapes, dims, constants, bounds, state)
    database = None if records is None else as_database(records, create=False)
    cache = None if dump else open_cache()
    version = {"cuda": nvrtc_version, "rocm": hiprtc_version}.get(options.target.kind)
    outside = version and version()
    entry = ModelEntry(cache, model, options, binding, database and contents(database), outside)
    if hit := entry.get():
        module, sources = hit
    else:
        file = read_model(model)
        sources = file.sources
        with entry.recording(file.locations):
            graphs = [_tuned_kernels(file, binding, x, dump, database) for x in options.variants]
            given = recorded_options(options, binding._asdict(), database and database.records())
            origin = Provenance(
                mlfc_version(), *entry.digests(file.content), given, file.annotations
            )
            del file  # It holds a copy of the weights, and so do the kernels.
            schedulers = [_record_scheduler(database, x) for x in options.variants]
            module = replace(
                _to_module(graphs, schedulers, options, dump, cache), provenance=origin
            )
            del graphs
            for scheduler in schedulers:
                scheduler.report(x.target for x in options.variants)
        entry.put(module)
    return Library(module, sources.union(database.sources if database else ()))


def to_kernels(
    model: AnyModel, binding: Binding, options: Options, dump: Dump | None = None
) -> FusedGraph:
    """From a model to calls of kernels, which are what the tuner tunes."""
    with fork_waits():
        from mlfc.relay_ir.fusion.commits import order_commits
        from mlfc.relay_ir.fusion.fuse import fuse
        from mlfc.relay_ir.passes import optimize
        from mlfc.relay_ir.passes.legalize_types import legalize_types
        from mlfc.relay_ir.passes.merge_operands import merge_operands
        from mlfc.relay_ir.quantization import fuse_quantization
        from mlfc.relay_ir.verify import checkpoint

    after, machine = partial(checkpoint, dump and partial(dump, "relay")), options.target.machine
    file = read_model(model)
    rounding = options.rounding or file.rounding
    graph = import_model(
        file, binding, for_gpu=bool(machine.gpu), cores=options.cores, rounding=rounding
    )
    graph = after("import_model", graph)
    legal = legalize_types(graph, machine.narrow_floats, halves=machine.float_vectors)
    graph = after("legalize_types", legal)
    graph = after("fuse_quantization", fuse_quantization(graph, rounding))
    graph = optimize(graph, machine, options.goal, after, options.precision)
    if options.executor == "graph":
        graph = after("merge_operands", merge_operands(graph))
    kernels = fuse(graph, machine, options.goal)
    return after("fuse", order_commits(kernels, in_place=options.target.traits.overlap))


def _tuned_kernels(
    model: AnyModel,
    binding: Binding,
    options: Options,
    dump: Dump | None,
    database: Database | None,
) -> FusedGraph:
    with fork_waits():
        from mlfc.relay_ir.decisions import deciding
        from mlfc.tuning.tasks.decisions import recorded_decisions
    with deciding(recorded_decisions(database, options.target, options.threads)):
        return to_kernels(model, binding, options, dump)


def to_module(
    kernels: FusedGraph,
    scheduler: Scheduler,
    options: Options,
    dump: Dump | None = None,
    cache: Cache | None = None,
) -> Module:
    """From calls of kernels to the module that an archive holds."""
    return _to_module([kernels], [scheduler], options, dump, cache)


def _to_module(
    graphs: Sequence[FusedGraph],
    schedulers: Sequence[Scheduler],
    options: Options,
    dump: Dump | None,
    cache: Cache | None,
) -> Module:
    """The same, with a graph and a scheduler for each target."""
    with fork_waits():
        from mlfc.codegen.lowering import lower_kernels
        from mlfc.codegen.memory.fitting import arrange_memory
        from mlfc.codegen.package import package, with_all_compiled
        from mlfc.codegen.program import program_text
        from mlfc.codegen.registry import backend_for
        from mlfc.codegen.states import with_states
        from mlfc.codegen.variants import with_fallbacks

    programs = []
    for kernels, scheduler, variant in zip(graphs, schedulers, options.variants, strict=True):
        backend = backend_for(variant, dump)
        program = lower_kernels(kernels, scheduler, backend, variant, dump, cache)
        program = arrange_memory(with_states(program, variant), variant)
        programs.append(with_all_compiled(program, backend))
    program = with_fallbacks(programs[0], programs[1:])
    module = package(program, backend_for(options, dump), options)
    if dump:
        dump("relay", "after arrange_memory", partial(program_text, program))
        dump("relay", "as archived", bytes(module.files[f"src/{module.name}.relay"]).decode)
    return module


def _record_scheduler(database: Database | None, options: Options) -> RecordScheduler:
    with fork_waits():
        from mlfc.tuning.tasks.records import RecordScheduler
    return RecordScheduler(database, options.target, options.threads)
