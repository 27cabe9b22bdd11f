"""The arguments and flags that several commands share, and what they mean to `mlfc.build`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mlfc.cli.files import read_arrays
from mlfc.cli.shapes import parse_dims, parse_shapes, parse_state
from mlfc.cli.sizes import parse_pools, parse_size
from mlfc.errors import OptionError

BOARD_HELP = "cortex-m0plus, cortex-m4, cortex-m7, cortex-m33, cortex-m55, rv32 or rv32v."

ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="An .onnx or .tflite file.", show_default=False)
]
ArchivePath = Annotated[Path, Argument(metavar="MODEL.tar", show_default=False)]
ChosenModule = Annotated[
    str | None, Option(metavar="NAME", help="The module to use, if there are several.")
]
"""`--module-name`, where it picks one of an archive's modules."""
Target = Annotated[
    list[str] | None,
    Option(
        metavar="T",
        help='"llvm" is this CPU; also "llvm -mcpu=haswell", "c" ... Repeat it for several CPUs.',
        show_default="llvm",
    ),
]
Board = Annotated[
    str | None, Option("--board", metavar="BOARD", help=f"Run under QEMU on {BOARD_HELP}")
]
Threads = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Threads to schedule for.", show_default="the cores here"),
]
IoInWorkspace = Annotated[
    bool, Option("--io-in-workspace", help="Keep inputs and outputs in the caller's pool too.")
]
MaxRam = Annotated[
    str | None, Option(metavar="SIZE", help="Fit workspace, state and ports in, say, 32K.")
]
Pools = Annotated[
    str | None,
    Option(
        "--workspace-pools",
        metavar="NAME:SIZE,...",
        help="Split the workspace, the best memory first, as in fast:16K,slow:32K.",
    ),
]
Records = Annotated[
    Path | None, Option(metavar="PATH", help="A file or folder that `mlfc tune` wrote.")
]
Rounding = Annotated[
    str | None,
    Option(
        metavar="onnx|tflite-micro", help="How quantised layers round.", show_default="the format's"
    ),
]
Precision = Annotated[
    str | None,
    Option(metavar="float16|bfloat16", help="Let tensor cores take float32 operands in this type."),
]
InputShapes = Annotated[
    list[str] | None,
    Option(
        "--input-shapes",
        metavar="SHAPES",
        help='Fix inputs, as in "x:[1,3,224,224] y:[2]". An axis may be a range, LOW:HIGH.',
    ),
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=N", help="Fix a named dimension, or give LOW:HIGH. Repeatable."),
]
Constants = Annotated[
    Path | None, Option(metavar="FILE.npz", help="Inputs to fix at compile time.")
]
Bounds = Annotated[
    list[str] | None,
    Option(metavar='"NAME:[1,9]"', help="Largest shapes of tensors whose size depends on data."),
]
State = Annotated[
    list[str] | None,
    Option(metavar="IN=OUT", help="Keep an output as the next run's input. Takes *. Repeatable."),
]


def model_options(
    target: list[str] | None,
    input_shapes: list[str] | None,
    dim: list[str] | None,
    constants: Path | None,
    bounds: list[str] | None,
    max_ram: str | None,
    pools: str | None,
    rounding: str | None,
    precision: str | None,
    state: list[str] | None,
) -> dict[str, Any]:
    """The arguments that decide which kernels a model has, so tuning must have the same."""
    targets = [_target_text(x) for x in target or ["llvm"]]
    return {
        "shapes": parse_shapes(input_shapes),
        "dims": parse_dims(dim),
        "bounds": parse_shapes(bounds, "--bounds"),
        "max_ram": parse_size(max_ram),
        "pools": parse_pools(pools),
        "target": targets if targets[1:] else targets[0],
        "constants": read_arrays(constants) if constants else None,
        "rounding": rounding,
        "precision": precision,
        "state": parse_state(state),
    }


def target_files(target: list[str] | None) -> list[Path | None]:
    """The JSON file, if any, that each `--target` names."""
    return [_target_file(x) for x in target or ()]


def _target_file(target: str) -> Path | None:
    return Path(target) if target.endswith(".json") and os.path.isfile(target) else None


def _target_text(target: str) -> str:
    """The target itself, or the content of the JSON file that it names."""
    if not (file := _target_file(target)):
        return target
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise OptionError(f"cannot read {target}: {error.strerror}; check its access") from error
