"""`mlfc verify`: builds a model, and checks its results against those of its format's runtime."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import mlfc
from mlfc.cli import flags
from mlfc.cli.feeds import Fill, FillMode, Inputs, feeds_for, frames_in
from mlfc.cli.files import read_arrays
from mlfc.cli.labels import Labels, accuracy_text, labels_for
from mlfc.cli.ops import OpsFiles, load_ops
from mlfc.cli.terminal import print_table, working
from mlfc.errors import Error, InputError
from mlfc.frontend import read_model
from mlfc.mlf import TensorInfo
from mlfc.runtime.labels import from_tensor
from mlfc.support.arrays import Arrays

if TYPE_CHECKING:
    from mlfc.reports.comparison import Outcome, Verification


def verify_model(
    model: flags.ModelPath,
    inputs: Inputs = None,
    labels: Labels = None,
    fill_mode: FillMode = Fill.random,
    tolerance: Annotated[
        float | None,
        Option(min=0, metavar="X", help="The difference allowed, over the largest magnitude."),
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(metavar="T", help="As for `mlfc compile`.", show_default="llvm, or the board's"),
    ] = None,
    board: flags.Board = None,
    executor: Annotated[str, Option(metavar="aot|graph", help="As for `mlfc compile`.")] = "aot",
    input_shapes: flags.InputShapes = None,
    dim: flags.Dims = None,
    constants: flags.Constants = None,
    bounds: flags.Bounds = None,
    state: flags.State = None,
    threads: flags.Threads = None,
    max_ram: flags.MaxRam = None,
    pools: flags.Pools = None,
    tuning_records: flags.Records = None,
    rounding: flags.Rounding = None,
    precision: flags.Precision = None,
    ops: OpsFiles = None,
) -> None:
    """Compare a build with onnxruntime or tflite-micro, and name the first node that differs.

    \b
    mlfc verify model.onnx --inputs in.npz --target c
    mlfc verify model.tflite --inputs frames.npy --labels labels.npy --board cortex-m4
    """
    from mlfc.reports.comparison import HALF_TOLERANCE, Verification

    if not target and board is not None:
        target = [_target_of(board)]
    options = flags.model_options(
        target, input_shapes, dim, constants, bounds, max_ram, pools, rounding, precision, state
    )
    options |= {"executor": executor, "threads": threads, "records": tuning_records}
    load_ops(ops)
    if precision and tolerance is None:
        tolerance = HALF_TOLERANCE
    given, is_stream = read_arrays(inputs) if inputs else {}, False
    classes = labels_for(inputs, labels)

    def frames(ports: Sequence[TensorInfo], count: int) -> list[Arrays]:
        nonlocal is_stream
        stream = frames_in(given, ports, are_samples=classes is not None)
        is_stream, stream = bool(stream), stream or [given] * (count if classes is None else 1)
        pairs = zip(feeds_for(ports, stream, fill_mode), stream, strict=True)
        return [_as_run_takes(ports, *pair) for pair in pairs]

    outcomes: list[Outcome] = []
    with working("verifying"):
        job = Verification(mlfc.build, options, frames, tolerance, board)
        peer, runs = _beside_peer(model, job)
        try:
            for outcome in runs:
                outcomes.append(outcome)
                if outcome.differs and classes is None:
                    break
        except InputError:
            # A cache may refuse to take the same inputs again.
            if is_stream or not outcomes:
                raise
    by_output = zip(*(x.differences for x in outcomes), strict=True)
    worst = [max(each, key=lambda x: x.error) for each in by_output]
    rows = [
        (x.tensor, f"{x.error:.1e}", f"{x.tolerance:.1e}", "DIFFERS" if x.matters else "agrees")
        for x in worst
    ]
    print_table([("output", "difference", "tolerance", ""), *rows], [1, 2])
    wrong = next((number for number, x in enumerate(outcomes) if x.differs), None)
    if wrong is None and len(outcomes) > 1:
        print(f"frames: {len(outcomes):,}")
    if classes is not None:
        ours = accuracy_text([x.actual for x in outcomes], outcomes[0].ports, classes)
        theirs = accuracy_text([x.expected for x in outcomes], outcomes[0].ports, classes)
        print(f"accuracy: {ours} by mlfc, {theirs} by {peer}")
    if wrong is None:
        return

    with working("looking for the first node that differs"):
        found = outcomes[wrong].find_culprit()
    when = f" on frame {wrong}," if is_stream or wrong else ""
    where = "in its outputs, though in no node by itself"
    if found:
        node, difference = found
        where = f"first at {node}, by {difference.error:.1e} in {difference.tensor!r}"
    raise Error(
        f"the build differs from {peer}{when} {where}; if rounding explains it, raise --tolerance, "
        "and otherwise report it with the model"
    )


def _target_of(board: str) -> str:
    from mlfc.boards.board import find_board

    return find_board(board).target


def _beside_peer(path: Path, job: "Verification") -> tuple[str, Iterator["Outcome"]]:
    """The name of the format's runtime, and the runs beside it. Only its own reader is imported."""
    from mlfc.frontend.tflite.model import LiteFile

    if isinstance(file := read_model(path), LiteFile):
        from mlfc.reports.tflite_peer import beside_tflite_micro

        return "tflite-micro", beside_tflite_micro(file, job)
    from mlfc.reports.onnx_peer import beside_onnxruntime

    return "onnxruntime", beside_onnxruntime(file, job)


def _as_run_takes(ports: Sequence[TensorInfo], tensors: Arrays, given: Arrays) -> Arrays:
    """With strings and maps where the model has them. A string that it does not list is kept."""
    feeds = dict(tensors)
    for x in ports:
        if x.labels and x.name in given and given[x.name].dtype.kind == "U":
            feeds[x.name] = given[x.name].astype(object)
        elif x.labels:
            feeds[x.name] = from_tensor(feeds[x.name], x)
        elif x.keys:
            feeds[x.name] = from_tensor(feeds[x.name], x)[0]
    return feeds
