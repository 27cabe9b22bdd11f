"""`mlfc verify`: builds a model, and checks its results against onnxruntime's."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mlfc
from mlfc.arrays import Arrays
from mlfc.cli.feeds import Fill, FillMode, Inputs, feeds_for
from mlfc.cli.files import read_arrays
from mlfc.cli.shapes import Bounds, Constants, Dims, InputShapes, parse_dims, parse_shapes
from mlfc.cli.sizes import parse_size
from mlfc.cli.terminal import print_table, working
from mlfc.errors import Error

_AS_COMPILE = "As for `mlfc compile`."


def verify_model(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", show_default=False)],
    inputs: Inputs = None,
    fill_mode: FillMode = Fill.random,
    tolerance: Annotated[
        float | None,
        Option(min=0, metavar="X", help="The difference allowed, over the largest magnitude."),
    ] = None,
    target: Annotated[str, Option(metavar="T", help=_AS_COMPILE)] = "llvm",
    executor: Annotated[str, Option(metavar="aot|graph", help=_AS_COMPILE)] = "aot",
    input_shapes: InputShapes = None,
    dim: Dims = None,
    constants: Constants = None,
    bounds: Bounds = None,
    threads: Annotated[int | None, Option(min=1, metavar="N", help=_AS_COMPILE)] = None,
    max_ram: Annotated[str | None, Option(metavar="SIZE", help=_AS_COMPILE)] = None,
    tuning_records: Annotated[Path | None, Option(metavar="PATH", help=_AS_COMPILE)] = None,
    rounding: Annotated[str, Option(metavar="onnx|tflite-micro", help=_AS_COMPILE)] = "onnx",
) -> None:
    """Compare a build with onnxruntime, and name the first node that differs.

    \b
    mlfc verify model.onnx --inputs in.npz --target c
    """
    # Imported here so that the other commands do not pay for onnx.
    from mlfc.frontend.reference import Model, reference_runner, self_contained
    from mlfc.verify import compare, first_difference

    given, fixed = (read_arrays(path) if path else {} for path in (inputs, constants))
    options: dict[str, Any] = {
        "target": target,
        "executor": executor,
        "shapes": parse_shapes(input_shapes),
        "dims": parse_dims(dim),
        "constants": fixed,
        "bounds": parse_shapes(bounds, "--bounds"),
        "threads": threads,
        "records": tuning_records,
        "rounding": rounding,
    }
    with working("verifying"):
        source = self_contained(model)
        built = mlfc.load(
            mlfc.build(source, max_ram=parse_size(max_ram), **options), threads=threads
        )
        feeds = feeds_for(built.inputs, given, fill_mode)
        actual = built.run(feeds)
        differences = compare(source, actual, reference_runner(source)(feeds | fixed), tolerance)
    rows = [
        (x.tensor, f"{x.error:.1e}", f"{x.tolerance:.1e}", "DIFFERS" if x.matters else "agrees")
        for x in differences
    ]
    print_table([("output", "difference", "tolerance", ""), *rows], [1, 2])
    if not any(x.matters for x in differences):
        return

    def run(probe: Model) -> Arrays:
        return mlfc.load(mlfc.build(probe, **options), threads=threads).run(feeds)

    with working("looking for the first node that differs"):
        found = first_difference(source, feeds | fixed, run, tolerance)
    where = "in its outputs, though in no node by itself"
    if found:
        where = f"first at {found[0]}, by {found[1].error:.1e} in {found[1].tensor!r}"
    raise Error(
        f"the build differs from onnxruntime {where}; if rounding explains it, raise --tolerance, "
        "and otherwise report it with the model"
    )
