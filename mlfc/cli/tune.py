"""`mlfc tune`: from a model to tuning records."""

import re
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from mlfc.cli import flags
from mlfc.cli.ops import OpsFiles, load_ops
from mlfc.cli.terminal import print_table
from mlfc.support.files import refuse_overwriting

if TYPE_CHECKING:
    from mlfc.tune import TuneResult

_INTERRUPTED = 130


def tune_model(
    model: flags.ModelPath,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="RECORDS.jsonl", help="The file or folder to add to."),
    ] = None,
    target: flags.Target = None,
    threads: flags.Threads = None,
    seconds: Annotated[
        float | None, Option(metavar="N", help="The time for everything.", show_default="300")
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop after this many candidates.")
    ] = None,
    tasks: Annotated[
        str | None, Option(metavar="list|0,3-5", help="List the tasks, or tune only these.")
    ] = None,
    input_shapes: flags.InputShapes = None,
    dim: flags.Dims = None,
    constants: flags.Constants = None,
    bounds: flags.Bounds = None,
    state: flags.State = None,
    io_in_workspace: flags.IoInWorkspace = False,
    max_ram: flags.MaxRam = None,
    pools: flags.Pools = None,
    rounding: flags.Rounding = None,
    precision: flags.Precision = None,
    ops: OpsFiles = None,
    flush: Annotated[
        bool, Option(help="Time kernels with their weights as cold as in a run of the model.")
    ] = True,
    seed: Annotated[int, Option(metavar="N", help="Seeds the search.")] = 0,
    timeout: Annotated[
        float | None,
        Option(min=0.1, metavar="SECONDS", help="Give up a measurement that overruns by this."),
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Measure through this Dask scheduler.")
    ] = None,
    device_key: Annotated[
        str | None, Option(metavar="KEY", help="The resource that the devices to use have.")
    ] = None,
    priority: Annotated[
        int, Option(metavar="N", help="On a shared cluster, the higher is served first.")
    ] = 0,
) -> None:
    """Search for faster schedules within a time budget.

    Give the records to `mlfc compile --tuning-records`. Running again resumes.

    \b
    mlfc tune model.onnx -o tuning.jsonl --seconds 300
    mlfc tune model.onnx --tasks list
    """
    # Starting Python, importing the compiler and connecting count against the budget too.
    start = time.monotonic() - time.thread_time()
    if (cluster is None) != (device_key is None):
        raise typer.BadParameter("give both or neither", param_hint="--cluster, --device-key")
    settings = flags.model_options(
        target, input_shapes, dim, constants, bounds, max_ram, pools, rounding, precision, state
    )
    sources = constants, *flags.target_files(target), *load_ops(ops)
    if tasks == "list":
        return _list_tasks(model, settings | {"threads": threads, "records": output})
    if output is None:
        raise typer.BadParameter("name the file for the records", param_hint="--output")
    refuse_overwriting(output, filter(None, sources))
    settings |= {
        "threads": threads,
        "io_in_workspace": io_in_workspace,
        "seconds": seconds,
        "trials": trials,
        "tasks": _parse_tasks(tasks),
        "flush": flush,
        "seed": seed,
        "timeout": timeout,
    }

    from mlfc.tune import tune
    from mlfc.tuning.cluster import ClusterRunner

    try:
        with ExitStack() as stack:
            if cluster is not None and device_key is not None:
                farm = ClusterRunner(cluster, device_key, priority=priority, timeout=timeout)
                settings["runner"] = stack.enter_context(closing(farm))
            if seconds is not None and seconds > 0:
                settings["seconds"] = max(seconds - (time.monotonic() - start), seconds / 2)
            result = tune(model, records=output, progress=sys.stderr.isatty(), **settings)
    except KeyboardInterrupt:
        print(f"stopped; {output} has all that was measured. Run again to resume", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    return print(f"{output}: {_summary(result)}")


def _parse_tasks(text: str | None) -> list[int] | None:
    if text is None:
        return None
    numbers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            message = f"cannot read {text!r}; write list, or numbers as in 0,3-5"
            raise typer.BadParameter(message, param_hint="--tasks")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers


def _list_tasks(model: Path, settings: dict[str, Any]) -> None:
    from mlfc.tune import extract_tasks

    rows = [
        (x.name, str(x.count), x.digest[:12], " ".join(map(str, x.sizes)))
        for x in extract_tasks(model, **settings)
    ]
    print_table([("task", "calls", "kernel", "sizes"), *rows], [1])


def _summary(result: "TuneResult") -> str:
    from mlfc.tuning.search.progress import cost_text

    text = f"{result.trials} trials" + (f" ({result.failures} failed)" if result.failures else "")
    text += f"; {result.improved} of {result.tasks} tasks improved"
    if result.improved and result.confirmation:
        after, before = result.confirmation
        text += f"; {cost_text(before, result.unit)} -> {cost_text(after, result.unit)}"
        text += f", {before / after:.2f}x"
    return text
