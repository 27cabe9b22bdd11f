"""`mlfc compile`: from an ONNX model to an archive."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import mlfc
from mlfc.cli import tvmc
from mlfc.cli.dumps import Dumps
from mlfc.cli.files import check_destination, read_arrays
from mlfc.cli.shapes import Bounds, Constants, Dims, InputShapes, parse_dims, parse_shapes
from mlfc.cli.sizes import parse_size
from mlfc.cli.terminal import working
from mlfc.errors import OptionError


def compile_model(
    context: typer.Context,
    model: Annotated[Path, Argument(metavar="MODEL.onnx", show_default=False)],
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL.tar", help="The archive to write.")
    ] = Path("module.tar"),
    target: Annotated[
        str, Option(metavar="T", help='"llvm" is this CPU; also "llvm -mcpu=haswell", "c" ...')
    ] = "llvm",
    executor: Annotated[
        str,
        Option(metavar="aot|graph|none", help="Call the kernels from code, or from a JSON graph."),
    ] = "aot",
    input_shapes: InputShapes = None,
    dim: Dims = None,
    constants: Constants = None,
    bounds: Bounds = None,
    module_name: Annotated[
        str, Option(metavar="NAME", help="The module's name in the archive and in C symbols.")
    ] = "default",
    threads: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Threads to schedule for.", show_default="the cores here"),
    ] = None,
    interface: Annotated[
        str, Option(metavar="c|packed", help="How C code calls the run function.")
    ] = "c",
    workspace: Annotated[
        str, Option(metavar="static|caller", help="Who owns the memory for intermediate results.")
    ] = "static",
    io_in_workspace: Annotated[
        bool, Option("--io-in-workspace", help="Keep inputs and outputs in the caller's pool too.")
    ] = False,
    max_ram: Annotated[
        str | None, Option(metavar="SIZE", help="Fit workspace, inputs and outputs in, say, 32K.")
    ] = None,
    tuning_records: Annotated[
        Path | None, Option(metavar="PATH", help="A file or folder that `mlfc tune` wrote.")
    ] = None,
    rounding: Annotated[
        str, Option(metavar="onnx|tflite-micro", help="How quantised models round.")
    ] = "onnx",
    dump_code: Annotated[
        list[str] | None,
        Option(metavar="KINDS", help="Write any of relay,tir,ll,asm,c to MODEL.tar.KIND."),
    ] = None,
) -> None:
    """Compile an ONNX model to an archive.

    The flags of `tvmc compile` are accepted too.

    \b
    mlfc compile model.onnx -o model.tar --input-shapes x:1x3x224x224
    mlfc compile model_int8.onnx -o model.tar --target "c -mcpu=cortex-m4"
    """
    shapes, dims, dumps = (
        parse_shapes(input_shapes),
        parse_dims(dim),
        Dumps(dump_code or (), output),
    )
    settings = tvmc.Settings(_target_text(target), interface, workspace, io_in_workspace)
    settings = tvmc.translate(context.obj, settings)
    check_destination(output, model, constants)

    start = time.perf_counter()
    with working("compiling"):
        library = mlfc.build(
            model,
            target=settings.target,
            executor=executor,
            shapes=shapes,
            dims=dims,
            name=module_name,
            threads=threads,
            constants=read_arrays(constants) if constants else None,
            bounds=parse_shapes(bounds, "--bounds"),
            interface=settings.interface,
            workspace=settings.workspace,
            io_in_workspace=settings.io_in_workspace,
            max_ram=parse_size(max_ram),
            records=tuning_records,
            rounding=rounding,
            dump=dumps if dumps.paths else None,
        )
    library.export(output)
    dumps.note_absent()
    module = library.module
    print(
        f"{output}: {module.constants_bytes:,} bytes of constants, "
        f"{module.workspace_bytes:,} of workspace; compiled in {time.perf_counter() - start:.1f} s"
    )


def _target_text(target: str) -> str:
    """The target itself, or the content of the JSON file that it names."""
    if not (target.endswith(".json") and os.path.isfile(target)):
        return target
    try:
        return Path(target).read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise OptionError(f"cannot read {target}: {error.strerror}; check its access") from error
