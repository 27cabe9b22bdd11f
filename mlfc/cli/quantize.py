"""`mlfc quantize`: from a float ONNX model and samples of its inputs to a quantised one."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import mlfc
from mlfc.cli.files import check_destinations, model_files, read_arrays
from mlfc.cli.labels import Labels, read_labels
from mlfc.cli.ops import OpsFiles, load_ops
from mlfc.cli.terminal import plain, print_table, working

if TYPE_CHECKING:
    from mlfc.quantize import Quantized

_LAYERS_SHOWN = 5


def quantize_model(
    context: typer.Context,
    model: Annotated[Path, Argument(metavar="MODEL.onnx", show_default=False)],
    output: Annotated[
        Path, Option("--output", "-o", metavar="INT8.onnx", help="The model to write.")
    ],
    calibration: Annotated[
        Path | None,
        Option(metavar="DATA.npz", help="Typical inputs, stacked along the first axis."),
    ] = None,
    evaluation: Annotated[
        Path | None,
        Option(metavar="DATA.npz", help="Inputs to measure on. Default: a fifth is held out."),
    ] = None,
    labels: Labels = None,
    max_error: Annotated[
        float | None,
        Option(metavar="0.02", help="Keep layers wider until no output's error is over this."),
    ] = None,
    mode: Annotated[
        str, Option(metavar="static|dynamic|weights", help="The last two suit transformers.")
    ] = "static",
    bits: Annotated[int, Option(metavar="8|4", help="Of the weights, in those two modes.")] = 8,
    io: Annotated[
        str, Option(metavar="float32|int8", help="The type of the inputs and outputs.")
    ] = "float32",
    skip_conv_layers: Annotated[
        str, Option(metavar="0,3", help="Convolutions to leave in float, counted from 0.")
    ] = "",
    skip_dense_layers: Annotated[
        bool, Option("--skip-dense-layers", help="Leave the dense layers in float.")
    ] = False,
    skip_node: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A node, or an operator, to leave in float. Repeatable."),
    ] = None,
    ops: OpsFiles = None,
) -> None:
    """Quantise a float ONNX model, and report its size, error and accuracy.

    \b
    mlfc quantize model.onnx --calibration samples.npz -o model_int8.onnx
    mlfc quantize bert.onnx --mode dynamic --evaluation sentences.npz -o bert_int8.onnx
    """
    numbers = skip_conv_layers.replace(",", " ").split()
    if not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
        raise typer.BadParameter("give numbers, as in 0,3", param_hint="--skip-conv-layers")
    if mode == "static" and calibration is None:
        context.fail("Missing option '--calibration'. Only --mode dynamic and weights need none.")
    sources = [*load_ops(ops), *model_files(model), calibration, evaluation, labels]
    check_destinations([output], *sources)
    with working("quantising"):
        result = mlfc.quantize(
            model,
            calibration=read_arrays(calibration) if calibration else None,
            evaluation=read_arrays(evaluation) if evaluation else None,
            labels=read_labels(labels) if labels else None,
            max_error=max_error,
            mode=mode,
            bits=bits,
            io=io,
            skip_conv_layers=list(map(int, numbers)),
            skip_dense_layers=skip_dense_layers,
            skip_nodes=skip_node or (),
        )
    result.export(output)
    print(f"{output}: {len(result.model):,} bytes, from {result.float_bytes:,}")
    _print_figures(result)
    if result.widened:
        _print_widened(result)
    elif result.samples:
        with working("measuring each layer"):
            worst = list(result.layer_errors.items())[:_LAYERS_SHOWN]
        rows = ((f"{gain:.2%}", name) for name, gain in worst)
        print_table([("gain in float", "worst layers"), *rows], [0])


def _print_figures(result: Quantized) -> None:
    for name, error in result.output_errors.items():
        samples = f"{result.samples:,} sample{'s' * (result.samples > 1)}"
        print(f"{plain(name)}: {error:.2%} error against the float model, on {samples}")
    if result.accuracy is not None:
        print(f"accuracy: {result.accuracy:.2%}, from {result.float_accuracy:.2%} in float")
    if result.agreement is not None:
        print(f"agreement: {result.agreement:.2%} of its choices are the float model's")


def _print_widened(result: Quantized) -> None:
    rows = [(x.flash_bytes, x.ram_bytes, x.name, name) for name, x in result.widened.items()]
    rows.append((sum(x[0] for x in rows), sum(x[1] for x in rows), "", "in all"))
    cells = ((f"{flash:,}", f"{ram:,}", *rest) for flash, ram, *rest in rows)
    print_table([("more flash", "more RAM, at most", "kept in", "layer"), *cells], [0, 1])
