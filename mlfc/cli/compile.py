"""`mlfc compile`: from a model to an archive."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import mlfc
from mlfc.cli import flags, tvmc
from mlfc.cli.dumps import Dumps
from mlfc.cli.files import check_destinations, model_files
from mlfc.cli.ops import OpsFiles, load_ops
from mlfc.cli.state_hint import state_hint
from mlfc.cli.terminal import plain, working
from mlfc.target.instruction_sets import instruction_set
from mlfc.tuning.tasks.database import record_files


def compile_model(
    context: typer.Context,
    model: flags.ModelPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL.tar", help="The archive to write.")
    ] = Path("module.tar"),
    target: flags.Target = "llvm",
    executor: Annotated[
        str,
        Option(metavar="aot|graph|none", help="Call the kernels from code, or from a JSON graph."),
    ] = "aot",
    input_shapes: flags.InputShapes = None,
    dim: flags.Dims = None,
    constants: flags.Constants = None,
    bounds: flags.Bounds = None,
    state: flags.State = None,
    module_name: Annotated[
        str, Option(metavar="NAME", help="The module's name in the archive and in C symbols.")
    ] = "default",
    threads: flags.Threads = None,
    interface: Annotated[
        str | None,
        Option(metavar="c|packed", help="How C code calls the run function.", show_default="c"),
    ] = None,
    workspace: Annotated[
        str | None,
        Option(
            metavar="static|caller|allocated",
            help="Who owns the memory for intermediate results.",
            show_default="static, or with pools caller",
        ),
    ] = None,
    io_in_workspace: flags.IoInWorkspace = False,
    output_names: Annotated[
        str,
        Option(metavar="model|tvm", help="In C, tvm calls them output, or output0, output1 ..."),
    ] = "model",
    link_params: Annotated[
        bool, Option("--link-params", help="Keep a graph's weights in its code, not in a file.")
    ] = False,
    max_ram: flags.MaxRam = None,
    pools: flags.Pools = None,
    tuning_records: flags.Records = None,
    rounding: flags.Rounding = None,
    precision: flags.Precision = None,
    ops: OpsFiles = None,
    dump_code: Annotated[
        list[str] | None,
        Option(metavar="KINDS", help="Write any of relay,tir,ll,asm,c to MODEL.tar.KIND."),
    ] = None,
) -> None:
    """Compile an ONNX or TFLite model to an archive.

    The flags of `tvmc compile` are accepted too.

    \b
    mlfc compile model.onnx -o model.tar --input-shapes x:1x3x224x224
    mlfc compile model.tflite -o model.tar --target "c -mcpu=cortex-m4"
    """
    dumps = Dumps(dump_code or (), output)
    options = flags.model_options(
        target, input_shapes, dim, constants, bounds, max_ram, pools, rounding, precision, state
    )
    settings = tvmc.Settings(
        options["target"],
        executor,
        interface,
        workspace,
        io_in_workspace,
        link_params,
        options["pools"],
    )
    options |= tvmc.translate(context.obj, settings)
    records = record_files(tuning_records) if tuning_records else []
    # Finding external data takes a parse. `export` spares it too, but dumps are written sooner.
    files = model_files(model) if dumps.paths else [model]
    sources = *files, *records, constants, flags.target_file(target), *load_ops(ops)
    check_destinations([output, *dumps.paths.values()], *sources)

    start = time.perf_counter()
    with working("compiling"):
        library = mlfc.build(
            model,
            output_names=output_names,
            name=module_name,
            threads=threads,
            records=tuning_records,
            dump=dumps if dumps.paths else None,
            **options,
        )
    library.export(output)
    dumps.note_absent()
    module = library.module
    print(
        f"{output}: {module.constants_bytes:,} bytes of constants, "
        f"{module.workspace_bytes:,} of workspace; compiled in {time.perf_counter() - start:.1f} s"
    )
    print(f"kernels: {instruction_set(module.target)}")
    for pool in module.pools:
        print(f"pool {pool.name}: {pool.size:,} bytes")
    if module.states:
        print(f"state: {module.state_bytes:,} bytes")
    if not state and (hint := state_hint(module)):
        print(f"hint: {plain(hint)}")
