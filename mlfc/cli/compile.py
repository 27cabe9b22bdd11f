"""`mlfc compile`: from a model to an archive, a shared library or a wheel."""

import re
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
from mlfc.errors import OptionError
from mlfc.shipping.shared import header_path, is_library_name, loader_path
from mlfc.shipping.wheel import check_package
from mlfc.target.instruction_sets import instruction_set
from mlfc.tuning.tasks.database import record_files

_OUTPUTS = {None: "module.tar", "mlf": "module.tar", "so": "module.so", "wheel": "."}
"""Where each format goes unless -o says."""


def compile_model(
    context: typer.Context,
    model: flags.ModelPath,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="MODEL.tar",
            help="The archive or the shared library to write, or the folder for a wheel.",
            show_default="module.tar",
        ),
    ] = None,
    output_format: Annotated[
        str | None,
        Option(
            "--output-format",
            "-f",
            metavar="mlf|so|wheel",
            help="An archive, a shared library with its header, or a Python wheel.",
            show_default="by the suffix",
        ),
    ] = None,
    package: Annotated[
        str | None,
        Option(
            metavar="NAME", help="What a wheel is imported as.", show_default="the model's name"
        ),
    ] = None,
    package_version: Annotated[
        str | None, Option(metavar="VERSION", help="A wheel's version.", show_default="0.1.0")
    ] = None,
    target: flags.Target = None,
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
    """Compile an ONNX or TFLite model to an archive, a shared library or a wheel.

    The flags of `tvmc compile` are accepted too.

    \b
    mlfc compile model.onnx -o model.tar --input-shapes x:1x3x224x224
    mlfc compile model.tflite -o model.tar --target "c -mcpu=cortex-m4"
    mlfc compile model.onnx -o model.so --target "llvm -mcpu=x86-64-v3" --target llvm
    mlfc compile model.onnx -f wheel -o dist --package my_model
    """
    if output_format not in _OUTPUTS:
        raise OptionError(f"--output-format is {output_format!r}; choose mlf, so or wheel")
    output = output or Path(_OUTPUTS[output_format])
    is_library = output_format == "so" or (not output_format and is_library_name(output))
    wheel = None
    if output_format == "wheel":
        stem = re.sub(r"[^a-z0-9]+", "_", model.stem.lower()).strip("_")
        wheel = {"package": package or stem, "version": package_version or "0.1.0"}
        check_package(**wheel)
    elif package or package_version:
        raise OptionError("--package and --package-version describe a wheel; add -f wheel")
    dumps = Dumps(dump_code or (), Path(wheel["package"]) if wheel else output)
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
    sources = *files, *records, constants, *flags.target_files(target), *load_ops(ops)
    header = header_path(output) if is_library else None
    loader = loader_path(output) if is_library and "wasm32" in str(options["target"]) else None
    check_destinations([None if wheel else output, header, loader, *dumps.paths.values()], *sources)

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
    if wheel:
        output = library.export_wheel(output, **wheel)
    else:
        library.export(output, format=output_format)
    dumps.note_absent()
    module = library.module
    print(
        f"{output}: {module.constants_bytes:,} bytes of constants, "
        f"{module.workspace_bytes:,} of workspace; compiled in {time.perf_counter() - start:.1f} s"
    )
    if header:
        print(f"header: {header}")
    if loader:
        print(f"loader: {loader}")
    for each in (module.target, *module.fallbacks):
        print(f"kernels: {instruction_set(each)}")
    for pool in module.pools:
        print(f"pool {pool.name}: {pool.size:,} bytes")
    if module.states:
        print(f"state: {module.state_bytes:,} bytes")
    if not state and (hint := state_hint(module)):
        print(f"hint: {plain(hint)}")
